"""Gate and plan in one call."""

from typing import NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend, RouteSpec
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.gate import Groups, gate_arguments, logits_gradient, save_choice
from moeroute.ops.plan import Plan, empty_plan, plan_spec
from moeroute.runtime.checks import FLOATING, check_matrix
from moeroute.runtime.shortcut import shortcut


class Route(NamedTuple):
    weights: Tensor
    expert_ids: Tensor
    plan: Plan


@shortcut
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
) -> Route:
    """`gate` and then `make_plan` on `logits` [T, E], with their options and results, in fewer launches."""
    shape = check_matrix("logits", logits, FLOATING, "[T, E]")
    gating, logits, bias, mask, expert_ids = gate_arguments(
        shape, logits, k, scoring, renormalize, scale, bias, groups, mask, expert_ids, dtype
    )
    planning = plan_spec(shape[0] * gating.k, shape[1], local_experts, capacity, align)
    results = _route(RouteSpec(gating, planning), logits, bias, mask, expert_ids)
    return Route(results[0], results[1], Plan._make(results[2:]))


@operator(
    "route", Derivative(save_choice, lambda ctx, grad, *_: logits_gradient(ctx.spec.gate, grad, *ctx.saved_tensors))
)
def _route(
    backend: Backend, spec: RouteSpec, logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    shape = (logits.shape[0], spec.gate.k)
    weights, ids = backend.empty(logits, shape, spec.gate.dtype), backend.empty(logits, shape, int32)
    results = (weights, ids, *empty_plan(backend, spec.plan, ids))
    backend.route(spec, logits, bias, mask, replay, *results)
    return results
