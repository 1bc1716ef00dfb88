"""The ids of up to 16 of the largest of one long row of logits, in about one pass over it.

The pass keeps the lane-wise max of each block of 64 sort keys, and of all even and all odd blocks: 32 buckets. The k-th
largest bucket is a bar that about 1.3k keys reach, and only the blocks that hold those are read again.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import first_lanes, load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.values import (
    I16,
    I32,
    Kind,
    Value,
    across,
    full,
    lane_bits,
    lowest_bit,
    maximum,
    minimum,
    pairwise,
    where,
    without_lowest,
)
from moeroute.backends.cpu.limits import LINE
from moeroute.backends.cpu.routing.kernels.ranking import key_bits

_BLOCK = 64
_MOST_CHOICES = 16
_CANDIDATES = 32
_PREFETCH_BYTES = 2048


@traced
def _beaten(ranks: Value, keys: Value, rival: Value) -> Value:
    return ranks + (keys < rival).to(ranks.kind)


@traced
def _beaten_or_preceded(ranks: Value, keys: Value, rival: Value, place: Value) -> Value:
    return ranks + ((keys < rival) | ((keys == rival) & ~first_lanes(keys.lanes, place + 1))).to(ranks.kind)


@traced
def _least_ranked_below(k: Value, ranks: Value, keys: Value) -> Value:
    return across(minimum, where(ranks < k, keys, 2 ** (8 * keys.kind.size - 1) - 1))


@traced
def _reaching(keys: Value, bar: Value) -> Value:
    return lane_bits(keys >= bar)


def build_few_of_many(kind: Kind) -> Callable[..., bool]:
    """A row of I32 holds sort keys already."""
    size, key_kind = kind.size, I32 if kind.size == 4 else I16
    lowest, vector = -(2 ** (8 * size - 1)), 16 * size

    @traced
    def keys_at(row: Value, expert: Value, lanes: int) -> Value:
        stored = load(key_kind, lanes, row + expert * size)
        return stored if kind is I32 else key_bits(kind, stored)

    @traced
    def block_maxima(row: Value, expert: Value, overlap: Any = None) -> Value:
        for offset in range(0, _BLOCK * size, LINE):
            prefetch(row + expert * size + (_PREFETCH_BYTES + offset))
        keys = keys_at(row, expert, _BLOCK)
        keys = keys if overlap is None else where(first_lanes(_BLOCK, overlap), lowest, keys)
        return pairwise(maximum, [keys[start : start + 16] for start in (0, 32, 16, 48)])

    @inlined
    def find_bar(row: int, experts: int, k: int, maxima: int) -> int:
        even = odd = full(key_kind, 16, lowest)
        whole = experts // _BLOCK
        for block in range(whole):
            found = block_maxima(row, block * _BLOCK)
            store(maxima + block * vector, found)
            even, odd = odd, maximum(even, found)
        if whole * _BLOCK < experts:  # The last block ends with the row, and so overlaps the one before.
            found = block_maxima(row, experts - _BLOCK, (whole + 1) * _BLOCK - experts)
            store(maxima + whole * vector, found)
            even = maximum(even, found)
        buckets = stack(2, vector)
        store(buckets, even)
        store(buckets + vector, odd)
        keys, ranks = load(key_kind, 32, buckets), full(key_kind, 32, 0)
        for bucket in range(32):
            ranks = _beaten(ranks, keys, load(key_kind, 0, buckets + bucket * size))
        return _least_ranked_below(k, ranks, keys)

    @subroutine
    def few_of_many(row: int, experts: int, k: int, scratch: int, ids: int) -> bool:
        """False, with no id written, if k is too large, E too small or too many keys tie. `scratch` has 2E bytes."""
        if k > _MOST_CHOICES or experts < 2 * _BLOCK:
            return False
        blocks = (experts + _BLOCK - 1) // _BLOCK
        maxima, listed, count = scratch, scratch + blocks * vector, 0
        bar = find_bar(row, experts, k, maxima)
        for block in range(blocks):
            write(I32, listed, count, block * _BLOCK)
            count += _reaching(load(key_kind, 16, maxima + block * vector), bar) != 0
        candidates, keys, found = stack(_CANDIDATES, 4), stack(_CANDIDATES, size), 0
        for position in range(count):
            expert = read(I32, listed, position)
            first = min(expert, experts - _BLOCK)
            reaching = _reaching(keys_at(row, first, _BLOCK), bar) & (-1 << (expert - first))
            while reaching:
                if found == _CANDIDATES:
                    return False
                expert, reaching = first + lowest_bit(reaching), without_lowest(reaching)
                write(I32, candidates, found, expert)
                write(key_kind, keys, found, keys_at(row, expert, 0))
                found += 1
        all_keys, ranks = load(key_kind, _CANDIDATES, keys), full(key_kind, _CANDIDATES, 0)
        for place in range(found):
            ranks = _beaten_or_preceded(ranks, all_keys, load(key_kind, 0, keys + place * size), place)
        store(keys, ranks)
        for place in range(found):
            write(I32, scratch, read(key_kind, keys, place), read(I32, candidates, place))
        for choice in range(k):
            write(I32, ids, choice, read(I32, scratch, choice))
        return True

    return few_of_many
