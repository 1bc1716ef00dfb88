"""Making quantised weights: by rounding floating ones to nearest, or from a checkpoint's values."""

from collections.abc import Callable

import torch
from torch import Tensor

from moeroute.backends import formats
from moeroute.backends.formats import BITS, CHUNK_K, PANEL_N, Codes, Format, group_for, in_groups
from moeroute.ops.quantized import QuantizedWeight, pieces
from moeroute.runtime.checks import FLOATING, check_choice, check_int, check_readable, check_tensor
from moeroute.runtime.errors import invalid

FORMATS = tuple(BITS)
FP8_BLOCK = 128
_GROUP_SIZES = {
    "int8": (None,),
    "int4": (32, 64, 128),
    "fp8": (FP8_BLOCK,),
    "mxfp4": (32,),
}  # The first is the default.
_VALUE_TYPES = {"int8": torch.int8, "int4": torch.int8, "fp8": torch.float8_e4m3fn, "mxfp4": torch.uint8}
# bfloat16 has float32's range, and its rounding costs nothing because the values are rounded to fit it.
_SCALE_TYPES = {"int8": torch.float32, "int4": torch.bfloat16, "fp8": torch.float32, "mxfp4": torch.uint8}


@torch.no_grad()
def quantize(weight: Tensor, format: str, *, group_size: int | None = None) -> QuantizedWeight:
    """Round `weight`, [E, N, K] or [N, K] on any device, to "int8", "int4", "fp8" or "mxfp4".

    Args:
        group_size: how many int4 values along K share a scale: 32 (the default), 64 or 128.
    """
    if isinstance(weight, QuantizedWeight):
        raise invalid("weight", "a floating tensor", f"quantised already, to {weight.format}")
    shape = check_tensor("weight", weight, FLOATING)
    if type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise invalid("weight", "a plain tensor: quantise it before sharding or tracing", f"a {type(weight).__name__}")
    if len(shape) not in (2, 3):
        raise invalid("weight", "of shape [E, N, K] or [N, K]", list(shape))
    check_readable("weight", weight)
    packing = packing_for(format, shape[-2], shape[-1], group_size)
    packed = weight.new_empty((*shape[:-2], packing.panels, packing.panel_bytes), dtype=torch.uint8)
    for into, rows in pieces(packed, weight):
        values, scales = _ROUNDINGS[format](in_groups(rows.to(torch.float32, copy=True), packing.group_size))
        codes = Codes(values.flatten(-2)[..., : packing.k].to(_VALUE_TYPES[format]), scales.squeeze(-1))
        into.copy_(formats.pack(packing._replace(n=rows.shape[-2]), codes))
    return QuantizedWeight(packed, packing, weight.dtype)


def packing_for(format: str, n: int, k: int, group_size: int | None = None) -> Format:
    """What `quantize` makes of matrices [n, k]."""
    check_choice("format", format, FORMATS)
    sizes = _GROUP_SIZES[format]
    if group_size is not None and check_int("group_size", group_size, 1) not in sizes:
        raise invalid("group_size", f"{' or '.join(map(str, sizes))} for {format}", group_size)
    return Format(format, n, k, group_for(k, group_size or sizes[0]), _SCALE_TYPES[format], format == "fp8")


@torch.no_grad()
def from_codes(
    format: str, codes: Codes, group_size: int | None, dtype: torch.dtype, name: str = "the weight"
) -> QuantizedWeight:
    """The weight that `codes` stand for, value for value. A `group_size` of None is a whole row.

    Only fp8 may share scales among a panel's rows, and only integers may have zeros. Errors speak of `name`.
    """
    values, scales, zeros = codes
    *experts, n, k = values.shape
    if values.dtype != _VALUE_TYPES[format]:
        raise invalid(name, f"{_VALUE_TYPES[format]} for {format}", values.dtype)
    if group_size is not None and group_size < k and group_size % CHUNK_K:
        raise invalid(f"the group size of {name}", f"a multiple of {CHUNK_K}", group_size)
    if format != "mxfp4" and scales.dtype not in (torch.float16, torch.bfloat16):
        scales = scales.float()
    is_shared = format == "fp8" and scales.shape[-2:-1] != (n,)
    packing = Format(format, n, k, group_for(k, group_size), scales.dtype, is_shared, zeros is not None)
    shape = [*experts, packing.panels if is_shared else n, packing.groups]
    for label, part in ("scales", scales), ("zero points", zeros):
        if part is not None and list(part.shape) != shape:
            raise invalid(f"the {label} of {name}", f"of shape {shape}", list(part.shape))
    if not (scales != 255 if format == "mxfp4" else scales.isfinite()).all():
        raise invalid(f"the scales of {name}", "finite", "NaN or infinite")
    if format == "fp8" and values.numel() and (values.view(torch.uint8) & 0x7F).max() == 0x7F:
        raise invalid(name, "finite", "NaN")
    return QuantizedWeight(formats.pack(packing, Codes(values, scales, zeros)), packing, dtype)


def _extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    """How far each group reaches below 0, and above."""
    below, above = -groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if not (below.isfinite() & above.isfinite()).all():
        raise invalid("weight", "finite in float32", "NaN or infinite")
    return below, above


def _divided(groups: Tensor, scales: Tensor) -> Tensor:
    return groups.div_(scales.where(scales != 0, 1))


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = torch.maximum(*_extremes(groups)) / 127
    return _divided(groups, scales).round_().clamp_(-127, 127), scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scale's sign sends the largest magnitude to -8, so that all 16 values are of use."""
    below, above = _extremes(groups)
    step = torch.maximum(torch.maximum(below, above) / 8, torch.minimum(below, above) / 7.5)
    scales = step.where(below >= above, -step).bfloat16()
    return _divided(groups, scales.float()).round_().clamp_(-8, 7), scales


def _to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    n, largest = groups.shape[1], torch.maximum(*_extremes(groups))
    blocks = in_groups(largest.movedim(1, -1), FP8_BLOCK).amax(-1).movedim(-1, 1) / 448
    scales = blocks.repeat_interleave(FP8_BLOCK, 1)[:, :n]
    return _divided(groups, scales).clamp_(-448, 448), scales[:, ::PANEL_N]


def _to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The largest magnitude lands from 3.5 to 7, where cutting it to 6 costs no more than rounding does."""
    exponents = ((torch.maximum(*_extremes(groups)) / 7).view(torch.int32) + 0x7FFFFF >> 23).clamp_(1, 252)
    signs, sizes = groups.signbit(), groups.abs_().div_((exponents << 23).view(torch.float32))
    # The values are 0.5 apart up to 2, 1 apart up to 4, and 2 apart from there.
    codes = (sizes * 2).round_().clamp_(max=sizes.round().add_(2)).clamp_(max=sizes.mul_(0.5).round_().add_(4))
    return codes.clamp_(max=7).add_(signs, alpha=8), exponents.to(torch.uint8)


_ROUNDINGS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "int8": _to_int8,
    "int4": _to_int4,
    "fp8": _to_fp8,
    "mxfp4": _to_mxfp4,
}
"""Each takes float32 [experts, rows, groups, size], which it may overwrite, and gives its values and scales."""
