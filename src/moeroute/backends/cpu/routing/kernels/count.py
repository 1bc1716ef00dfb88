"""How many slots name each expert, in each of some sequences."""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import copy_bytes, fill_bytes, load, read, scratch, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import (
    I32,
    I64,
    Kind,
    Value,
    count_bits,
    intrinsic,
    lane_bits,
    lowest_bit,
    without_lowest,
)

_BLOCK, _MOST_RUNS = 32, 4


@traced
def bucket(expert: Value, first_expert: Value, experts: Value) -> Value:
    """One more bucket takes every id that is out of range, which spares an unpredictable branch."""
    return intrinsic("llvm.umin", expert - first_expert, experts)


@traced
def _run_ends(kind: Kind, first: Value) -> Value:
    """A bit for each id of a block that differs from the next."""
    return lane_bits(load(kind, _BLOCK, first) != load(kind, _BLOCK, first + kind.size))


def build_tally(kind: Kind) -> Callable[..., None]:
    itemsize = kind.size

    @traced
    def add(tallies: Value, ids: Value, slot: Value, bounds: Any, count: int, amount: Any) -> None:
        for position in range(count):
            expert = bucket(read(kind, ids, slot + position), *bounds)
            write(I32, tallies, expert, read(I32, tallies, expert) + amount)

    @inlined
    def tally(tallies: int, ids: int, slot: int, end: int, first_expert: int, experts: int) -> None:
        """Fill `experts` + 1 int32 tallies."""
        bounds, counted = (first_expert, experts), slot
        fill_bytes(tallies, 4 * (experts + 1), 0)
        while slot + _BLOCK < end:
            ends = _run_ends(kind, ids + slot * itemsize)
            if count_bits(ends) > _MOST_RUNS:
                add(tallies, ids, slot, bounds, 1, slot - counted)
                add(tallies, ids, slot, bounds, _BLOCK, 1)
                ends, counted = 0, slot + _BLOCK
            while ends:  # Sorted ids would add to one counter again and again, each time waiting for the last.
                last: Any = slot + lowest_bit(ends)
                add(tallies, ids, last, bounds, 1, last + 1 - counted)
                ends, counted = without_lowest(ends), last + 1
            slot += _BLOCK
        for last in range(slot, end):
            add(tallies, ids, last, bounds, 1, last + 1 - counted)
            counted = last + 1

    return tally


def build(itemsize: int) -> Callable[..., None]:
    tally = build_tally(I32 if itemsize == 4 else I64)

    def count(
        part: int,
        parts: int,
        workspace: OptionalPointer,
        tallies_size: int,
        ids: Pointer,
        slots: int,
        sequences: int,
        experts: int,
        running: int,
        counts: Pointer,
    ) -> None:
        """The sequences share the slots evenly, and each has a row of `counts`."""
        tallies = scratch(workspace, part * tallies_size)
        for sequence in range(part * sequences // parts, (part + 1) * sequences // parts):
            tally(tallies, ids, sequence * slots // sequences, (sequence + 1) * slots // sequences, 0, experts)
            row, total = counts + 4 * sequence * experts, 0
            if running:
                for expert in range(experts):
                    total += read(I32, tallies, expert)
                    write(I32, row, expert, total)
            else:
                copy_bytes(row, tallies, 4 * experts)

    return count
