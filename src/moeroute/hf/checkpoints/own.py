"""The layout for what no public one holds: a matrix's values as one row of bytes, with `_scale` and `_zero_point`.

The values keep the floating weight's name. So transformers stops at their shape, where it would fill in a weight that
it found missing at random.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeroute.backends.formats import BITS, PANEL_N, Codes
from moeroute.hf.checkpoints import encoded, mxfp4
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Scheme, Shape
from moeroute.hf.checkpoints.layout import Entry, Written
from moeroute.runtime.errors import ArgumentError, invalid

METHOD = "moeroute"
_VERSION = 1
_PART = re.compile(r"(.*(?:\.weight|_proj))(_scale|_zero_point)")


class Own:
    def __init__(self, config: dict[str, Any]) -> None:
        if config.get("version") != _VERSION:
            raise invalid("quantization_config.version", f"{_VERSION} for this release", config.get("version"))
        self.schemes = {name: _scheme(name, stored) for name, stored in config["schemes"].items()}

    def owner(self, key: str) -> tuple[str, str]:
        return (part[1], part[2]) if (part := _PART.fullmatch(key)) else (key, "")

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        if (scheme := self.schemes.get(parameter)) is None:
            raise ArgumentError(f"{name} is quantised, but quantization_config has no scheme for {parameter}")
        *experts, n, k = shape
        values = encoded.required(name, parts, "")
        encoded.checked(values, (*experts, n * -(-k * BITS[scheme.format] // 8)), torch.uint8)
        scales = encoded.checked_scales(encoded.required(name, parts, "_scale"), scheme, shape)
        zeros = encoded.required(name, parts, "_zero_point") if scheme.has_zeros else None
        if zeros is not None:
            encoded.checked(zeros, scales.shape, torch.int8)
        elif "_zero_point" in parts:
            raise ArgumentError(f"the checkpoint has {name}_zero_point, but its scheme is {scheme}")

        def read(expert: int | None) -> Codes:
            matrix = _from_bytes(values.read(expert).view(n, -1), scheme.format)[:, :k]
            return Codes(matrix, scales.read(expert), None if zeros is None else zeros.read(expert))

        return Encoded(values.name, shape, scheme, read)


def _scheme(name: str, stored: Any) -> Scheme:
    match stored:
        case [str(format), int(rows), int(columns), bool(has_zeros)] if format in BITS and min(rows, columns) > 0:
            scheme = Scheme(format, rows, columns, has_zeros)
            if format.startswith("int") or scheme == mxfp4.SCHEME or (format == "fp8" and not has_zeros):
                return scheme
    raise invalid(f"the entry for {name} in quantization_config", "a scheme that moeroute writes", stored)


def _from_bytes(rows: Tensor, format: str) -> Tensor:
    if format == "int4":  # In two's complement.
        return (encoded.split_nibbles(rows) << 4).view(torch.int8) >> 4
    if format == "mxfp4":
        return encoded.split_nibbles(rows)
    return rows.view(torch.int8 if format == "int8" else torch.float8_e4m3fn)


def _to_bytes(values: Tensor, format: str) -> Tensor:
    rows = values.view(torch.uint8)
    return rows if BITS[format] == 8 else encoded.join_nibbles(pad(rows & 15, (0, rows.shape[-1] % 2)))


def write(entries: list[Entry]) -> Written:
    schemes, tensors = {}, {}
    for entry in entries:
        packing = entry.weight.packing
        starts_panels = all((rows.start or 0) % PANEL_N == 0 for _, rows in entry.matrices.values())
        block_n = PANEL_N if packing.shares_scales and starts_panels else 1
        schemes[entry.parameter] = [*Scheme(packing.name, block_n, packing.group_size, packing.has_zeros)]
        for name, (values, scales, zeros) in entry.codes():
            tensors[name] = _to_bytes(values, packing.name).flatten(-2)
            tensors[f"{name}_scale"] = scales[..., ::block_n, :].contiguous()
            if zeros is not None:
                tensors[f"{name}_zero_point"] = zeros.clone(memory_format=torch.contiguous_format)
    return Written({"quant_method": METHOD, "version": _VERSION, "schemes": schemes}, tensors)
