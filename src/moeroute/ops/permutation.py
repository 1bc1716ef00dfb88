"""Tokens to rows sorted by expert, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Addends, Backend, Window
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.plan import Plan, check_plan, check_vector
from moeroute.runtime.checks import FLOATING, check_flag, check_matrix, check_out, check_shape
from moeroute.runtime.errors import invalid
from moeroute.runtime.shortcut import shortcut


@shortcut
def permute(tokens: Tensor, plan: Plan, *, zero_tail: bool = True, out: Tensor | None = None) -> Tensor:
    """Copy `tokens` [T, H], of any dtype, to the rows [R, H] that `plan` gives them. Rows that hold no slot are zero.

    `zero_tail=False` leaves the rows from `plan.offsets[-1]` on unwritten.
    """
    count, hidden = check_matrix("tokens", tokens, None, "[T, H]")
    planned, _, rows = check_plan(plan, tokens)
    if count != planned:
        raise invalid("tokens", f"of shape [{planned}, H] to match the plan", [count, hidden])
    if not check_flag("zero_tail", zero_tail):
        check_vector("plan.offsets", plan.offsets, tokens)
    if out is not None:
        check_out(out, (rows, hidden), tokens)
    offsets = None if zero_tail else plan.offsets
    return scatter_rows(Window(0, rows), tokens, plan.slot_to_row, plan.row_to_slot, offsets, out=out)


@shortcut
def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Sum each token's `rows` [R, H] times its `weights` [T, k], in slot order, to give [T, H].

    The row of a skipped slot, or of one whose weight is 0, is not read.
    """
    count, hidden = check_matrix("rows", rows, FLOATING, "[R, H]")
    tokens, k, planned = check_plan(plan, rows)
    if count != planned:
        raise invalid("rows", f"of shape [{planned}, H] to match the plan", [count, hidden])
    if weights is not None:
        check_shape("weights", weights, FLOATING, (tokens, k), rows)
    if out is not None:
        check_out(out, (tokens, hidden), rows, weights)
    return sum_rows(Window(0, count), rows, plan.slot_to_row, weights, plan.row_to_slot, out=out)


def _permute_backward(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (index,) = ctx.saved_tensors
    if grad.dtype in FLOATING.members:
        return (sum_rows(ctx.spec, grad, index, None, None),)
    if grad.is_complex():
        parts = torch.view_as_real(grad.resolve_conj()).flatten(1)
        return (torch.view_as_complex(sum_rows(ctx.spec, parts, index, None, None).unflatten(1, (-1, 2))),)
    return (sum_rows(ctx.spec, grad.float(), index, None, None).to(grad.dtype),)  # float8


@operator("permute", Derivative(lambda ctx, spec, tensors, _: ctx.save_for_backward(tensors[1]), _permute_backward))
def scatter_rows(
    backend: Backend,
    window: Window,
    tokens: Tensor,
    index: Tensor,
    row_to_slot: Tensor | None,
    offsets: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = backend.empty(tokens, (window.end - window.start, tokens.shape[1]), tokens.dtype)
    backend.permute(window, tokens, index, row_to_slot, offsets, out)
    return out


class _Wanted(NamedTuple):
    """The gradients that a backward pass of unpermute is to give; None where one is not wanted."""

    window: Window
    row_count: int | None
    weights_dtype: torch.dtype | None


def _keep(
    window: Window, rows: Tensor, weights: Tensor | None, for_rows: bool, for_weights: bool
) -> tuple[_Wanted, Tensor | None, Tensor | None]:
    """Each gradient needs only the other factor, so the large one is kept only when the weights learn."""
    dtype = weights.dtype if weights is not None and for_weights else None
    wanted = _Wanted(window, rows.shape[0] if for_rows else None, dtype)
    return wanted, rows if for_weights else None, weights if for_rows else None


def _gradients(wanted: _Wanted, *tensors: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    grad_rows, grad_weights = _unpermute_backward(wanted, *tensors)
    return None if wanted.row_count is None else grad_rows, None if wanted.weights_dtype is None else grad_weights


def _save_sum(ctx: Any, window: Window, tensors: Sequence[Any], _: Tensor) -> None:
    rows, index, weights, row_to_slot = tensors
    needs = ctx.needs_input_grad
    ctx.wanted, rows, weights = _keep(window, rows, weights, needs[0], needs[2])
    ctx.save_for_backward(rows, index, weights, row_to_slot if needs[0] else None)


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_rows, grad_weights = _gradients(ctx.wanted, grad, *ctx.saved_tensors)
    return grad_rows, None, grad_weights


@operator("unpermute", Derivative(_save_sum, _sum_backward))
def sum_rows(
    backend: Backend,
    window: Window,
    rows: Tensor,
    index: Tensor,
    weights: Tensor | None,
    row_to_slot: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`row_to_slot`, the inverse of `index`, serves backward alone. It is None where `index` may repeat."""
    if out is None:
        out = backend.empty(rows, (index.shape[0], rows.shape[1]), rows.dtype)
    backend.unpermute(window, rows, index, weights, out)
    return out


def _save_sum_with_addends(ctx: Any, window: Window, tensors: Sequence[Any], _: Tensor) -> None:
    rows, index, weights, _, _, bias, ids = tensors
    needs = ctx.needs_input_grad
    ctx.wanted, *kept = _keep(window, rows, weights, needs[0], needs[2])
    ctx.wanted_of_bias = None
    kept_of_bias: list[Tensor | None] = [None, None]
    if bias is not None and (needs[5] or needs[2]):
        ctx.wanted_of_bias, *kept_of_bias = _keep(Window(0, bias.shape[0]), bias, weights, needs[5], needs[2])
    ctx.save_for_backward(index, *kept, ids, *kept_of_bias)


def _sum_with_addends_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    index, rows, weights, ids, bias, bias_weights = ctx.saved_tensors
    grad_rows, grad_weights = _gradients(ctx.wanted, grad, rows, index, weights, None)
    grad_bias = None
    if ctx.wanted_of_bias is not None:
        grad_bias, through_bias = _gradients(ctx.wanted_of_bias, grad, bias, ids, bias_weights, None)
        if grad_weights is not None and through_bias is not None:
            grad_weights = grad_weights + through_bias
    grad_skips = (grad if needed else None for needed in ctx.needs_input_grad[3:5])
    return grad_rows, None, grad_weights, *grad_skips, grad_bias


@operator("unpermute_with_addends", Derivative(_save_sum_with_addends, _sum_with_addends_backward))
def sum_rows_with_addends(
    backend: Backend,
    window: Window,
    rows: Tensor,
    index: Tensor,
    weights: Tensor | None,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    ids: Tensor | None,
) -> Tensor:
    out = backend.empty(rows, (index.shape[0], rows.shape[1]), rows.dtype)
    backend.unpermute(window, rows, index, weights, out, Addends(skip1, skip2, bias, ids))
    return out


@operator("unpermute_backward")
def _unpermute_backward(
    backend: Backend,
    wanted: _Wanted,
    grad_out: Tensor,
    rows: Tensor | None,
    index: Tensor,
    weights: Tensor | None,
    row_to_slot: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """A gradient that is not wanted comes back empty, since an operator cannot return None."""
    window, row_count, weights_dtype = wanted
    grad_rows = grad_weights = next_slot = None
    if row_count is not None:
        grad_rows = backend.empty(grad_out, (row_count, grad_out.shape[1]), grad_out.dtype)
        if row_to_slot is None:
            row_to_slot, next_slot = backend.empty(index, (row_count,), int32), backend.empty(index, index.shape, int32)
            backend.link_slots(window, index, row_to_slot, next_slot)
    if weights_dtype is not None:
        grad_weights = backend.empty(index, index.shape, weights_dtype)
    backend.unpermute_backward(window, grad_out, rows, index, weights, row_to_slot, next_slot, grad_rows, grad_weights)
    return (
        backend.empty(grad_out, (0,), grad_out.dtype) if grad_rows is None else grad_rows,
        backend.empty(grad_out, (0,), grad_out.dtype) if grad_weights is None else grad_weights,
    )
