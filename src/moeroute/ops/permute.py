"""Tokens to rows sorted by expert."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend
from moeroute.ops.dispatch import NO_OPTIONS, Derivative, operator
from moeroute.ops.plan import Plan, check_plan, check_vector, not_a_plan, slot_sorter
from moeroute.ops.unpermute import TopK, sum_rows
from moeroute.runtime import pool
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    check_counts,
    check_flag,
    check_matrix,
    check_out,
    check_out_shape,
    wrong_shape,
)
from moeroute.runtime.metadata import Fixed, Flat, Meta, Rows, Slots, contiguous


def permute(tokens: Tensor, plan: Plan, *, zero_tail: bool = True, out: Tensor | None = None) -> Tensor:
    """Copy `tokens` [T, H], of any dtype, to the rows [R, H] that `plan` gives them. Rows that hold no slot are zero.

    `zero_tail=False` leaves the rows from `plan.offsets[-1]` on unwritten.
    """
    if not isinstance(plan, Plan):
        raise not_a_plan(plan)
    if zero_tail is True or check_flag("zero_tail", zero_tail):
        return _prepare_permute((), tokens, plan[0], plan[1], None, out)
    return _prepare_permute(("up to the last offset",), tokens, plan[0], plan[1], plan[3], out)


@prepared
def _prepare_permute(
    options: tuple[Any, ...],
    tokens: Rows,
    slot_to_row: Slots,
    row_to_slot: Flat,
    offsets: Fixed | None,
    out: Rows | None,
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]:
    _, hidden = check_matrix("tokens", tokens, None, "[T, H]")
    k = check_plan(slot_to_row, row_to_slot, tokens)
    if options:
        check_vector("plan.offsets", offsets, tokens)
    if out is not None:
        check_out(out, tokens)
    scatter = scatter_rows.prepare(TopK(k), tokens, slot_to_row, row_to_slot, offsets, out)

    def run(
        tokens: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, offsets: Tensor | None, out: Tensor | None
    ) -> Tensor:
        count, rows = slot_to_row.shape[0], row_to_slot.numel()
        check_counts(count * k, rows)
        if tokens.shape[0] != count:
            raise wrong_shape("tokens", tokens, (count, "H"), " to match the plan")
        if out is not None:
            check_out_shape(out, (rows, hidden))
        return scatter(tokens, slot_to_row, row_to_slot, offsets, out, count, 0, rows)

    return run


def tokens_gradient(spec: TopK, grad: Tensor, index: Tensor, *sizes: int) -> Tensor:
    """From that of the rows, in any type that can have one. The sizes are T and the window."""

    def total(rows: Tensor) -> Tensor:
        tokens, start, end = sizes
        return sum_rows(spec, rows, index, None, None, None, tokens, start, end)

    if grad.dtype in FLOATING.members:
        return total(grad)
    if grad.is_complex():
        parts = total(torch.view_as_real(grad.resolve_conj()).flatten(1))
        return torch.view_as_complex(parts.unflatten(1, (-1, 2)))
    return total(grad.float()).to(grad.dtype)  # float8


def _permute_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None]:
    return (None if grad is None else tokens_gradient(ctx.spec, grad, ctx.saved_tensors[0], *ctx.sizes),)


def _save_index(ctx: Any, tensors: Sequence[Tensor], _: Tensor) -> None:
    ctx.save_for_backward(tensors[1])


@operator("permute", ["count", "start", "end"], Derivative(_save_index, _permute_backward))
def scatter_rows(
    backend: Backend,
    spec: TopK,
    tokens: Rows,
    index: Slots,
    row_to_slot: Flat | None,
    offsets: Fixed | None,
    out: Rows | None,
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, int, int, int], Tensor]:
    launch = backend.permute(spec.k, tokens, index, row_to_slot, offsets)
    new_rows = backend.allocator(tokens.device, tokens.dtype, tokens.shape[1])
    is_real_cpu = isinstance(tokens, Meta) and tokens.device.type == "cpu"

    def run(
        tokens: Tensor,
        index: Tensor,
        row_to_slot: Tensor | None,
        offsets: Tensor | None,
        out: Tensor | None,
        count: int,
        start: int,
        end: int,
    ) -> Tensor:
        rows = new_rows(end - start) if out is None else out
        launch(count, start, end, tokens, index, row_to_slot, offsets, rows)
        if offsets is not None and out is None and is_real_cpu and rows.nbytes >= pool.LEAST_BYTES:
            pool.erase(rows, int(offsets[-1:].sum()))  # Or the unwritten rows would show an earlier output.
        return rows

    return run


def _save_positions(ctx: Any, _: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[-1])


@operator("sort_and_permute", ["count", "start", "end"], Derivative(_save_positions, _permute_backward))
def sort_and_scatter(
    backend: Backend, spec: TopK, tokens: Rows, ids: Slots
) -> Callable[[Tensor, Tensor, int, int, int], tuple[Tensor, Tensor]]:
    """A window of the rows sorted by ids that have no known bound, and each slot's position in that order."""
    sort = slot_sorter(backend, NO_OPTIONS, ids)
    launch = backend.permute(spec.k, tokens, contiguous(tokens.device, int32), None, None)
    new_rows = backend.allocator(tokens.device, tokens.dtype, tokens.shape[1])

    def run(tokens: Tensor, ids: Tensor, count: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        positions, out = sort(ids)[0], new_rows(end - start)
        launch(count, start, end, tokens, positions, None, None, out)
        return out, positions

    return run


@operator("sort_and_permute_sources", ["count", "start", "end"], Derivative(_save_positions, _permute_backward))
def sort_and_scatter_sources(
    backend: Backend, spec: TopK, tokens: Rows, ids: Slots, sources: Slots
) -> Callable[[Tensor, Tensor, Tensor, int, int, int], tuple[Tensor, Tensor, Tensor, Tensor]]:
    """The same where a slot's row is token `sources[slot] % T`.

    It gives the rows, each source's position, the sorted ids, and the positions again as an index [T, k].
    """
    sort, invert, k = slot_sorter(backend, NO_OPTIONS, ids), slot_sorter(backend, NO_OPTIONS, sources), spec.k
    launch = backend.permute(k, tokens, contiguous(tokens.device, int32, k), None, None)
    new_rows = backend.allocator(tokens.device, tokens.dtype, tokens.shape[1])
    new_index = backend.allocator(tokens.device, int32, k)

    def run(
        tokens: Tensor, ids: Tensor, sources: Tensor, count: int, start: int, end: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        slot_to_row, row_to_slot = sort(ids)
        # Sorting gives a permutation even where `sources` is none, so every row is written.
        positions, out = slot_to_row.index_select(0, invert(sources)[1]), new_rows(end - start)
        index = new_index(count).copy_(positions.as_strided((count, k), (1, count)))
        launch(count, start, end, tokens, index, None, None, out)
        return out, positions, ids.view(-1).index_select(0, row_to_slot).int(), index

    return run
