"""Rows sorted by expert back to their tokens, as weighted sums."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, int32

from moeroute.backends.protocol import Addends, Backend, UnpermuteBackwardSpec
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.plan import Plan, check_plan, not_a_plan
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    check_counts,
    check_matrix,
    check_out,
    check_out_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows, Slots


class TopK(NamedTuple):
    """The spec of the operators that take an index, which may be [T, k] or flat."""

    k: int


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Sum each token's `rows` [R, H] times its `weights` [T, k], in slot order, to give [T, H].

    The row of a skipped slot, or of one whose weight is 0, is not read.
    """
    if not isinstance(plan, Plan):
        raise not_a_plan(plan)
    return _prepare_unpermute((), rows, plan[0], weights, plan[1], out)


@prepared
def _prepare_unpermute(
    options: tuple[()], rows: Rows, slot_to_row: Slots, weights: Slots | None, row_to_slot: Flat, out: Rows | None
) -> Callable[[Tensor, Tensor, Maybe, Tensor, Maybe], Tensor]:
    _, hidden = check_matrix("rows", rows, FLOATING, "[R, H]")
    k = check_plan(slot_to_row, row_to_slot, rows)
    if weights is not None:
        check_tensor("weights", weights, FLOATING, rows)
    if out is not None:
        check_out(out, rows, weights)
    total = sum_rows.prepare(TopK(k), rows, slot_to_row, weights, row_to_slot, out)

    def run(rows: Tensor, slot_to_row: Tensor, weights: Maybe, row_to_slot: Tensor, out: Maybe) -> Tensor:
        slots, count = slot_to_row.shape, row_to_slot.numel()
        tokens = slots[0]
        check_counts(tokens * k, count)
        if rows.shape[0] != count:
            raise wrong_shape("rows", rows, (count, "H"), " to match the plan")
        if weights is not None and weights.shape != slots:
            raise wrong_shape("weights", weights, slots)
        if out is not None:
            check_out_shape(out, (tokens, hidden))
        return total(rows, slot_to_row, weights, row_to_slot, out, tokens, 0, count)

    return run


class _Wanted(NamedTuple):
    spec: UnpermuteBackwardSpec
    sizes: tuple[int, int, int, int]


def _keep(
    k: int, sizes: Sequence[int], rows: Tensor, weights: Maybe, for_rows: bool, for_weights: bool
) -> tuple[_Wanted, Maybe, Maybe]:
    """Each gradient needs only the other factor, so the large one is kept only when the weights learn."""
    spec = UnpermuteBackwardSpec(k, for_rows, weights.dtype if weights is not None and for_weights else None)
    tokens, start, end = sizes
    wanted = _Wanted(spec, (tokens, start, end, rows.shape[0]))
    return wanted, rows if for_weights else None, weights if for_rows else None


def _gradients(
    wanted: _Wanted, grad: Tensor, rows: Maybe, index: Tensor, weights: Maybe, row_to_slot: Maybe
) -> tuple[Maybe, Maybe]:
    spec, sizes = wanted
    grad_rows, grad_weights = unpermute_backward(spec, grad, rows, index, weights, row_to_slot, *sizes)
    return grad_rows if spec.for_rows else None, None if spec.weights_dtype is None else grad_weights


def _save_sum(ctx: Any, tensors: Sequence[Any], _: Tensor) -> None:
    rows, index, weights, row_to_slot = tensors
    needs = ctx.needs_input_grad
    ctx.wanted, rows, weights = _keep(ctx.spec.k, ctx.sizes, rows, weights, needs[0], needs[2])
    ctx.save_for_backward(rows, index, weights, row_to_slot if needs[0] else None)


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    grad_rows, grad_weights = _gradients(ctx.wanted, grad, *ctx.saved_tensors)
    return grad_rows, None, grad_weights


@operator("unpermute", ["tokens", "start", "end"], Derivative(_save_sum, _sum_backward))
def sum_rows(
    backend: Backend,
    spec: TopK,
    rows: Rows,
    index: Slots,
    weights: Slots | None,
    row_to_slot: Flat | None,
    out: Rows | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, int, int, int], Tensor]:
    """`row_to_slot`, the inverse of `index`, serves backward alone. It is None where `index` may repeat."""
    launch = backend.unpermute(spec.k, rows, index, weights, Addends())
    new_sums = backend.allocator(rows.device, rows.dtype, rows.shape[1])

    def run(
        rows: Tensor, index: Tensor, weights: Maybe, row_to_slot: Maybe, out: Maybe, tokens: int, start: int, end: int
    ) -> Tensor:
        if out is None:
            out = new_sums(tokens)
        launch(tokens, start, end, rows, index, weights, out)
        return out

    return run


def _save_sum_with_addends(ctx: Any, tensors: Sequence[Any], _: Tensor) -> None:
    rows, index, weights, _, _, bias, ids = tensors
    needs, k, (tokens, count) = ctx.needs_input_grad, ctx.spec.k, ctx.sizes
    ctx.wanted, *kept = _keep(k, (tokens, 0, count), rows, weights, needs[0], needs[2])
    ctx.wanted_of_bias = None
    kept_of_bias: list[Maybe] = [None, None]
    if bias is not None and (needs[5] or needs[2]):
        ctx.wanted_of_bias, *kept_of_bias = _keep(k, (tokens, 0, bias.shape[0]), bias, weights, needs[5], needs[2])
    ctx.save_for_backward(index, *kept, ids, *kept_of_bias)


def _sum_with_addends_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    index, rows, weights, ids, bias, bias_weights = ctx.saved_tensors
    grad_rows, grad_weights = _gradients(ctx.wanted, grad, rows, index, weights, None)
    grad_bias = None
    if ctx.wanted_of_bias is not None:
        grad_bias, through_bias = _gradients(ctx.wanted_of_bias, grad, bias, ids, bias_weights, None)
        if grad_weights is not None and through_bias is not None:
            grad_weights = grad_weights + through_bias
    grad_skips = (grad if needed else None for needed in ctx.needs_input_grad[3:5])
    return grad_rows, None, grad_weights, *grad_skips, grad_bias


@operator("unpermute_with_addends", ["tokens", "count"], Derivative(_save_sum_with_addends, _sum_with_addends_backward))
def sum_rows_with_addends(
    backend: Backend,
    spec: TopK,
    rows: Rows,
    index: Slots,
    weights: Slots | None,
    skip1: Slots | None,
    skip2: Slots | None,
    bias: Fixed | None,
    ids: Slots | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, int, int], Tensor]:
    """Over all `count` rows."""
    launch = backend.unpermute(spec.k, rows, index, weights, Addends(skip1, skip2, bias, ids))
    new_sums = backend.allocator(rows.device, rows.dtype, rows.shape[1])

    def run(
        rows: Tensor,
        index: Tensor,
        weights: Maybe,
        skip1: Maybe,
        skip2: Maybe,
        bias: Maybe,
        ids: Maybe,
        tokens: int,
        count: int,
    ) -> Tensor:
        out = new_sums(tokens)
        launch(tokens, 0, count, rows, index, weights, out, skip1, skip2, bias, ids)
        return out

    return run


def both_gradients(
    backend: Backend,
    spec: UnpermuteBackwardSpec,
    grad_out: Rows,
    rows: Rows | None,
    index: Slots,
    weights: Slots | None,
    row_to_slot: Flat | None,
) -> Callable[[Tensor, Maybe, Tensor, Maybe, Maybe, int, int, int, int], tuple[Tensor, Tensor]]:
    """A gradient that is not wanted comes back empty, since an operator cannot return None."""
    (k, for_rows, weights_dtype), device = spec, grad_out.device
    invert = backend.invert_index(index) if for_rows and row_to_slot is None else None
    launch = backend.unpermute_backward(spec, grad_out, rows, index, weights, invert is not None)
    new_rows, new_vector = (
        backend.allocator(device, grad_out.dtype, grad_out.shape[1]),
        backend.allocator(device, int32),
    )
    new_weights = backend.allocator(device, weights_dtype or grad_out.dtype, k)

    def run(
        grad_out: Tensor,
        rows: Maybe,
        index: Tensor,
        weights: Maybe,
        row_to_slot: Maybe,
        tokens: int,
        start: int,
        end: int,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        grad_rows, grad_weights = new_rows(count if for_rows else 0), new_weights(tokens if weights_dtype else 0)
        next_slot = None
        if invert is not None:
            row_to_slot, next_slot = new_vector(count), new_vector(tokens * k)
            invert(start, end, index, row_to_slot, next_slot)
        wanted = grad_rows if for_rows else None, grad_weights if weights_dtype else None
        launch(tokens, start, end, grad_out, rows, index, weights, row_to_slot, next_slot, *wanted)
        return grad_rows, grad_weights

    return run


unpermute_backward = operator("unpermute_backward", ["tokens", "start", "end", "count"])(both_gradients)
