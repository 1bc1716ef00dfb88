"""gpt-oss's layout: all experts in `_blocks` [E, N, K / 32, 16], with their exponents in `_scales`."""

import re
from typing import Any

import torch

from moeroute.backends.formats import Codes
from moeroute.hf.checkpoints import encoded
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Scheme, Shape
from moeroute.hf.checkpoints.layout import Entry, Unfit, Written

SCHEME = Scheme("mxfp4", 1, 32)
_PART = re.compile(r"(.*_proj)[._](blocks|scales)")


class Mxfp4:
    def __init__(self, config: dict[str, Any]) -> None:
        pass

    def owner(self, key: str) -> tuple[str, str]:
        return (part[1], f"_{part[2]}") if (part := _PART.fullmatch(key)) else (key, "")

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        blocks, scales = (encoded.required(name, parts, suffix) for suffix in ("_blocks", "_scales"))
        encoded.checked(blocks, (*SCHEME.scale_shape(shape), 16), torch.uint8)
        encoded.checked_scales(scales, SCHEME, shape)

        def read(expert: int | None) -> Codes:
            return Codes(encoded.split_nibbles(blocks.read(expert).flatten(1))[:, : shape[-1]], scales.read(expert))

        return Encoded(blocks.name, shape, SCHEME, read)


def write(entries: list[Entry], floating: list[str]) -> Written:
    for entry in entries:
        if not entry.is_experts or entry.weight.format != "mxfp4":
            raise Unfit(
                f"gpt-oss's files hold mxfp4 experts and nothing else, but {entry.parameter} is {entry.weight.format}"
            )
        if entry.weight.shape[-1] % 32:
            raise Unfit(f"the rows of {entry.parameter} are not whole blocks of 32")
    tensors: dict[str, torch.Tensor] = {}
    for parameter, weight, *_ in entries:
        groups = SCHEME.scale_shape(weight.shape)
        blocks, scales = torch.empty(*groups, 16, dtype=torch.uint8), torch.empty(groups, dtype=torch.uint8)
        for expert in range(len(weight)):
            values, scales[expert], _ = weight.like(weight.packed[expert]).codes()
            blocks[expert] = encoded.join_nibbles(values).unflatten(1, (-1, 16))
        tensors |= {f"{parameter}_blocks": blocks, f"{parameter}_scales": scales}
    return Written({"quant_method": "mxfp4", "modules_to_not_convert": floating}, tensors)
