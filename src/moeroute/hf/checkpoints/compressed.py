"""The layouts of compressed-tensors, which llm-compressor writes."""

import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeroute.backends.formats import BITS, Codes
from moeroute.hf.checkpoints import encoded, mxfp4
from moeroute.hf.checkpoints.damage import reported_as
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Scheme, Shape
from moeroute.hf.checkpoints.layout import Entry, Unfit, Written
from moeroute.runtime.errors import ArgumentError, invalid

_FORMATS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "mxfp4"}
_PACKINGS = {
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_PART = re.compile(r"(.*(?:\.weight|_proj))(_packed|_scale|_zero_point|_shape|_g_idx|_global_scale)")
_EVERY_EXPERT = r"re:.*\.experts\.\d+\.\w+$"


class _Group(NamedTuple):
    targets: list[str]
    patterns: list[re.Pattern[str]]
    weights: dict[str, Any]


class CompressedTensors:
    def __init__(self, config: dict[str, Any]) -> None:
        config = config.get("quantization_config") or config
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ArgumentError(f"moeroute cannot read sparse weights ({config['sparsity_config']['format']})")
        if (config.get("transform_config") or {}).get("config_groups"):
            raise ArgumentError("moeroute cannot apply the rotations in quantization_config.transform_config")
        groups = (config.get("config_groups") or {}).items()
        self.groups = [found for name, group in groups if (found := _group(name, group)).weights]

    def owner(self, key: str) -> tuple[str, str]:
        return (part[1], part[2]) if (part := _PART.fullmatch(key)) else (key, "")

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        """A group that names the layer has it. One that names a class has it if its scheme fits the tensors."""
        names = [name.removesuffix(".weight"), parameter.removesuffix(".weight")]
        groups = [group for group in self.groups if any(target in names for target in group.targets)]
        groups = groups or [group for group in self.groups if any(p.match(n) for p in group.patterns for n in names)]
        errors = []
        for group in groups or sorted(self.groups, key=lambda group: "Linear" not in group.targets):
            try:
                return _describe(name, parts, shape, _scheme(name, group.weights))
            except ArgumentError as error:
                errors.append(error)
        raise errors[0] if errors else ArgumentError(f"{name} is quantised, but quantization_config has no scheme")


def _group(name: str, group: Any) -> _Group:
    if isinstance(group, dict):
        targets = [*(group.get("targets") or [])]
        patterns = [re.compile(target[3:]) for target in targets if target.startswith("re:")]
        return _Group(targets, patterns, dict(group.get("weights") or {}))
    try:  # A preset's name, with a list of targets.
        from compressed_tensors.quantization import preset_name_to_scheme

        return _group(name, preset_name_to_scheme(name, group).model_dump())
    except (ImportError, KeyError, ValueError) as error:
        raise ArgumentError(f"the scheme {name} is known only by name, and compressed-tensors must have it") from error


@reported_as("quantization_config has a damaged scheme for weights")
def _scheme(name: str, weights: dict[str, Any]) -> Scheme:
    """The defaults are the package's."""
    kind, bits, size = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8), weights.get("group_size")
    strategy = str(weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel"))
    block = weights.get("block_structure") or ()
    block = [int(side) for side in (block.split("x") if isinstance(block, str) else block)]
    blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, size or 0), "block": block}
    sides, format = blocks.get(strategy.lower(), ()), _FORMATS.get((kind, bits))
    if format is None or len(sides) != 2 or any(side is not None and operator.index(side) < 1 for side in sides):
        raise ArgumentError(f"{name} is {bits}-bit {kind} by {strategy} ({size or block}), which moeroute cannot read")
    if str(weights.get("actorder")).lower() in ("true", "group", "dynamic"):
        raise ArgumentError(f"{name} has activation reordering (actorder), which moeroute cannot read")
    scheme = Scheme(format, sides[0], sides[1], not weights.get("symmetric", True))
    if (format == "mxfp4" and scheme != mxfp4.SCHEME) or (format == "fp8" and scheme.has_zeros):
        raise ArgumentError(f"{name} is {scheme}, which moeroute cannot read")
    return scheme


def _describe(name: str, parts: Parts, shape: Shape, scheme: Scheme) -> Encoded:
    if "_global_scale" in parts:
        raise ArgumentError(f"{name} has two levels of scales ({name}_global_scale), which moeroute cannot read")
    *rows, k = shape
    bits, is_packed = BITS[scheme.format], "_packed" in parts or ("" not in parts and scheme.format != "fp8")
    values = encoded.required(name, parts, "_packed" if is_packed else "")
    if scheme.format == "mxfp4":
        encoded.checked(values, (*rows, k // 2), torch.uint8)
    elif scheme.format == "fp8":
        encoded.checked(values, shape, torch.float8_e4m3fn)
    elif is_packed:
        encoded.checked(values, (*rows, -(-k * bits // 32)), torch.int32)
    else:
        encoded.checked(values, shape, torch.int8)
    scales = encoded.checked_scales(encoded.required(name, parts, "_scale"), scheme, shape)
    zeros = encoded.required(name, parts, "_zero_point") if scheme.has_zeros else None
    *experts, block_rows, groups = scheme.scale_shape(shape)
    packs_zeros = is_packed and scheme.block_n == 1 and zeros is not None and zeros.dtype == torch.int32
    if zeros is not None:
        words = (*experts, -(-block_rows * bits // 32), groups)
        encoded.checked(zeros, *((words, torch.int32) if packs_zeros else (scales.shape, torch.int8)))

    def read(expert: int | None) -> Codes:
        _check_unused(parts, shape, scheme, expert)
        matrix, zero_points = values.read(expert), None if zeros is None else zeros.read(expert)
        if scheme.format == "mxfp4":
            matrix = encoded.split_nibbles(matrix)
        elif is_packed:
            matrix = _from_words(matrix, bits, k)
        elif scheme.format == "int4" and not -8 <= matrix.min() <= matrix.max() <= 7:
            raise invalid(name, "from -8 to 7", f"from {matrix.min()} to {matrix.max()}")
        if zero_points is not None and packs_zeros:
            zero_points = _from_words(zero_points.T, bits, block_rows).T
        return Codes(matrix, scales.read(expert), zero_points)

    return Encoded(values.name, shape, scheme, read)


def _check_unused(parts: Parts, shape: Shape, scheme: Scheme, expert: int | None) -> None:
    """Some writers store these even where they say nothing."""
    if (stored := parts.get("_shape")) and (sides := stored.read().flatten().tolist()[-2:]) not in ([], [*shape[-2:]]):
        raise invalid(stored.name, str(list(shape[-2:])), sides)
    if (stored := parts.get("_zero_point")) and not scheme.has_zeros and stored.read(expert).float().any():
        raise ArgumentError(f"{stored.name} is not zero, but quantization_config says that the scheme is symmetric")
    if stored := parts.get("_g_idx"):
        groups, in_order = stored.read(expert).long(), torch.arange(shape[-1]) // (scheme.block_k or shape[-1])
        if not (groups == -1).all() and not torch.equal(groups, in_order):
            raise ArgumentError(f"{stored.name} is an activation reordering, which moeroute cannot read")


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """A word holds unsigned values, offset by half their range, from its lowest bits up."""
    unsigned = words.flatten().view(torch.uint8).view(len(words), -1)
    return ((encoded.split_nibbles(unsigned) if bits == 4 else unsigned)[:, :count] - 2 ** (bits - 1)).view(torch.int8)


def _to_words(values: Tensor, bits: int) -> Tensor:
    unsigned = pad(values.view(torch.uint8) + 2 ** (bits - 1), (0, -values.shape[1] % (32 // bits)))
    return (encoded.join_nibbles(unsigned) if bits == 4 else unsigned).flatten().view(torch.int32).view(len(values), -1)


def write(entries: list[Entry], floating: list[str]) -> Written:
    schemes = {entry.parameter: _scheme_of(entry) for entry in entries}
    if len(among_experts := {str(schemes[entry.parameter]) for entry in entries if entry.is_stacked}) > 1:
        raise Unfit(f"transformers reads one scheme for all experts, not {' and '.join(sorted(among_experts))}")
    targets: dict[Scheme, dict[str, None]] = {}
    tensors: dict[str, Tensor] = {}
    for entry in entries:
        scheme = schemes[entry.parameter]
        layers = entry.matrices if entry.is_experts else [entry.parameter]
        names = [_EVERY_EXPERT] if entry.is_stacked else [layer.removesuffix(".weight") for layer in layers]
        targets.setdefault(scheme, {}).update(dict.fromkeys(names))
        for name, codes in entry.codes():
            tensors |= {name + suffix: part for suffix, part in _parts(scheme, codes).items()}
    groups = [_group_config(scheme, list(names)) for scheme, names in targets.items()]
    packings = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": floating,
    }
    return Written(config, tensors)


def _scheme_of(entry: Entry) -> Scheme:
    packing = entry.weight.packing
    size: int | None = packing.group_size
    is_whole = packing.k % packing.group_size == 0
    is_one_group = packing.groups == 1 and packing.name != "mxfp4"
    if is_one_group and (packing.is_by_row or packing.name == "fp8" or not is_whole):
        size = None
    elif not is_whole:
        raise Unfit(f"the rows of {entry.parameter} are not whole groups of {size}")
    if packing.name == "fp8" and size is not None and entry.is_stacked:
        raise Unfit("transformers reads experts in fp8 blocks only if every quantised layer is fp8")
    return Scheme(packing.name, 1, size, packing.has_zeros)


def _parts(scheme: Scheme, codes: Codes) -> dict[str, Tensor]:
    values, scales, zeros = codes
    if scheme.format == "fp8":
        return {"": values, "_scale": scales}
    if scheme.format == "mxfp4":
        return {"_packed": encoded.join_nibbles(values), "_scale": scales}
    bits = BITS[scheme.format]
    parts = {"_packed": _to_words(values, bits), "_scale": scales, "_shape": torch.tensor(values.shape)}
    return parts if zeros is None else parts | {"_zero_point": _to_words(zeros.T, bits).T}


def _group_config(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    kind, bits = next(key for key, format in _FORMATS.items() if format == scheme.format)
    weights = {"type": kind, "num_bits": bits, "symmetric": not scheme.has_zeros, "group_size": scheme.block_k}
    weights["strategy"] = "channel" if scheme.block_k is None else "group"
    if scheme.format == "mxfp4":
        weights["scale_dtype"] = "torch.uint8"
    return {"targets": targets, "weights": weights, "format": _PACKINGS[scheme.format]}
