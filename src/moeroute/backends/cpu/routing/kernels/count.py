"""How many slots name each expert, in each of some sequences."""

import operator
from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import copy_bytes, fill_bytes, load, read, scratch, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import I32, I64, Kind, Value, intrinsic, lane_bits, pairwise

_BLOCK, _LONG_RUN = 16, 128


@traced
def bucket(expert: Value, first_expert: Value, experts: Value) -> Value:
    """One more bucket takes every id that is out of range, which spares an unpredictable branch."""
    return intrinsic("llvm.umin", expert - first_expert, experts)


@traced
def _all_equal(kind: Kind, first: Value, count: int) -> Value:
    """Whether the `count` ids after the one at `first` equal it."""
    expert = load(kind, 0, first)
    vectors = [load(kind, _BLOCK, first + i * kind.size) ^ expert for i in range(1, count + 1, _BLOCK)]
    return lane_bits(pairwise(operator.or_, vectors) != 0) == 0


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
        bounds = first_expert, experts
        fill_bytes(tallies, 4 * (experts + 1), 0)
        while slot + _BLOCK < end:
            # Sorted ids would add to one counter again and again, each time waiting for the last.
            if _all_equal(kind, ids + slot * itemsize, _BLOCK):
                run = slot + _BLOCK
                while run + _LONG_RUN < end and _all_equal(kind, ids + run * itemsize, _LONG_RUN):
                    run += _LONG_RUN
                add(tallies, ids, slot, bounds, 1, run - slot)
                slot = run
            else:
                add(tallies, ids, slot, bounds, _BLOCK, 1)
                slot += _BLOCK
        for last in range(slot, end):
            add(tallies, ids, last, bounds, 1, 1)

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
