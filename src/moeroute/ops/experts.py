"""The experts between gate and output: fused where a back end can, and otherwise step by step."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moeroute.backends.protocol import ACTIVATIONS, Backend, PlanSpec, Window
from moeroute.ops.dispatch import operator
from moeroute.ops.permutation import scatter_rows, sum_rows
from moeroute.ops.plan import Plan, sort_by_expert
from moeroute.ops.projection import Projection, project
from moeroute.runtime.checks import (
    FLOATING,
    MAX_EXPERTS,
    check_choice,
    check_int,
    check_matrix,
    check_shape,
    check_slots,
    check_tensor,
    needs_gradient,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.shortcut import abandon_recording, shortcut

RowFunction = Callable[[Tensor], Tensor]

ACTIVATION_FUNCTIONS: dict[str, RowFunction] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@shortcut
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
    return run_experts(tokens, expert_ids, weights, Projection(gate_up_proj), Projection(down_proj), activation)


def run_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: str | RowFunction,
    after: RowFunction | None = None,
) -> Tensor:
    """Experts of any layout: the weighted sum of `after(down(activation(up(token))))`.

    A named activation is gated, with the gate half first. A callable maps the rows of `up` to those that `down` takes.
    """
    experts = _check_shapes(tokens, expert_ids, weights, up, down, gated=isinstance(activation, str))
    if dtype := autocast_dtype(tokens):
        abandon_recording()
        tokens, up, down = tokens.to(dtype), _cast(up, dtype), _cast(down, dtype)
    for name, projection in ("gate_up_proj", up), ("down_proj", down):
        for tensor in projection:
            if tensor is not None and tensor.dtype != tokens.dtype:
                raise invalid(name, f"{tokens.dtype} like the tokens", tensor.dtype)

    plan = Plan._make(sort_by_expert(PlanSpec(0, experts, None, 1), expert_ids))
    is_plain = after is None and up.bias is None and down.bias is None
    if is_plain and isinstance(activation, str) and not needs_gradient(tokens, weights, up.weight, down.weight):
        return _gated_experts(_Activation(activation), tokens, weights, up.weight, down.weight, *plan)
    return _step_by_step(tokens, plan, weights, up, down, activation, after)


def autocast_dtype(tokens: Tensor) -> torch.dtype | None:
    """The type in which autocast has the experts work on `tokens`, or None where it does not apply."""
    device_type = tokens.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and tokens.dtype is not torch.float64:
        return torch.get_autocast_dtype(device_type)
    return None


def _cast(projection: Projection, dtype: torch.dtype) -> Projection:
    return Projection(projection.weight.to(dtype), None if projection.bias is None else projection.bias.to(dtype))


def _check_shapes(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, up: Projection, down: Projection, gated: bool
) -> int:
    """Return the number of experts."""
    _, hidden = check_matrix("tokens", tokens, FLOATING, "[T, H]")
    check_shape("weights", weights, FLOATING, check_slots("expert_ids", expert_ids, tokens), tokens)
    shape = check_tensor("gate_up_proj", up.weight, FLOATING, tokens)
    if len(shape) != 3 or shape[2] != hidden or (gated and shape[1] % 2):
        raise invalid("gate_up_proj", f"of shape [E, 2I, {hidden}]", list(shape))
    experts = check_int("the number of experts", shape[0], 0, MAX_EXPERTS)
    width = shape[1] // 2 if gated else check_tensor("down_proj", down.weight, FLOATING)[-1]
    check_shape("down_proj", down.weight, FLOATING, (experts, hidden, width), tokens)
    for name, bias, size in (
        ("the bias of gate_up_proj", up.bias, shape[1]),
        ("the bias of down_proj", down.bias, hidden),
    ):
        if bias is not None:
            check_shape(name, bias, FLOATING, (experts, size), tokens)
    return experts


def _step_by_step(
    tokens: Tensor,
    plan: Plan,
    weights: Tensor,
    up: Projection,
    down: Projection,
    activation: str | RowFunction,
    after: RowFunction | None = None,
) -> Tensor:
    abandon_recording()
    if tokens.is_cpu and type(plan.offsets) is Tensor and not torch.compiler.is_compiling():
        plan = plan.trim()  # Free on a CPU, and most rows are unused on a rank with few experts.
    window = Window(0, plan.row_to_slot.shape[0])
    rows = project(scatter_rows(window, tokens, plan.slot_to_row, plan.row_to_slot, plan.offsets), up, plan.offsets)
    if isinstance(activation, str):
        gate, value = rows.chunk(2, -1)
        rows = ACTIVATION_FUNCTIONS[activation](gate) * value
    else:
        rows = activation(rows).to(tokens.dtype)
        check_shape("the activation's result", rows, None, (window.end, down.weight.shape[2]), tokens)
    rows = project(rows, down, plan.offsets)
    if after is not None:
        rows = after(rows).to(tokens.dtype)
        check_shape("the experts' output", rows, None, (window.end, tokens.shape[1]), tokens)
    return sum_rows(window, rows, plan.slot_to_row, weights, plan.row_to_slot)


class _Activation(NamedTuple):
    activation: str


@operator("gated_experts")
def _gated_experts(
    backend: Backend,
    spec: _Activation,
    tokens: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    slot_to_row: Tensor,
    row_to_slot: Tensor,
    counts: Tensor,
    offsets: Tensor,
) -> Tensor:
    out = backend.gated_experts(spec.activation, tokens, weights, gate_up, down, slot_to_row, row_to_slot, offsets)
    if out is not NotImplemented:
        return out
    plan = Plan(slot_to_row, row_to_slot, counts, offsets)
    return _step_by_step(tokens, plan, weights, Projection(gate_up), Projection(down), spec.activation)
