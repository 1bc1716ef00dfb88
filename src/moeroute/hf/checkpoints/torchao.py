"""torchao's `Int8Tensor` and `Float8Tensor`, in a model or in a checkpoint."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.formats import Codes
from moeroute.hf.checkpoints import encoded
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Scheme, Shape
from moeroute.hf.checkpoints.files import in_memory
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError, invalid

_PARTS = ("qdata", "scale", "zero_point", "act_pre_scale")
_PART = re.compile(r"(.*)\._(weight|\w+?_proj)(_\w+)")


class Torchao:
    def __init__(self, config: dict[str, Any]) -> None:
        """Other tensors have parts of the same names and types, in another order."""
        for kind in re.findall(r'"_type": "(\w+Config)"', json.dumps(config.get("quant_type"), default=str)):
            if not re.fullmatch(
                r"(Int8|Float8)(WeightOnly|\w+Activation\1Weight)Config|\w*FqnToConfig|\w*MMConfig", kind
            ):
                raise ArgumentError(f"moeroute reads torchao's int8 and float8 weights, but not those of {kind}")

    def owner(self, key: str) -> tuple[str, str]:
        return (f"{part[1]}.{part[2]}", part[3]) if (part := _PART.fullmatch(key)) else (key, "")

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        return _describe(name, parts, shape)


def is_convertible(weight: Any) -> bool:
    kind = type(weight)
    return kind.__module__.startswith("torchao.") and kind.__name__ in ("Int8Tensor", "Float8Tensor")


def describe(name: str, weight: Tensor) -> Encoded:
    found = {part: tensor for part in _PARTS if (tensor := getattr(weight, part, None)) is not None}
    return _describe(name, {f"_{part}": in_memory(name, tensor) for part, tensor in found.items()}, tuple(weight.shape))


def _describe(name: str, parts: Parts, shape: Shape) -> Encoded:
    if "_act_pre_scale" in parts:
        raise ArgumentError(f"{name} scales its inputs (act_pre_scale), which moeroute cannot do")
    values = encoded.checked(encoded.required(name, parts, "_qdata"), shape, torch.int8, torch.float8_e4m3fn)
    scales, zeros = encoded.required(name, parts, "_scale"), parts.get("_zero_point")
    grid = (1,) * (len(shape) - len(scales.shape)) + scales.shape
    divides = len(grid) == len(shape) and all(
        count and size % count == 0 for size, count in zip(shape, grid, strict=True)
    )
    if not divides or grid[:-2] not in ((), (1,), shape[:1]) or scales.dtype not in FLOATING.members:
        raise invalid(f"the scales of {name}", f"floating, for whole blocks of {list(shape)}", list(scales.shape))
    if zeros is not None:
        zeros = encoded.checked(zeros, scales.shape, torch.int8) if zeros.read().any() else None
    block_n, block_k = (
        None if count == 1 else size // count for size, count in zip(shape[-2:], grid[-2:], strict=True)
    )
    scheme = Scheme("int8" if values.dtype == torch.int8 else "fp8", block_n, block_k, zeros is not None)

    def read(expert: int | None) -> Codes:
        own = expert if grid[0] > 1 else None  # One scale may serve all experts.
        return Codes(values.read(expert), scales.read(own), None if zeros is None else zeros.read(own))

    return Encoded(values.name, shape, scheme, read)
