"""The experts between gate and output: fused, or step by step around a caller's own functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.protocol import Activation
from moeroute.ops.activation import ClampedSwiGLU, activation_spec
from moeroute.ops.fused_experts import ExpertsSpec, fused_experts
from moeroute.ops.linear import grouped_linear
from moeroute.ops.permute import permute
from moeroute.ops.plan import make_plan
from moeroute.ops.projection import (
    Projection,
    ProjectionSpec,
    autocast_dtype,
    cast,
    check_projection,
    needs_cast,
    take_apart,
)
from moeroute.ops.unpermute import unpermute
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    check_matrix,
    check_tensor,
    count_tokens,
    needs_gradient,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Fixed, Rows, Slots, Strided
from moeroute.runtime.private import is_plain

RowFunction = Callable[[Tensor], Tensor]
_Options = tuple[Activation, ProjectionSpec, ProjectionSpec, torch.dtype | None]


def apply_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_proj: Projection | Tensor,
    down_proj: Projection | Tensor,
    *,
    activation: str | ClampedSwiGLU = "silu",
    gated: bool = True,
    interleaved: bool = False,
) -> Tensor:
    """Each token's weighted sum of its experts, `down(activation(gate(token)) * up(token))`, as [T, H].

    Args:
        tokens: [T, H].
        expert_ids: [T, k]. Ids outside 0..E-1 are skipped.
        weights: [T, k], in any floating type.
        gate_up_proj: a `Projection` or its weight, [E, 2I, H] with the gate half first. A floating one has the tokens'
            dtype, unless under autocast.
        down_proj: the same, [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2" or a `ClampedSwiGLU`.
        gated: if False, the first projection is [E, I, H] and an expert is `down(activation(first(token)))`.
        interleaved: the gate has the even rows of the first projection, and up the odd ones.
    """
    if expert_ids is None:
        check_tensor("expert_ids", expert_ids, INTEGER)
    return _apply(activation_spec(activation, gated, interleaved), tokens, expert_ids, weights, gate_up_proj, down_proj)


def apply_shared_expert(
    tokens: Tensor,
    gate_up_proj: Projection | Tensor,
    down_proj: Projection | Tensor,
    *,
    activation: str | ClampedSwiGLU = "silu",
    gated: bool = True,
) -> Tensor:
    """One expert, whose projections have no axis E, on every token."""
    return _apply(activation_spec(activation, gated), tokens, None, None, gate_up_proj, down_proj)


def _apply(
    activation: Activation, tokens: Tensor, ids: Tensor | None, weights: Tensor | None, up: Any, down: Any
) -> Tensor:
    up_spec, *up_parts = take_apart("gate_up_proj", up)
    down_spec, *down_parts = take_apart("down_proj", down)
    options = activation, up_spec, down_spec, autocast_dtype(tokens)
    return _prepare_experts(options, tokens, ids, weights, *up_parts, *down_parts)


@prepared
def _prepare_experts(
    options: _Options,
    tokens: Rows,
    ids: Slots | None,
    weights: Slots | None,
    up: Strided,
    up_bias: Fixed | None,
    up_a: Strided | None,
    up_b: Strided | None,
    down: Strided,
    down_bias: Fixed | None,
    down_a: Strided | None,
    down_b: Strided | None,
) -> Callable[..., Tensor]:
    activation, up_spec, down_spec, autocast = options
    first, second = (up, up_bias, up_a, up_b), (down, down_bias, down_a, down_b)
    _, hidden = check_matrix("tokens", tokens, FLOATING, "[T, H]")
    if ids is not None:
        _, k = check_matrix("expert_ids", ids, INTEGER, "[T, k]", tokens)
        if (shape := check_matrix("weights", weights, FLOATING, "[T, k]", tokens))[1] != k:
            raise invalid("weights", f"of shape [T, {k}] like expert_ids", list(shape))
    casts, axes, is_gated = autocast is not None, 2 if ids is None else 3, activation.gate != "none"
    *experts, columns, depth = shape = check_projection("gate_up_proj", up_spec, first, tokens, casts, axes)
    if depth != hidden or (is_gated and columns % 2):
        raise invalid("gate_up_proj", f"of shape [{'E, ' * len(experts)}{'2' * is_gated}I, {hidden}]", list(shape))
    wanted = (*experts, hidden, activation.width(columns))
    if (shape := check_projection("down_proj", down_spec, second, tokens, casts, axes)) != wanted:
        raise invalid("down_proj", f"of shape {list(wanted)}", list(shape))

    dtype = autocast or tokens.dtype
    if needs_cast(dtype, tokens, up_bias, down_bias):
        return functools.partial(_cast_and_run, (activation, up_spec, down_spec, dtype))
    spec = ExpertsSpec(activation, up_spec, down_spec, needs_gradient(tokens, weights, *first, *second))
    fused = fused_experts.prepare(spec, tokens, ids, weights, *first, *second)

    def run(tokens: Tensor, ids: Tensor | None, weights: Any, *parts: Tensor | None) -> Tensor:
        if ids is not None:
            count_tokens("expert_ids", ids, tokens)
            if weights.shape != ids.shape:
                raise wrong_shape("weights", weights, ids.shape)
        return fused(tokens, ids, weights, *parts)[0]

    return run


def _cast_and_run(options: Any, tokens: Tensor, ids: Any, weights: Any, *parts: Any) -> Tensor:
    dtype, (up, up_bias, up_a, up_b, down, down_bias, down_a, down_b) = options[-1], parts
    up_bias, down_bias = cast("gate_up_proj.bias", up_bias, dtype), cast("down_proj.bias", down_bias, dtype)
    parts = up, up_bias, up_a, up_b, down, down_bias, down_a, down_b
    return _prepare_experts(options, cast("tokens", tokens, dtype), ids, weights, *parts)


def run_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: RowFunction,
    after: RowFunction | None = None,
) -> Tensor:
    """Experts of any kind: the weighted sum of `after(down(activation(up(token))))`. Rows come in the plan's order."""
    experts = up.weight.shape[0]
    plan = make_plan(expert_ids, max(experts, 1), local_experts=range(experts))
    # Trimming is free on a CPU, and most rows are unused on a rank with few experts.
    if expert_ids.is_cpu and not torch.compiler.is_compiling() and is_plain(plan.offsets):
        plan = plan.trim()
    rows = grouped_linear(permute(tokens, plan), up, plan.offsets)
    dtype = rows.dtype
    rows = grouped_linear(activation(rows).to(dtype), down, plan.offsets)
    return unpermute(rows if after is None else after(rows).to(dtype), plan, weights)
