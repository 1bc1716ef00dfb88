"""The experts' products between permute and unpermute."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moeroute.permutation import permute, unpermute
from moeroute.plan import make_plan

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class Projection(NamedTuple):
    """One linear map per expert: `weight` [E, out, in] with any strides, and `bias` [E, out]."""

    weight: Tensor
    bias: Tensor | None = None


def apply_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    return run_experts(tokens, expert_ids, weights, Projection(gate_up_proj), Projection(down_proj), activation)


def run_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: str | Callable[[Tensor], Tensor],
    after: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Experts of any layout: the weighted sum of `after(down(activation(up(token))))`.

    A named activation is gated, with the gate half first. A callable maps the rows of `up` to those that `down` takes.
    """
    plan = make_plan(expert_ids, up.weight.shape[0]).trim()

    def project(rows: Tensor, projection: Projection) -> Tensor:
        weight, bias = projection
        parts = rows.split(plan.counts.tolist())
        return torch.cat(
            [functional.linear(x, weight[e], None if bias is None else bias[e]) for e, x in enumerate(parts)]
        )

    rows = project(permute(tokens, plan), up)
    if isinstance(activation, str):
        gate, value = rows.chunk(2, -1)
        rows = ACTIVATIONS[activation](gate) * value
    else:
        rows = activation(rows)
    rows = project(rows, down)
    return unpermute(rows if after is None else after(rows), plan, weights)
