"""From chosen experts to the gate's outputs: the steps that both gate kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl

from moeroute.backends.protocol import GateInputs, GateSpec
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.routing.scores import raw_score


@triton.jit
def pick_scores(
    rows: tl.tensor, chosen: tl.tensor, valid: tl.tensor, row_max: tl.tensor, SCORING: tl.constexpr
) -> tl.tensor:
    return tl.where(valid, raw_score(load_float(rows + chosen, valid), row_max, SCORING, True), 0.0)


@triton.jit
def store_choice(
    mask: tl.tensor,
    finished: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    row_idx: tl.tensor,
    count: tl.tensor,
    token: tl.tensor,
    j: tl.tensor,
    weight: tl.tensor,
    chosen: tl.tensor,
    valid: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """`token` is a column and `j` a row; either may run past its end."""
    if mask is not None:
        valid &= tl.load(mask + token, token < count, other=0) != 0
    chosen = tl.where(valid, chosen, -1)
    if finished is not None:
        chosen = tl.where(tl.load(finished + token, token < count, other=0) != 0, EXPERTS, chosen)
    slot, exists = token * K + j, (token < count) & (j < K)
    store_float(weights + slot, tl.where(valid, weight, 0.0), exists)
    tl.store(ids + slot, chosen, exists)
    if row_idx is not None:
        tl.store(row_idx + slot, j * count + token, exists)


def output_dtypes(spec: GateSpec, inputs: GateInputs) -> dict[str, Any]:
    """Of the tensors that `store_choice` writes."""
    return {"weights": spec.dtype, "ids": torch.int32, "row_idx": torch.int32 if inputs.has_row_idx else None}
