"""Sorting slots by ids that have no known bound."""

import torch
import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import SortLaunch
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import check_memory
from moeroute.backends.triton.overlap import await_inputs
from moeroute.runtime.metadata import Slots

MAX_COMPARED_SLOTS = 8192  # Up to here, comparing every pair in one launch beats a radix sort's many.
_RANKED = tl.constexpr(16)
_BLOCK = tl.constexpr(512)


@triton.jit
def _load_sort_keys(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Unsigned, so that negative ids and missing slots tie for last place."""
    keys = tl.maximum(tl.load(ids + slot, slot < slots, other=-1), -1)
    return keys.to(tl.uint32 if keys.dtype == tl.int32 else tl.uint64, bitcast=True)


@Kernel
def _rank(
    ids: tl.tensor, slot_to_row: tl.tensor, row_to_slot: tl.tensor, slots: tl.int32, OVERLAP: tl.constexpr
) -> None:
    """A slot's row is the number of slots that sort before it."""
    await_inputs(OVERLAP)
    slot = tl.program_id(0) * _RANKED + tl.arange(0, _RANKED)[:, None]
    mine = _load_sort_keys(ids, slot, slots)
    before, first = tl.zeros((_RANKED, _BLOCK), tl.int32), 0
    while first < slots:
        other = first + tl.arange(0, _BLOCK)[None, :]
        theirs = _load_sort_keys(ids, other, slots)
        before += ((theirs < mine) | ((theirs == mine) & (other < slot))).to(tl.int32)
        first += _BLOCK
    row = tl.sum(before, 1, keep_dims=True)
    tl.store(slot_to_row + slot, row, slot < slots)
    tl.store(row_to_slot + row, slot, slot < slots)


@Kernel
def _store_order(
    order: tl.tensor, slot_to_row: tl.tensor, row_to_slot: tl.tensor, slots: tl.int32, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    row = block_of(tl.program_id(0), _BLOCK)
    slot = tl.load(order + row, row < slots, other=0)
    tl.store(slot_to_row + slot, row, row < slots)
    tl.store(row_to_slot + row, slot, row < slots)


def sort_slots(ids: Slots) -> SortLaunch:
    rank = _rank.variant(8, registers=128).bind(
        ids.device, "slots ids slot_to_row row_to_slot", ids=ids, slot_to_row=int32, row_to_slot=int32
    )
    store_order = _store_order.variant(4).bind(
        ids.device, "slots order slot_to_row row_to_slot", order=torch.int64, slot_to_row=int32, row_to_slot=int32
    )
    ranked, block, sign_bit = _RANKED.value, _BLOCK.value, torch.iinfo(ids.dtype).min

    def launch(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        if (slots := ids.numel()) <= MAX_COMPARED_SLOTS:
            rank(-(-slots // ranked), slots, ids, slot_to_row, row_to_slot)
            return
        check_memory(ids=ids)
        # Flipping the sign bit makes a signed sort give the unsigned order.
        order = ids.view(-1).clamp(min=-1).bitwise_xor_(sign_bit).argsort(stable=True)
        store_order(-(-slots // block), slots, order, slot_to_row, row_to_slot)

    return launch
