"""Gated experts as one differentiable operator, whose forward pass is the same whether or not gradients follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.activations import gated_activation, gated_activation_backward
from moeroute.backends.protocol import Backend, ExpertsSpec, PlanSpec, UnpermuteBackwardSpec
from moeroute.ops.dispatch import Derivative, operator, refuse_second_derivative
from moeroute.ops.permute import scatter_rows
from moeroute.ops.plan import Plan, plan_allocator, sort_by_expert
from moeroute.ops.projection import Projection, matrices_gradient, project
from moeroute.ops.unpermute import Maybe, TopK, sum_rows, unpermute_backward
from moeroute.runtime.checks import MAX_INDEX
from moeroute.runtime.metadata import Rows, Slots, Strided
from moeroute.runtime.private import is_plain


class SortedRows:
    """The way between tokens and their rows, for a plan that needs no validation."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        plan = Plan._make(sort_by_expert(PlanSpec(0, experts), ids, MAX_INDEX))
        # Trimming is free on a CPU, and most rows are unused on a rank with few experts.
        can_be_read = ids.is_cpu and not torch.compiler.is_compiling() and is_plain(plan.offsets)
        self.plan = plan.trim() if can_be_read else plan
        self.count, self._slots = self.plan.row_to_slot.shape[0], ids.shape[0] * ids.shape[1]

    def _index(self, by_slot: bool) -> Tensor:
        return self.plan.slot_to_row.reshape(self._slots, 1) if by_slot else self.plan.slot_to_row

    def scatter(self, values: Tensor, by_slot: bool = False) -> Tensor:
        """`values` has a row for each token, or for each slot."""
        index, (_, row_to_slot, _, offsets) = self._index(by_slot), self.plan
        return scatter_rows(
            TopK(index.shape[1]), values, index, row_to_slot, offsets, None, index.shape[0], 0, self.count
        )

    def sum(self, rows: Tensor, weights: Maybe = None, by_slot: bool = False) -> Tensor:
        index = self._index(by_slot)
        return sum_rows(
            TopK(index.shape[1]), rows, index, weights, self.plan.row_to_slot, None, index.shape[0], 0, self.count
        )


def _save(ctx: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, outputs[1])


def _backward(ctx: Any, grad: Maybe, grad_pre_activations: Maybe) -> tuple[Maybe, ...]:
    """The routing weights go with the activations rather than the second product's result, which need not be kept."""
    if grad_pre_activations is not None:
        return refuse_second_derivative(ctx)
    if grad is None:
        return ()
    tokens, ids, weights, gate_up, down, pre_activations = ctx.saved_tensors
    (activation, was_kept), (for_tokens, _, for_weights, for_gate_up, for_down) = ctx.spec, ctx.needs_input_grad[:5]
    rows_of = SortedRows(ids, down.shape[0])
    count, offsets = rows_of.count, rows_of.plan.offsets
    # A program that was exported without gradients keeps nothing.
    before = pre_activations[:count] if was_kept else project(rows_of.scatter(tokens), Projection(gate_up), offsets)
    activations = gated_activation(activation, before) if for_weights or for_down else None
    grad_rows, row_weights = rows_of.scatter(grad), rows_of.scatter(weights.reshape(weights.numel(), 1), by_slot=True)
    own = torch.arange(count, dtype=torch.int32, device=ids.device)  # Scaling rows is unpermuting each to itself.
    grad_tokens = grad_weights = grad_gate_up = grad_down = None
    if activations is not None and for_down:
        weighted = sum_rows(TopK(1), activations, own, row_weights, own, None, count, 0, count)
        grad_down = matrices_gradient(grad_rows, weighted, offsets, down.stride(2) != 1)
    if for_tokens or for_weights or for_gate_up:
        spec = UnpermuteBackwardSpec(1, for_tokens or for_gate_up, weights.dtype if for_weights else None)
        grad_rows = project(grad_rows, Projection(down.mT), offsets)
        grad_rows, grad_row_weights = unpermute_backward(
            spec, grad_rows, activations if for_weights else None, own, row_weights, own, count, 0, count, count
        )
        if for_weights:
            grad_weights = rows_of.sum(grad_row_weights, by_slot=True).view(weights.shape)
    if for_tokens or for_gate_up:
        grad_rows = gated_activation_backward(activation, before, grad_rows)
    if for_gate_up:
        grad_gate_up = matrices_gradient(grad_rows, rows_of.scatter(tokens), offsets, gate_up.stride(2) != 1)
    if for_tokens:
        grad_tokens = rows_of.sum(project(grad_rows, Projection(gate_up.mT), offsets))
    return grad_tokens, None, grad_weights, grad_gate_up, grad_down


@operator(
    "gated_experts",
    derivative=Derivative(_save, _backward),
    flops=lambda tokens, ids, weights, gate_up, down: 6 * ids[0] * ids[1] * down[1] * down[2],
)
def gated_experts(
    backend: Backend, spec: ExpertsSpec, tokens: Rows, ids: Slots, weights: Slots, gate_up: Strided, down: Strided
) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The result, and the pre-activations, which have no rows unless the spec keeps them."""
    planning, keeps = PlanSpec(0, down.shape[0]), spec.keeps_pre_activations
    make_plan, new_plan = backend.make_plan(planning, ids), plan_allocator(backend, planning, ids.device, ids.shape[1])
    launch = backend.gated_experts(spec, tokens, weights, gate_up, down)
    new_rows = backend.allocator(tokens.device, tokens.dtype, gate_up.shape[1])

    def run(tokens: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        slot_to_row, row_to_slot, counts, offsets = new_plan(ids.shape[0], MAX_INDEX)
        make_plan(MAX_INDEX, ids, slot_to_row, row_to_slot, counts, offsets)
        kept = new_rows(ids.numel() if keeps else 0)
        return launch(tokens, weights, gate_up, down, slot_to_row, row_to_slot, offsets, kept if keeps else None), kept

    return run
