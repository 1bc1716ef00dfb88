"""A stable counting sort of slots by expert.

Each share of the slots has a row of `tallies`. COUNT fills it, SCAN turns it into the place within each expert's run at
which that share starts, and PLACE deals out the rows, up to the ends that SCAN left in one more row.
With one share, one part does all three in one launch.
"""

import operator
from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import fill_bytes, load, read, scratch, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import I32, I64, Kind, Value, intrinsic, lane_bits, pairwise
from moeroute.backends.cpu.limits import COUNT, PLACE, SCAN

_BLOCK, _LONG_RUN = 16, 128


@traced
def _bucket(expert: Value, first_expert: Value, experts: Value) -> Value:
    """One more bucket takes every id that is out of range, which spares an unpredictable branch."""
    return intrinsic("llvm.umin", expert - first_expert, experts)


@traced
def _all_equal(kind: Kind, first: Value, count: int) -> Value:
    """Whether the `count` ids after the one at `first` equal it."""
    expert = load(kind, 0, first)
    vectors = [load(kind, _BLOCK, first + i * kind.size) ^ expert for i in range(1, count + 1, _BLOCK)]
    return lane_bits(pairwise(operator.or_, vectors) != 0) == 0


def build(itemsize: int) -> Callable[..., None]:
    kind = I32 if itemsize == 4 else I64

    @traced
    def add_to_tallies(tallies: Value, ids: Value, slot: Value, bounds: Any, count: int, amount: Any) -> None:
        for position in range(count):
            expert = _bucket(read(kind, ids, slot + position), *bounds)
            write(I32, tallies, expert, read(I32, tallies, expert) + amount)

    @inlined
    def count_ids(tallies: int, ids: int, slot: int, end: int, bounds: Any) -> None:
        while slot + _BLOCK < end:
            # Sorted ids would add to one counter again and again, each time waiting for the last.
            if _all_equal(kind, ids + slot * itemsize, _BLOCK):
                run = slot + _BLOCK
                while run + _LONG_RUN < end and _all_equal(kind, ids + run * itemsize, _LONG_RUN):
                    run += _LONG_RUN
                add_to_tallies(tallies, ids, slot, bounds, 1, run - slot)
                slot = run
            else:
                add_to_tallies(tallies, ids, slot, bounds, _BLOCK, 1)
                slot += _BLOCK
        for last in range(slot, end):
            add_to_tallies(tallies, ids, last, bounds, 1, 1)

    def plan(
        part: int,
        parts: int,
        phases: int,
        shares: int,
        workspace: OptionalPointer,
        tallies_size: int,
        ids: Pointer,
        slots: int,
        first_expert: int,
        experts: int,
        capacity: int,
        align: int,
        pads_to_capacity: int,
        slot_to_row: OptionalPointer,
        row_to_slot: OptionalPointer,
        rows: int,
        counts: OptionalPointer,
        offsets: OptionalPointer,
    ) -> None:
        table, first, last = scratch(workspace, 0), part * slots // parts, (part + 1) * slots // parts
        tallies, ends = table + part * tallies_size, table + shares * tallies_size
        if phases & COUNT:
            fill_bytes(tallies, 4 * (experts + 1), 0)
            count_ids(tallies, ids, first, last, (first_expert, experts))
        if phases & SCAN:
            row = 0
            for expert in range(experts):
                kept = 0
                for share in range(shares):
                    tally = read(I32, table + share * tallies_size, expert)
                    write(I32, table + share * tallies_size, expert, row + kept)
                    kept = min(kept + tally, capacity)
                write(I32, ends, expert, row + kept)
                row += capacity if pads_to_capacity else kept if align == 1 else (kept + align - 1) // align * align
                if counts:
                    write(I32, counts, expert, kept)
                if offsets:
                    write(I32, offsets, expert, row)
            write(I32, ends, experts, 0)  # The bucket of skipped slots has no room.
            fill_bytes(row_to_slot, 4 * rows, 0xFF)
        if phases & PLACE:
            for slot in range(first, last):
                expert = _bucket(read(kind, ids, slot), first_expert, experts)
                row = read(I32, tallies, expert)
                if row < read(I32, ends, expert):
                    write(I32, tallies, expert, row + 1)
                    write(I32, row_to_slot, row, slot)
                else:
                    row = -1
                write(I32, slot_to_row, slot, row)

    return plan
