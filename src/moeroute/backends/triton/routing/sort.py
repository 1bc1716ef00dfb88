"""Sorting and linking slots by ids that have no known bound."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense_index
from moeroute.backends.protocol import Window
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import Variant, await_inputs, empty
from moeroute.runtime.shortcut import step

MAX_COMPARED_SLOTS = 8192  # Up to here, comparing every pair in one launch beats a radix sort's many.
_RANKED = tl.constexpr(16)
_BLOCK = tl.constexpr(512)


@triton.jit
def _load_keys(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Unsigned, so that negative ids and missing slots tie for last place."""
    keys = tl.maximum(tl.load(ids + slot, slot < slots, other=-1), -1)
    return keys.to(tl.uint32 if keys.dtype == tl.int32 else tl.uint64, bitcast=True)


@triton.jit
def _rank(
    ids: tl.tensor, slot_to_row: tl.tensor, row_to_slot: tl.tensor, slots: tl.int32, OVERLAP: tl.constexpr
) -> None:
    """A slot's row is the number of slots that sort before it."""
    await_inputs(OVERLAP)
    slot = tl.program_id(0) * _RANKED + tl.arange(0, _RANKED)[:, None]
    mine = _load_keys(ids, slot, slots)
    before, first = tl.zeros((_RANKED, _BLOCK), tl.int32), 0
    while first < slots:
        other = first + tl.arange(0, _BLOCK)[None, :]
        theirs = _load_keys(ids, other, slots)
        before += ((theirs < mine) | ((theirs == mine) & (other < slot))).to(tl.int32)
        first += _BLOCK
    row = tl.sum(before, 1, keep_dims=True)
    tl.store(slot_to_row + slot, row, slot < slots)
    tl.store(row_to_slot + row, slot, slot < slots)


@triton.jit
def _invert(
    order: tl.tensor, slot_to_row: tl.tensor, row_to_slot: tl.tensor, slots: tl.int32, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    row = block_of(tl.program_id(0), _BLOCK)
    slot = tl.load(order + row, row < slots, other=0)
    tl.store(slot_to_row + slot, row, row < slots)
    tl.store(row_to_slot + row, slot, row < slots)


@triton.jit
def _link(
    index: tl.tensor,
    order: tl.tensor,
    row_to_slot: tl.tensor,
    next_slot: tl.tensor,
    slots: tl.int32,
    start: tl.int64,
    length: tl.int32,
    OVERLAP: tl.constexpr,
) -> None:
    """In sorted order, the slots that name one row are neighbours."""
    await_inputs(OVERLAP)
    place = block_of(tl.program_id(0), _BLOCK)
    exists, has_previous, has_next = place < slots, (place > 0) & (place < slots), place + 1 < slots
    slot, following = tl.load(order + place, exists, other=0), tl.load(order + place + 1, has_next, other=0)
    row, named = locate(index + slot, exists, start, length)
    next_row, next_named = locate(index + following, has_next, start, length)
    previous = tl.load(order + place - 1, has_previous, other=0)
    previous_row, previous_named = locate(index + previous, has_previous, start, length)
    tl.store(next_slot + slot, tl.where(named & next_named & (next_row == row), following, -1), exists)
    tl.store(row_to_slot + row, slot, named & ~(previous_named & (previous_row == row)))


_RANKING, _INVERTING, _LINKING = Variant(_rank, 8, registers=128), Variant(_invert, 4), Variant(_link, 4)


def sort_slots(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
    ids, slots = dense_index(ids), ids.numel()
    if slots <= MAX_COMPARED_SLOTS:
        _RANKING.launch(-(-slots // _RANKED.value), (ids, slot_to_row, row_to_slot), slots)
    else:
        # Flipping the sign bit makes a signed sort give the unsigned order.
        order = ids.view(-1).clamp(min=-1).bitwise_xor_(torch.iinfo(ids.dtype).min).argsort(stable=True)
        _INVERTING.launch(-(-slots // _BLOCK.value), (order, slot_to_row, row_to_slot), slots)


def link_slots(window: Window, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
    index, slots = dense_index(index), index.numel()
    order = empty(index, (slots,), torch.int32)
    sort_slots(index, next_slot, order)  # The inverse order is not needed, and is overwritten next.
    step(Tensor.fill_, row_to_slot, -1)
    tensors = (index, order, row_to_slot, next_slot)
    _LINKING.launch(-(-slots // _BLOCK.value), tensors, slots, window.start, window.end - window.start)
