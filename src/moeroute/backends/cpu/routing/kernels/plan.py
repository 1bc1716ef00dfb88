"""A stable counting sort of slots by expert.

Each share of the slots has a row of `tallies`. COUNT fills it, SCAN turns it into the place within each expert's run at
which that share starts, and PLACE deals out the rows, up to the ends that SCAN left in one more row.
With one share, one part does all three in one launch.
"""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, load, read, read_index, scratch, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import I32, I64, Kind, Value, branch, intrinsic, lane_bits
from moeroute.backends.cpu.limits import COUNT, PLACE, SCAN


@traced
def _bucket(expert: Value, first_expert: Value, experts: Value) -> Value:
    """One more bucket takes every id that is out of range, which spares an unpredictable branch."""
    return intrinsic("llvm.umin", expert - first_expert, experts)


@traced
def _is_one_run(address: Value, itemsize: Value) -> Value:
    """Whether 16 ids are equal."""

    def all_equal(kind: Kind) -> Value:
        ids = load(kind, 16, address)
        return lane_bits(ids != ids[0]) == 0

    return branch(itemsize == 4, lambda: all_equal(I32), lambda: all_equal(I64))


@inlined
def _tally(tallies: int, ids: int, itemsize: int, slot: int, end: int, first_expert: int, experts: int) -> None:
    while slot < end:
        expert, run = _bucket(read_index(ids, itemsize, slot), first_expert, experts), slot
        # Sorted ids would add to one counter again and again, each time waiting for the last.
        while run + 16 <= end and _is_one_run(ids + run * itemsize, itemsize):
            run += 15
        write(I32, tallies, expert, read(I32, tallies, expert) + run + 1 - slot)
        slot = min(end, run + 16)
        for other in range(run + 1, slot):
            expert = _bucket(read_index(ids, itemsize, other), first_expert, experts)
            write(I32, tallies, expert, read(I32, tallies, expert) + 1)


def build() -> Callable[..., None]:
    def plan(
        part: int,
        parts: int,
        phases: int,
        shares: int,
        workspace: OptionalPointer,
        tallies_size: int,
        ids: Pointer,
        itemsize: int,
        slots: int,
        first_expert: int,
        experts: int,
        capacity: int,
        align: int,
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
            _tally(tallies, ids, itemsize, first, last, first_expert, experts)
        if phases & SCAN:
            row = 0
            for expert in range(experts):
                kept = 0
                for share in range(shares):
                    tally = read(I32, table + share * tallies_size, expert)
                    write(I32, table + share * tallies_size, expert, row + kept)
                    kept = min(kept + tally, capacity)
                write(I32, ends, expert, row + kept)
                row += kept if align == 1 else (kept + align - 1) // align * align
                if counts:
                    write(I32, counts, expert, kept)
                if offsets:
                    write(I32, offsets, expert, row)
            write(I32, ends, experts, 0)  # The bucket of skipped slots has no room.
            fill_bytes(row_to_slot, 4 * rows, 0xFF)
        if phases & PLACE:
            for slot in range(first, last):
                expert = _bucket(read_index(ids, itemsize, slot), first_expert, experts)
                row = read(I32, tallies, expert)
                if row < read(I32, ends, expert):
                    write(I32, tallies, expert, row + 1)
                    write(I32, row_to_slot, row, slot)
                else:
                    row = -1
                write(I32, slot_to_row, slot, row)

    return plan
