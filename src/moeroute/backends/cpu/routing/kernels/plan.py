"""A stable counting sort of slots by expert.

Each share of the slots has a row of `tallies`. COUNT fills it, SCAN turns it into the place within each expert's run at
which that share starts, and PLACE deals out the rows, up to the ends that SCAN left in one more row.
With one share, one part does all three in one launch.
"""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, scratch, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.values import I32, I64
from moeroute.backends.cpu.limits import COUNT, PLACE, SCAN
from moeroute.backends.cpu.routing.kernels.count import bucket, build_tally


def build(itemsize: int) -> Callable[..., None]:
    kind = I32 if itemsize == 4 else I64
    tally = build_tally(kind)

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
        slot_to_row: Pointer,
        row_to_slot: Pointer,
        rows: int,
        counts: Pointer,
        offsets: Pointer,
    ) -> None:
        table, first, last = scratch(workspace, 0), part * slots // parts, (part + 1) * slots // parts
        tallies, ends = table + part * tallies_size, table + shares * tallies_size
        if phases & COUNT:
            tally(tallies, ids, first, last, first_expert, experts)
        if phases & SCAN:
            row = 0
            for expert in range(experts):
                kept = 0
                for share in range(shares):
                    found = read(I32, table + share * tallies_size, expert)
                    write(I32, table + share * tallies_size, expert, row + kept)
                    kept = min(kept + found, capacity)
                write(I32, ends, expert, row + kept)
                row += capacity if pads_to_capacity else kept if align == 1 else (kept + align - 1) // align * align
                write(I32, counts, expert, kept)
                write(I32, offsets, expert, row)
            write(I32, ends, experts, 0)  # The bucket of skipped slots has no room.
            fill_bytes(row_to_slot, 4 * rows, 0xFF)
        if phases & PLACE:
            for slot in range(first, last):
                expert = bucket(read(kind, ids, slot), first_expert, experts)
                row = read(I32, tallies, expert)
                if row < read(I32, ends, expert):
                    write(I32, tallies, expert, row + 1)
                    write(I32, row_to_slot, row, slot)
                else:
                    row = -1
                write(I32, slot_to_row, slot, row)

    return plan
