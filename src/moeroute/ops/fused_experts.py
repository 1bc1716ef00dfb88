"""The experts as one differentiable operator, whose forward pass is the same whether or not gradients follow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.backends.formats import matrix_shape
from moeroute.backends.protocol import Activation, ActivationBackwardSpec, Backend, GemmSpec, PlanSpec
from moeroute.ops.dispatch import Derivative, operator, refuse_second_derivative
from moeroute.ops.plan import slot_planner, sort_by_expert
from moeroute.ops.products import ProjectionBackward, Runs, Side, projection_flops, projection_launch
from moeroute.ops.projection import ProjectionSpec
from moeroute.runtime.checks import MAX_INDEX
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Meta, Rows, Slots, Strided, contiguous


class ExpertsSpec(NamedTuple):
    activation: Activation
    up: ProjectionSpec
    down: ProjectionSpec
    keeps_pre_activations: bool


def _save(ctx: Any, tensors: Sequence[Maybe], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, outputs[1])


def _backward(ctx: Any, grad: Maybe, grad_kept: Maybe) -> tuple[Maybe, ...]:
    """The routing weights go with the activations rather than the second product's result, which need not be kept."""
    if grad_kept is not None:
        return refuse_second_derivative(ctx)
    if grad is None:
        return ()
    spec, (*inputs, pre_activations), needs = ctx.spec, ctx.saved_tensors, ctx.needs_input_grad
    (tokens, ids, weights), up, down = inputs[:3], inputs[3:7], inputs[7:]
    (for_tokens, _, for_weights), for_up, for_down = needs[:3], needs[3:7], needs[7:11]
    if not spec.keeps_pre_activations:  # A program that was exported without gradients.
        pre_activations = fused_experts(spec._replace(keeps_pre_activations=True), *inputs)[1].detach()
    runs, is_routed = Runs(), ids is not None
    if is_routed:
        slot_to_row, row_to_slot, _, offsets = sort_by_expert(PlanSpec(0, down[0].shape[0]), ids, MAX_INDEX)
        runs = Runs(offsets, slot_to_row, row_to_slot, ids.shape[1])

    second = ProjectionBackward(spec.down, down, for_down, runs, Side(grad, is_routed))
    wanted = ActivationBackwardSpec(spec.activation, for_tokens or any(for_up), any(for_down), for_weights)
    unweighted = second.of_rows() if wanted.for_pre_activations or for_weights else None
    grad_pre_activations, weighted, grad_weights = _activation_backward(
        wanted, pre_activations, unweighted, runs.offsets, runs.row_to_slot, weights
    )
    del unweighted
    row_weights = weights.reshape(-1, 1)[row_to_slot] if is_routed and for_down[1] else None
    grad_down = second.of_parts(Side(weighted), row_weights)
    del weighted
    if for_weights and down[1] is not None:
        by_bias = runs.multiply(second.grad, down[1].unsqueeze(1), widens=grad.itemsize < 4)
        grad_weights = grad_weights + by_bias.view(-1)[slot_to_row].where(slot_to_row >= 0, 0)

    first = ProjectionBackward(spec.up, up, for_up, runs, Side(grad_pre_activations))
    return (
        first.of_rows(combines=is_routed) if for_tokens else None,
        None,
        grad_weights.to(weights.dtype) if for_weights else None,
        *first.of_parts(Side(tokens, is_routed)),
        *grad_down,
    )


def _flops(spec: ExpertsSpec, tokens: Any, ids: Any, weights: Any, *parts: Any) -> int:
    rows = tokens[0] if ids is None else ids[0] * ids[1]
    return projection_flops(spec.up, rows, parts[0], parts[2]) + projection_flops(spec.down, rows, parts[4], parts[6])


@operator("experts", derivative=Derivative(_save, _backward), flops=_flops)
def fused_experts(
    backend: Backend,
    spec: ExpertsSpec,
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
) -> Callable[..., tuple[Tensor, Tensor]]:
    """The result, and the pre-activations, which have no rows unless the spec keeps them.

    Without `ids` there is one expert, with no axis E, which every token takes with weight 1.
    """
    device, dtype, keeps = tokens.device, tokens.dtype, spec.keeps_pre_activations
    columns, _ = matrix_shape(spec.up.format, up)
    k, make_plan, offsets = 1, None, None
    if ids is not None:
        k, make_plan = ids.shape[1], slot_planner(backend, PlanSpec(0, down.shape[0]), ids)
        offsets = Meta(torch.int32, device, down.shape[:1], (1,))
    activating = GemmSpec(k=k, gathers=ids is not None, activation=spec.activation, keeps_pre_activations=keeps)
    combining = GemmSpec(k=k, combines=ids is not None)
    activations = contiguous(device, dtype, spec.activation.width(columns))
    first = projection_launch(backend, spec.up, activating, tokens, (up, up_bias, up_a, up_b), offsets)
    second = projection_launch(
        backend, spec.down, combining, activations, (down, down_bias, down_a, down_b), offsets, weights
    )
    new_rows = backend.allocator(device, dtype, columns)

    def run(tokens: Tensor, ids: Any, weights: Maybe, *parts: Any) -> tuple[Tensor, Tensor]:
        up, up_bias, up_a, up_b, down, down_bias, down_a, down_b = parts
        slot_to_row, row_to_slot, _, offsets = (None,) * 4 if make_plan is None else make_plan(ids, MAX_INDEX)
        kept = new_rows(tokens.shape[0] * k if keeps else 0)
        rows = first(tokens, up, up_bias, up_a, up_b, offsets, slot_to_row, row_to_slot, None, kept if keeps else None)
        return second(rows, down, down_bias, down_a, down_b, offsets, slot_to_row, row_to_slot, weights, None), kept

    return run


@operator("activation_backward")
def _activation_backward(
    backend: Backend,
    spec: ActivationBackwardSpec,
    pre_activations: Rows,
    grad: Rows | None,
    offsets: Fixed | None,
    row_to_slot: Flat | None,
    weights: Slots | None,
) -> Callable[[Tensor, Maybe, Maybe, Maybe, Maybe], tuple[Tensor, Tensor, Tensor]]:
    """The pre-activations' gradient, the weighted activations and the weights' gradient, each empty unless wanted."""
    device, dtype, columns = pre_activations.device, pre_activations.dtype, pre_activations.shape[1]
    launch, (activation, *wanted) = backend.activation_backward(spec, pre_activations, grad, weights), spec
    k, widest = (1, dtype) if weights is None else (weights.shape[1], torch.promote_types(dtype, weights.dtype))
    allocators = (
        backend.allocator(device, dtype, columns),
        backend.allocator(device, dtype, activation.width(columns)),
        backend.allocator(device, torch.promote_types(widest, torch.float32), k),
    )

    def run(pre_activations: Tensor, grad: Maybe, offsets: Maybe, row_to_slot: Maybe, weights: Maybe) -> Any:
        rows = pre_activations.shape[0]
        counts = rows, rows, 0 if weights is None else weights.shape[0]
        outputs = [new(count if want else 0) for new, count, want in zip(allocators, counts, wanted, strict=True)]
        outputs[2].zero_()
        given = [output if want else None for output, want in zip(outputs, wanted, strict=True)]
        launch(pre_activations, grad, offsets, row_to_slot, weights, *given)
        return tuple(outputs)

    return run
