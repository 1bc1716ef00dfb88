"""Inverting an index that may repeat, as a chain of slots for each row."""

import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import InvertIndexLaunch
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.sort import sort_slots
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Slots

_BLOCK = tl.constexpr(512)


@Kernel
def _invert_index(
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


def invert_index(index: Slots) -> InvertIndexLaunch:
    sort, new_order, block = sort_slots(index), allocator(index.device, int32), _BLOCK.value
    run = _invert_index.variant(4).bind(
        index.device,
        "slots start length index order row_to_slot next_slot",
        index=index,
        order=int32,
        row_to_slot=int32,
        next_slot=int32,
    )

    def launch(start: int, end: int, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
        slots = index.numel()
        order = new_order(slots)
        sort(index, next_slot, order)  # The inverse order is not needed, and is overwritten next.
        run(-(-slots // block), slots, start, end - start, index, order, row_to_slot.fill_(-1), next_slot)

    return launch
