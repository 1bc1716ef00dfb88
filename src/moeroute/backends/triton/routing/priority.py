"""Keeping the highest slots of each expert's run, by a radix select."""

import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import KeepHighestLaunch
from moeroute.backends.triton.floats import load_float
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.ranking import EXCLUDED, to_sort_keys
from moeroute.runtime.metadata import Slots

_BLOCK = tl.constexpr(1024)
_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(256)


@triton.jit
def _load_block(
    priority: tl.tensor, row_to_slot: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slots of the rows from `first` on, their sort keys, and which are before `end`."""
    row = first + tl.arange(0, _BLOCK)
    slot = tl.load(row_to_slot + row, row < end, other=0)
    return slot, to_sort_keys(load_float(priority + slot, row < end)), row < end


@Kernel
def _keep_highest(
    priority: tl.tensor,
    row_to_slot: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    capacity: tl.int32,
    OVERLAP: tl.constexpr,
) -> None:
    """A program per expert. It keeps the keys above `threshold`, and the first `ties` that equal it."""
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    start, end = tl.load(offsets + expert - 1, expert > 0, other=0).to(tl.int64), tl.load(offsets + expert)
    threshold, ties, digits = tl.full((), EXCLUDED, tl.uint32), capacity + 0, tl.arange(0, _DIGITS)
    if end - start > capacity:
        for step in range(32 // _DIGIT_BITS):
            shift = tl.cast(32 - _DIGIT_BITS * (step + 1), tl.uint32)
            found, first = tl.zeros((_DIGITS,), tl.int32), start
            while first < end:
                _, keys, exists = _load_block(priority, row_to_slot, first, end)
                digit = (keys ^ threshold) >> shift  # Larger than any if the digits above differ.
                matches = exists & (digit < _DIGITS)
                found += tl.histogram(tl.where(matches, digit, 0).to(tl.int32), _DIGITS, mask=matches)
                first += _BLOCK
            reaching = tl.sum(found) - tl.cumsum(found, 0) + found
            chosen = tl.max(tl.where(reaching >= ties, digits, 0))
            ties -= tl.sum(tl.where(digits > chosen, found, 0))
            threshold |= chosen.to(tl.uint32) << shift
    first = start
    while first < end:
        slot, keys, exists = _load_block(priority, row_to_slot, first, end)
        is_tied = (keys == threshold).to(tl.int32)
        is_kept = (keys > threshold) | ((keys == threshold) & (tl.cumsum(is_tied, 0) <= ties))
        tl.store(ids + slot, tl.where(is_kept, expert, -1), exists)
        ties -= tl.sum(is_tied)
        first += _BLOCK


def keep_highest(experts: int, priority: Slots) -> KeepHighestLaunch:
    run = _keep_highest.variant(8).bind(
        priority.device,
        "capacity priority row_to_slot offsets ids",
        priority=priority,
        row_to_slot=int32,
        offsets=int32,
        ids=int32,
    )

    def launch(capacity: int, priority: Tensor, row_to_slot: Tensor, offsets: Tensor, ids: Tensor) -> None:
        run(experts, capacity, priority, row_to_slot, offsets, ids)

    return launch
