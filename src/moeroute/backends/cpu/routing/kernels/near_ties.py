"""Ranking 32-bit sort keys, a token in each lane, by entries whose tags have replaced the keys' lowest bits.

That is exact unless two keys that matter agree in all their other bits, as a token or two in a hundred do. Those tokens
are found, and ranked again from their whole keys. `keys` holds a vector for each expert, and `ids` for each choice.
"""

from collections.abc import Sequence

from moeroute.backends.cpu.jit.memory import load, read, stack, store, write
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.values import I32, Value, full, lane_bits, lowest_bit, pairwise
from moeroute.backends.cpu.limits import LANE_GATE_CHOICES

COLUMN = 4 * LANES  # Bytes in a vector of sort keys.
_UNROLLED = 16  # `keys` is padded to a multiple of this with excluded ones.


@traced
def _tied_neighbours(best: Sequence[Value], k: Value, tags: Value) -> Value:
    tied = full(I32, 0, 0).to(k.kind)
    for choice in range(1, len(best)):
        tied |= lane_bits((best[choice - 1] ^ best[choice]) & ~tags == 0) & -(k >= choice).to(k.kind)
    return tied


@traced
def _count_below(below: Value, keys: Value, floor: Value) -> Value:
    flags = [(load(I32, LANES, keys + i * COLUMN) < floor).to(I32) for i in range(_UNROLLED)]
    return below + pairwise(lambda x, y: x + y, flags)


@traced
def _merge_bits(bits: Value, keys: Value) -> Value:
    return bits | pairwise(lambda x, y: x | y, [load(I32, LANES, keys + i * COLUMN) for i in range(_UNROLLED)])


@traced
def _lanes_with(bits: Value, mask: Value) -> Value:
    return lane_bits(bits & mask != 0)


@traced
def _floor(entries: Value, tags: Value) -> Value:
    return load(I32, LANES, entries) & ~tags


@subroutine
def _rank_exactly(keys: int, experts: int, k: int, floor: int, ids: int) -> None:
    """An insertion sort of one lane's keys from `floor` up."""
    best, filled = stack(LANE_GATE_CHOICES, 4), 0
    for expert in range(experts):
        key = read(I32, keys, expert * LANES)
        if key >= floor:
            place, filled = min(filled, k - 1), filled + 1
            while place and read(I32, best, place - 1) < key:
                write(I32, best, place, read(I32, best, place - 1))
                write(I32, ids, place * LANES, read(I32, ids, (place - 1) * LANES))
                place -= 1
            write(I32, best, place, key)
            write(I32, ids, place * LANES, expert)
            if filled >= k:
                floor = read(I32, best, k - 1) + 1


@traced
def spill(address: Value, vectors: Sequence[Value]) -> None:
    for position, vector in enumerate(vectors):
        store(address + position * COLUMN, vector)


@inlined
def settle_near_ties(best: Sequence[Value], keys: int, padded: int, tags: int, k: int, tokens: int, ids: int) -> None:
    """`best` are the sorted entries, and `tags` is the mask of their low bits."""
    entries = stack(LANE_GATE_CHOICES, COLUMN)
    spill(entries, best)
    floor, doubtful = _floor(entries + (k - 1) * COLUMN, tags), _tied_neighbours(best, k, tags)
    if k == len(best):  # The runner-up has not been kept, so count the keys that reach the last choice's.
        below = full(I32, LANES, 0)
        for address in range(keys, keys + padded * COLUMN, _UNROLLED * COLUMN):
            below = _count_below(below, address, floor)
        doubtful |= _lanes_with(below - (padded - k), -1)
    doubtful &= (1 << tokens) - 1
    if doubtful:  # Floats that were widened from 16 bits tie often, but have no low bits to lose.
        bits = full(I32, LANES, 0)
        for address in range(keys, keys + padded * COLUMN, _UNROLLED * COLUMN):
            bits = _merge_bits(bits, address)
        doubtful &= _lanes_with(bits, tags)
        store(entries, floor)
        while doubtful:
            lane, doubtful = lowest_bit(doubtful), doubtful & (doubtful - 1)
            _rank_exactly(keys + 4 * lane, padded, k, read(I32, entries, lane), ids + 4 * lane)
