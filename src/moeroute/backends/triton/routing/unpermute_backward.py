"""Both gradients of unpermute, in one pass over the rows."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import Window
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import WARP, Variant, await_inputs, power_of_two, vector_width
from moeroute.backends.triton.routing.rows import WARPS, my_tile

_TILE_BYTES = 4096


@triton.jit
def _load_weights(weights: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.full(slot.shape, 1, tl.float32) if weights is None else load_float(weights + slot, mask)


@triton.jit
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
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a few slots along their whole rows, and zeroes the vacant rows that have those slots' numbers."""
    await_inputs(OVERLAP)
    slot = block_of(tl.program_id(0), SLOTS)[:, None]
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
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = column < HIDDEN
        grad = load_float(grad_out + slot // K * grad_stride + column, named & inside)
        if grad_weights is not None:
            products = tl.fma(grad, load_float(rows + row * stride + column, named & inside), products)
        if grad_rows is not None:
            store_float(grad_rows + row * HIDDEN + column, grad * weight, writes & inside)
            store_float(grad_rows + slot * HIDDEN + column, tl.zeros_like(grad), vacant & inside)
    if grad_weights is not None:
        store_float(grad_weights + slot, tl.sum(products, 1, keep_dims=True), slot < slots)


@triton.jit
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


@functools.cache
def _variants(k: int, hidden: int, itemsize: int, vector: int) -> tuple[Variant, Variant, int, int]:
    columns = min(power_of_two(hidden), _TILE_BYTES // itemsize)
    slots = min(_TILE_BYTES // itemsize // columns, WARPS * WARP)
    multiples = dict.fromkeys(("grad_out", "rows", "grad_rows", "grad_stride", "stride"), vector)
    shape = {"K": k, "SLOTS": slots, "COLUMNS": columns, "HIDDEN": hidden}
    by_slot, by_chain = (Variant(kernel, WARPS, multiples, **shape) for kernel in (_by_slot, _by_chain))
    return by_slot, by_chain, slots, -(-hidden // columns)


def unpermute_backward(
    window: Window,
    grad_out: Tensor,
    rows: Tensor | None,
    index: Tensor,
    weights: Tensor | None,
    row_to_slot: Tensor | None,
    next_slot: Tensor | None,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    (count, k), hidden, itemsize = index.shape, grad_out.shape[1], grad_out.itemsize
    grad_out, grad_stride = dense_rows(grad_out)
    rows, stride = (None, 0) if rows is None else dense_rows(rows)
    vector = vector_width(itemsize, grad_stride | stride | hidden)
    by_slot, by_chain, tile_slots, blocks = _variants(k or 1, hidden, itemsize, vector)
    weights, row_to_slot = dense(weights), dense(row_to_slot)
    slots, row_count = count * k, 0 if grad_rows is None else grad_rows.shape[0]
    by_slot.launch(
        -(-max(slots, row_count) // tile_slots),
        (grad_out, rows, dense_index(index), weights, row_to_slot, next_slot, grad_rows, grad_weights),
        *(slots, row_count, grad_stride, stride, window.start, window.end - window.start),
    )
    if next_slot is not None and hidden:
        tensors = (grad_out, weights, row_to_slot, next_slot, grad_rows)
        by_chain.launch(-(-row_count // tile_slots) * blocks, tensors, row_count, grad_stride)
