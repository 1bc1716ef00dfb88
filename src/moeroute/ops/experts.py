"""The experts between gate and output: fused where that is possible, and otherwise step by step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.activations import gated_activation
from moeroute.backends.protocol import ACTIVATIONS, ExpertsSpec
from moeroute.ops.gated_experts import SortedRows, gated_experts
from moeroute.ops.projection import Projection, project
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    check_choice,
    check_int,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    count_tokens,
    needs_gradient,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Fixed, Meta, Rows, Slots, Strided

Maybe = Tensor | None
RowFunction = Callable[[Tensor], Tensor]
Activation = str | RowFunction
MaybeFunction = RowFunction | None


def apply_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """Each token's weighted sum of its gated experts, `down(activation(gate(token)) * up(token))`, as [T, H].

    Args:
        tokens: [T, H].
        expert_ids: [T, k]. Ids outside 0..E-1 are skipped.
        weights: [T, k], in any floating type.
        gate_up_proj: [E, 2I, H], the gate half first, in the tokens' dtype unless under autocast.
        down_proj: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh" or "relu".
    """
    check_choice("activation", activation, ACTIVATIONS)
    options = (activation, None, autocast_dtype(tokens))
    return _prepare_experts(options, tokens, expert_ids, weights, gate_up_proj, None, down_proj, None, activation, None)


def run_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    after: MaybeFunction = None,
) -> Tensor:
    """Experts of any layout: the weighted sum of `after(down(activation(up(token))))`.

    A named activation is gated, with the gate half first. A callable maps the rows of `up` to those that `down` takes.
    """
    options = (
        activation if isinstance(activation, str) else None,
        None if after is None else "after",
        autocast_dtype(tokens),
    )
    return _prepare_experts(
        options, tokens, expert_ids, weights, up.weight, up.bias, down.weight, down.bias, activation, after
    )


def autocast_dtype(tokens: Tensor) -> torch.dtype | None:
    """The type in which autocast has the experts work on `tokens`, or None where it does not apply."""
    if not isinstance(tokens, Tensor) or tokens.is_meta or tokens.dtype is torch.float64:
        return None
    device_type = "cpu" if tokens.is_cpu else tokens.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@prepared
def _prepare_experts(
    options: tuple[Any, ...],
    tokens: Rows,
    ids: Slots,
    weights: Slots,
    up: Strided,
    up_bias: Fixed | None,
    down: Strided,
    down_bias: Fixed | None,
) -> Callable[[Tensor, Tensor, Tensor, Tensor, Maybe, Tensor, Maybe, Activation, MaybeFunction], Tensor]:
    name, has_after, autocast = options
    _check_shapes(tokens, ids, weights, up, up_bias, down, down_bias, gated=name is not None)
    casts = autocast is not None and any(
        m is not None and m.dtype != autocast for m in (tokens, up, up_bias, down, down_bias)
    )
    for label, meta in ("gate_up_proj", up), ("gate_up_proj", up_bias), ("down_proj", down), ("down_proj", down_bias):
        if not casts and meta is not None and meta.dtype != tokens.dtype:
            raise invalid(label, f"{tokens.dtype} like the tokens", meta.dtype)
    fused = None
    is_simple = name is not None and not has_after and up_bias is None and down_bias is None
    if is_simple and not casts:
        fused = gated_experts.prepare(
            ExpertsSpec(name, needs_gradient(tokens, weights, up, down)), tokens, ids, weights, up, down
        )

    def run(
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        up: Tensor,
        up_bias: Maybe,
        down: Tensor,
        down_bias: Maybe,
        activation: Activation,
        after: MaybeFunction,
    ) -> Tensor:
        count_tokens("expert_ids", ids, tokens)
        if weights.shape != ids.shape:
            raise wrong_shape("weights", weights, ids.shape)
        if fused is not None:
            return fused(tokens, ids, weights, up, down)[0]
        if not casts:
            return _step_by_step(
                tokens, ids, weights, Projection(up, up_bias), Projection(down, down_bias), activation, after
            )
        first = Projection(*_cast("gate_up_proj", autocast, up, up_bias))
        second = Projection(*_cast("down_proj", autocast, down, down_bias))
        return run_experts(_cast("tokens", autocast, tokens)[0], ids, weights, first, second, activation, after)

    return run


def _cast(name: str, dtype: torch.dtype, *tensors: Maybe) -> list[Any]:
    for tensor in tensors:
        check_readable(name, tensor)
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _check_shapes(
    tokens: Meta,
    ids: Meta,
    weights: Meta,
    up: Meta,
    up_bias: Meta | None,
    down: Meta,
    down_bias: Meta | None,
    gated: bool,
) -> None:
    _, hidden = check_matrix("tokens", tokens, FLOATING, "[T, H]")
    _, k = check_matrix("expert_ids", ids, INTEGER, "[T, k]", tokens)
    if check_matrix("weights", weights, FLOATING, "[T, k]", tokens)[1] != k:
        raise wrong_shape("weights", weights, ids.shape)
    shape = check_tensor("gate_up_proj", up, FLOATING, tokens)
    if len(shape) != 3 or shape[2] != hidden or (gated and shape[1] % 2):
        raise wrong_shape("gate_up_proj", up, ("E", "2I", hidden))
    experts = check_int("the number of experts", shape[0], 0, MAX_EXPERTS)
    width = shape[1] // 2 if gated else check_tensor("down_proj", down, FLOATING)[-1]
    check_shape("down_proj", down, FLOATING, (experts, hidden, width), tokens)
    for name, bias, size in ("gate_up_proj", up_bias, shape[1]), ("down_proj", down_bias, hidden):
        if bias is not None:
            check_shape(f"the bias of {name}", bias, FLOATING, (experts, size), tokens)


def _step_by_step(
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    after: MaybeFunction,
) -> Tensor:
    rows_of = SortedRows(ids, up.weight.shape[0])
    used, offsets = rows_of.count, rows_of.plan.offsets
    rows = project(rows_of.scatter(tokens), up, offsets)
    if isinstance(activation, str):
        rows = gated_activation(activation, rows)
    else:
        rows = activation(rows).to(tokens.dtype)
        check_shape("the activation's result", rows, None, (used, down.weight.shape[2]), tokens)
    rows = project(rows, down, offsets)
    if after is not None:
        rows = after(rows).to(tokens.dtype)
        check_shape("the experts' output", rows, None, (used, tokens.shape[1]), tokens)
    return rows_of.sum(rows, weights)
