"""The layout of Qwen3 and DeepSeek: float8 `weight`, and `weight_scale_inv` for each block, row or matrix."""

import re
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.formats import Codes, Format
from moeroute.hf.checkpoints import encoded, mxfp4
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Scheme, Shape
from moeroute.hf.checkpoints.files import Stored
from moeroute.hf.checkpoints.layout import Entry, Unfit, Written
from moeroute.ops.quantization import FP8_BLOCK, from_codes
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.errors import invalid

_SCALES = "_scale_inv"
_PART = re.compile(r"(.*(?:\.weight|_proj))_scale(?:_inv)?|(.*)\.(?:scale|qscale_weight)")


class Fp8:
    def __init__(self, config: dict[str, Any]) -> None:
        block = config.get("weight_block_size")
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
            raise invalid("quantization_config.weight_block_size", "two positive integers", block)
        self.block = block

    def owner(self, key: str) -> tuple[str, str]:
        return (part[1] or f"{part[2]}.weight", _SCALES) if (part := _PART.fullmatch(key)) else (key, "")

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        values, scales = (encoded.required(name, parts, suffix) for suffix in ("", _SCALES))
        holds_nibbles = values.dtype in (torch.int8, torch.uint8)  # DeepSeek-V4's experts.
        if holds_nibbles:
            scheme = mxfp4.SCHEME
            encoded.checked(values, (*shape[:-1], shape[-1] // 2))
        else:
            scheme = self._scheme(scales, shape)
            encoded.checked(values, shape, torch.float8_e4m3fn)
        encoded.checked_scales(scales, scheme, shape)

        def read(expert: int | None) -> Codes:
            matrix = values.read(expert)
            return Codes(encoded.split_nibbles(matrix) if holds_nibbles else matrix, scales.read(expert))

        return Encoded(values.name, shape, scheme, read)

    def _scheme(self, scales: Stored, shape: Shape) -> Scheme:
        schemes = [Scheme("fp8", *(self.block or (FP8_BLOCK, FP8_BLOCK))), Scheme("fp8")]
        if self.block is None or len(scales.shape) < len(shape):  # Or a 1 x 1 grid could be a larger one, cut.
            schemes.append(Scheme("fp8", None))
        return next((scheme for scheme in schemes if encoded.has_blocks(scales, scheme, shape)), schemes[0])


def write(entries: list[Entry], floating: list[str]) -> Written:
    """transformers takes the size of a block from the shapes, so blocks are cut smaller until none is ragged."""
    for entry in entries:
        if entry.weight.format != "fp8":
            raise Unfit(f"fp8 blocks cannot be mixed with {entry.weight.format} ({entry.parameter})")
    packings = {entry.weight.packing for entry in entries}
    widest = max((packing.group_size for packing in packings if packing.groups > 1), default=FP8_BLOCK)
    block_k = next((size for size in (widest, 64, 32) if all(_has_columns_of(size, p) for p in packings)), None)
    if block_k is None:
        raise Unfit(f"no size of block fits rows of {sorted({packing.k for packing in packings})} values")
    matrices = {name: (codes, entry.weight.packing) for entry in entries for name, codes in entry.codes()}
    block_n = next(n for n in (128, 64, 32, 16, 1) if all(_has_rows_of(n, c.scales) for c, _ in matrices.values()))
    tensors: dict[str, Tensor] = {}
    for name, ((values, scales, _), packing) in matrices.items():
        columns = torch.arange(0, packing.k, block_k, device=scales.device) // packing.group_size
        tensors |= {name: values, name + _SCALES: scales[::block_n, columns]}
    config = {"activation_scheme": "dynamic", "weight_block_size": [block_n, block_k]}
    return Written({"quant_method": "fp8", "fmt": "e4m3", **config, "modules_to_not_convert": floating}, tensors)


def _has_rows_of(size: int, scales: Tensor) -> bool:
    rows = len(scales)
    return (rows <= size or rows % size == 0) and torch.equal(scales, scales[::size].repeat_interleave(size, 0)[:rows])


def _has_columns_of(size: int, packing: Format) -> bool:
    if packing.k <= size:
        return packing.groups == 1
    is_rejoined = packing.group_size == FP8_BLOCK and FP8_BLOCK % size == 0
    return packing.k % size == 0 and (packing.group_size == size or is_rejoined)


def rejoined(weight: QuantizedWeight) -> QuantizedWeight:
    """Undoes the cutting of blocks in `write`, which would change the order of a product's sums."""
    packing = weight.packing
    if packing.name != "fp8" or packing.group_size not in (32, 64):
        return weight
    (values, scales, _), step = weight.codes(), FP8_BLOCK // packing.group_size
    if not torch.equal(scales, scales[..., ::step].repeat_interleave(step, -1)[..., : packing.groups]):
        return weight
    return from_codes("fp8", Codes(values, scales[..., ::step]), FP8_BLOCK, weight.dtype)
