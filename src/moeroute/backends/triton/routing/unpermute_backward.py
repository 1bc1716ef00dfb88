"""Both gradients of unpermute, in one pass over the rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import UnpermuteBackwardLaunch, UnpermuteBackwardSpec
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.rows import WARPS, my_tile
from moeroute.backends.triton.target import WARP, power_of_two, vector_width
from moeroute.runtime.metadata import Rows, Slots

_TILE_BYTES = 4096


@triton.jit
def _load_weights(weights: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.full(slot.shape, 1, tl.float32) if weights is None else load_float(weights + slot, mask)


@Kernel
def _by_slot(
    grad_out: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    row_to_slot: tl.tensor,
    next_slot: tl.tensor,
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    slots: tl.int32,
    row_count: tl.int32,
    grad_stride: tl.int64,
    stride: tl.int64,
    start: tl.int64,
    length: tl.int32,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    VECTOR: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a few slots along their whole rows, and zeroes the vacant rows that have those slots' numbers."""
    await_inputs(OVERLAP)
    block = block_of(tl.program_id(0), SLOTS)
    slot = block[:, None]
    row, named = locate(index + slot, slot < slots, start, length)
    row = row.to(tl.int64)
    if grad_rows is not None:
        weight = _load_weights(weights, slot, slot < slots)
        vacant = tl.load(row_to_slot + slot, slot < row_count, other=0) < 0
        writes = named
        if next_slot is not None:  # Of the slots that share a row, only the first writes it.
            writes &= tl.load(row_to_slot + row, named, other=-1) == slot
    products = tl.zeros((SLOTS, COLUMNS), tl.float32)
    for first in range(0, HIDDEN, COLUMNS):
        # The order of the sum below follows the width of the loads. These two hints make that VECTOR under Triton's
        # public launch too, which knows of no multiple but 16.
        column = first + tl.max_contiguous(tl.arange(0, COLUMNS), VECTOR)[None, :]
        inside = column < HIDDEN
        grad_row = grad_out + tl.multiple_of(block // K * grad_stride, VECTOR)[:, None]
        grad = load_float(grad_row + column, named & inside)
        if grad_weights is not None:
            products = tl.fma(grad, load_float(rows + row * stride + column, named & inside), products)
        if grad_rows is not None:
            store_float(grad_rows + row * HIDDEN + column, grad * weight, writes & inside)
            store_float(grad_rows + slot * HIDDEN + column, tl.zeros_like(grad), vacant & inside)
    if grad_weights is not None:
        store_float(grad_weights + slot, tl.sum(products, 1, keep_dims=True), slot < slots)


@Kernel
def _by_chain(
    grad_out: tl.tensor,
    weights: tl.tensor,
    row_to_slot: tl.tensor,
    next_slot: tl.tensor,
    grad_rows: tl.tensor,
    row_count: tl.int32,
    grad_stride: tl.int64,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write again the rows that several slots name, summing along their chains."""
    await_inputs(OVERLAP)
    row, column = my_tile(HIDDEN, SLOTS, COLUMNS)
    slot = tl.load(row_to_slot + row, row < row_count, other=-1)
    shared = tl.load(next_slot + slot, slot >= 0, other=-1) >= 0
    slot = tl.where(shared, slot, -1)
    total = tl.zeros((SLOTS, COLUMNS), tl.float32)
    while tl.max(slot) >= 0:
        grad = load_float(grad_out + (slot // K).to(tl.int64) * grad_stride + column, (slot >= 0) & (column < HIDDEN))
        total += grad * _load_weights(weights, slot, slot >= 0)
        slot = tl.load(next_slot + slot, slot >= 0, other=-1)
    store_float(grad_rows + row * HIDDEN + column, total, shared & (column < HIDDEN))


def unpermute_backward(
    spec: UnpermuteBackwardSpec,
    grad_out: Rows,
    rows: Rows | None,
    index: Slots,
    weights: Slots | None,
    rows_repeat: bool,
) -> UnpermuteBackwardLaunch:
    k, device, hidden, itemsize = spec.k, grad_out.device, grad_out.shape[1], grad_out.itemsize
    stride = 0 if rows is None else rows.row_stride
    columns = min(power_of_two(hidden), _TILE_BYTES // itemsize)
    tile_slots, blocks = min(_TILE_BYTES // itemsize // columns, WARPS * WARP), -(-hidden // columns)
    vector = vector_width(itemsize, grad_out.row_stride, stride, hidden)
    multiples = dict.fromkeys(("grad_out", "grad_rows", "grad_stride"), vector)
    shape = {"K": k or 1, "SLOTS": tile_slots, "COLUMNS": columns, "HIDDEN": hidden}
    shared: dict[str, Any] = {
        "grad_out": grad_out,
        "weights": weights,
        "row_to_slot": int32 if spec.for_rows else None,
        "next_slot": int32 if rows_repeat else None,
        "grad_rows": grad_out.dtype if spec.for_rows else None,
        "grad_stride": grad_out.row_stride,
    }
    by_slot = _by_slot.variant(WARPS, multiples | {"rows": vector, "stride": vector}, **shape, VECTOR=vector).bind(
        device,
        "slots row_count start length grad_out rows index weights row_to_slot next_slot grad_rows grad_weights",
        **shared,
        rows=rows,
        index=index,
        grad_weights=spec.weights_dtype,
        stride=stride,
    )
    by_chain = _by_chain.variant(WARPS, multiples, **shape).bind(
        device, "row_count grad_out weights row_to_slot next_slot grad_rows", **shared
    )

    def launch(
        tokens: int,
        start: int,
        end: int,
        grad_out: Tensor,
        rows: Tensor | None,
        index: Tensor,
        weights: Tensor | None,
        row_to_slot: Tensor | None,
        next_slot: Tensor | None,
        grad_rows: Tensor | None,
        grad_weights: Tensor | None,
    ) -> None:
        slots, row_count = tokens * k, 0 if grad_rows is None else grad_rows.shape[0]
        tensors = grad_out, rows, index, weights, row_to_slot, next_slot, grad_rows, grad_weights
        by_slot(-(-max(slots, row_count) // tile_slots), slots, row_count, start, end - start, *tensors)
        if rows_repeat:
            programs = -(-row_count // tile_slots) * blocks
            by_chain(programs, row_count, grad_out, weights, row_to_slot, next_slot, grad_rows)

    return launch
