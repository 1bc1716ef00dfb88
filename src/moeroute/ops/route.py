"""Gate and plan in one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend, GateInputs, GateSpec, PlanSpec
from moeroute.ops.bias_history import as_in_forward
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.gate import Groups, as_groups, check_extras, check_gate, gate, logits_gradient, save_choice
from moeroute.ops.plan import Plan, as_bounds, check_plan_sizes, make_plan, plan_allocator, plan_spec
from moeroute.runtime.cache import maker, prepared
from moeroute.runtime.checks import FLOATING, check_flag, check_matrix
from moeroute.runtime.metadata import Fixed, Flat, Meta, Rows, Slots

_Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class Route(NamedTuple):
    weights: Tensor
    expert_ids: Tensor
    plan: Plan


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    mask: Tensor | None = None,
    expert_ids: Tensor | None = None,
    dtype: torch.dtype | None = None,
    local_experts: range | None = None,
    capacity: int | None = None,
    align: int = 1,
    pad_to_capacity: bool = False,
    priority: bool | None = None,
) -> Route:
    """`gate` and then `make_plan` on `logits` [T, E], with their options and results, in fewer launches.

    With `priority`, an expert over `capacity` keeps the slots of the highest weights.
    """
    if priority is not None and check_flag("priority", priority):
        _, experts = check_matrix("logits", logits, FLOATING, "[T, E]")
        weights, ids = gate(
            logits, k, scoring=scoring, renormalize=renormalize, scale=scale, bias=bias, groups=groups, mask=mask,
            expert_ids=expert_ids, dtype=dtype,
        )  # fmt: skip
        plan = make_plan(
            ids, experts, local_experts=local_experts, capacity=capacity, align=align, pad_to_capacity=pad_to_capacity,
            priority=weights,
        )  # fmt: skip
        return Route(weights, ids, plan)
    first, stop = (None, None) if local_experts is None else as_bounds(local_experts)
    options: tuple[Any, ...] = (capacity is not None, align, pad_to_capacity, first, stop)
    options += (k, scoring, renormalize, scale, dtype)
    if groups is not None:
        options += as_groups(groups)
    return _prepare_route(options, logits, bias, mask, expert_ids, capacity)


@prepared
def _prepare_route(
    options: tuple[Any, ...], logits: Rows, bias: Fixed | None, mask: Flat | None, replay: Slots | None
) -> Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None, int | None], Route]:
    _, experts = check_matrix("logits", logits, FLOATING, "[T, E]")
    gating = check_gate(options[5:], logits, bias, mask, replay)
    planning = plan_spec(experts, *options[:5])
    as_route, as_plan = maker(Route), maker(Plan)
    k, has_extras = gating.k, not (bias is None and mask is None and replay is None)
    choose = _route.prepare(_RouteSpec(gating, planning), logits, bias if replay is None else None, mask, replay)

    def run(
        logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None, capacity: int | None
    ) -> Route:
        tokens = logits.shape[0]
        if has_extras:
            bias = check_extras(k, logits, bias, mask, replay)
        results = choose(logits, bias, mask, replay, tokens, check_plan_sizes(planning, tokens * k, capacity))
        return as_route((results[0], results[1], as_plan(results[2:])))

    return run


class _RouteSpec(NamedTuple):
    gate: GateSpec
    plan: PlanSpec


def _route_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None]:
    return logits_gradient(ctx.spec.gate, grad, *ctx.saved_tensors)


@operator("route", ["tokens", "capacity"], Derivative(save_choice, _route_backward))
def _route(
    backend: Backend, spec: _RouteSpec, logits: Rows, bias: Fixed | None, mask: Flat | None, replay: Slots | None
) -> Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None, int, int], _Results]:
    launch, k = backend.route(spec.gate, spec.plan, GateInputs(logits, bias, mask, replay)), spec.gate.k
    new_weights, new_ids = (backend.allocator(logits.device, dtype, k) for dtype in (spec.gate.dtype, int32))
    new_plan, is_real = plan_allocator(backend, spec.plan, logits.device, k), isinstance(logits, Meta)

    def run(
        logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None, tokens: int, capacity: int
    ) -> _Results:
        if bias is not None and is_real:
            bias = as_in_forward(bias, logits)
        weights, ids, plan = new_weights(tokens), new_ids(tokens), new_plan(tokens, capacity)
        launch(tokens, capacity, logits, bias, mask, replay, weights, ids, plan)
        return weights, ids, *plan

    return run
