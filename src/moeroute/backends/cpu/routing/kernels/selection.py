"""The ids of the k largest of one long row of sort keys.

Only sort keys above a bar are collected, and whenever there are as many as are kept they are sorted and merged in. The
first bar lets about 1.4k of a random row through. Each merge raises it, which bounds the work for any other row.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import append, load, store
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.values import (
    I32,
    I64,
    Kind,
    Value,
    constants,
    full,
    lane_bits,
    maximum,
    minimum,
    pairwise,
)
from moeroute.backends.cpu.routing.kernels.ranking import (
    EXCLUDED,
    LAST_TAG,
    entry_of,
    sort_bitonic_lanes,
    sort_lanes,
    split_entry,
)


@traced
def _exchange(entry_kind: Kind, first: Value, second: Value, mirrored: bool) -> None:
    x, y = load(entry_kind, 16, first), load(entry_kind, 16, second)
    y = y[::-1] if mirrored else y
    store(first, maximum(x, y))
    store(second, minimum(x, y)[::-1] if mirrored else minimum(x, y))


@traced
def _entries(entry_kind: Kind, keys: Value, first_id: Value) -> Value:
    return entry_of(entry_kind, keys, LAST_TAG - constants(I32, range(16)) - first_id)


@traced
def _maxima(keys: Value, stride: Any) -> Value:
    """Lane by lane, over four vectors that lie `stride` bytes apart."""
    return pairwise(maximum, [load(I32, 16, keys + stride * i) for i in range(4)])


@traced
def _padding(entry_kind: Kind) -> Value:
    return entry_of(entry_kind, full(I32, 16, EXCLUDED), 0)


@traced
def _key_at(entry_kind: Kind, address: Value) -> Value:
    return split_entry(load(entry_kind, 0, address))[0].to(I64)


@traced
def _store_ids(entry_kind: Kind, destination: Value, entries: Value, count: Value) -> None:
    store(destination, LAST_TAG - split_entry(load(entry_kind, 16, entries))[1], count)


def build_selection(entry_kind: Kind) -> Callable[..., None]:
    size = entry_kind.size
    vector = 16 * size

    @inlined
    def sort_bitonic(entries: int, length: int, run: int) -> None:
        """Sort each bitonic `run` of bytes."""
        distance = run >> 1
        while distance >= vector:
            for offset in range(0, length >> 1, vector):
                first = entries + offset + (offset & -distance)
                _exchange(entry_kind, first, first + distance, False)
            distance >>= 1
        for address in range(entries, entries + length, vector):
            store(address, sort_bitonic_lanes(load(entry_kind, 16, address)))

    @subroutine
    def sort(entries: int, length: int) -> None:
        for address in range(entries, entries + length, vector):
            store(address, sort_lanes(load(entry_kind, 16, address)))
        run = vector
        while run < length:
            for offset in range(0, length >> 1, vector):
                first = offset + (offset & -run)
                _exchange(entry_kind, entries + first, entries + (first ^ (2 * run - vector)), True)
            sort_bitonic(entries, length, run)
            run *= 2

    @inlined
    def first_bar(keys: int, count: int, k: int, buckets: int, entries: int) -> int:
        """A sort key that at least k beat: just under the k-th largest of the buckets' maxima."""
        for bucket in range(0, buckets, 16):
            maxima, position = load(I32, 16, keys + 4 * bucket), bucket + buckets
            while position + 3 * buckets < count:
                maxima = maximum(maxima, _maxima(keys + 4 * position, 4 * buckets))
                position += 4 * buckets
            while position < count:
                maxima = maximum(maxima, load(I32, 16, keys + 4 * position))
                position += buckets
            store(entries + bucket * size, entry_of(entry_kind, maxima, 0))
        sort(entries, buckets * size)
        return max(EXCLUDED, _key_at(entry_kind, entries + (k - 1) * size) - 1)

    @subroutine
    def select(keys: int, count: int, k: int, best: int, ids: int) -> None:
        """`keys` is padded to whole vectors with EXCLUDED. `best` is room for 4k + 48 entries."""
        kept = 16
        while kept < k:
            kept *= 2
        bar = EXCLUDED
        if count >= 4 * kept:
            bar = first_bar(keys, count, k, kept if 2 * k <= kept else 2 * kept, best)
        length, mostly_below = kept * size, count > 64 * kept
        collected, waiting, position = best, 0, 0
        while position < count or waiting > 0:
            while position < count and waiting < kept:
                if mostly_below and position & 63 == 0:  # Branch only where that can be predicted.
                    while position + 64 < count and not lane_bits(_maxima(keys + 4 * position, 64) > bar):
                        position += 64
                candidates = load(I32, 16, keys + 4 * position)
                waiting += append(
                    collected + waiting * size, _entries(entry_kind, candidates, position), candidates > bar
                )
                position += 16
            if waiting == 0:
                break
            surplus = load(entry_kind, 16, collected + length)
            for address in range(collected + waiting * size, collected + length, vector):
                store(address, _padding(entry_kind))
            sort(collected, length)
            if collected != best:
                for offset in range(0, length, vector):
                    _exchange(entry_kind, best + offset, collected + length - vector - offset, True)
                sort_bitonic(best, length, length)
            collected, waiting = best + length, max(0, waiting - kept)
            store(collected, surplus)
            bar = max(bar, _key_at(entry_kind, best + (k - 1) * size))
        for choice in range(0, k, 16):
            _store_ids(entry_kind, ids + 4 * choice, best + choice * size, min(16, k - choice))

    return select
