"""The k largest of one long row of orders, sorted.

Only orders above the k-th best so far are collected. Whenever there are as many as are kept, they are sorted and merged
in, which raises the bar: for a random row that happens about log2(length / k) times.
"""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import append, load, store
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import I32, Kind, Value, constants, full, lane_bits, maximum, minimum
from moeroute.backends.cpu.kernels.ranking import (
    EXCLUDED,
    LAST_TAG,
    key_of,
    sort_bitonic_lanes,
    sort_lanes,
    split_key,
)


@traced
def _exchange(key_kind: Kind, first: Value, second: Value, mirrored: bool) -> None:
    x, y = load(key_kind, 16, first), load(key_kind, 16, second)
    y = y[::-1] if mirrored else y
    store(first, maximum(x, y))
    store(second, minimum(x, y)[::-1] if mirrored else minimum(x, y))


@traced
def _keys(key_kind: Kind, orders: Value, first_id: Value) -> Value:
    return key_of(key_kind, orders, LAST_TAG - constants(I32, range(16)) - first_id)


@traced
def _padding(key_kind: Kind) -> Value:
    return key_of(key_kind, full(I32, 16, EXCLUDED), 0)


@traced
def _order_at(key_kind: Kind, address: Value) -> Value:
    return split_key(load(key_kind, 0, address))[0]


@traced
def store_ids(key_kind: Kind, destination: Value, keys: Value, count: Value) -> None:
    store(destination, LAST_TAG - split_key(load(key_kind, 16, keys))[1], count)


def build_selection(key_kind: Kind) -> Callable[..., None]:
    size = key_kind.size
    vector = 16 * size

    @inlined
    def sort_bitonic(keys: int, length: int, run: int) -> None:
        """Sort each bitonic `run` of bytes."""
        distance = run >> 1
        while distance >= vector:
            for offset in range(0, length >> 1, vector):
                first = keys + offset + (offset & -distance)
                _exchange(key_kind, first, first + distance, False)
            distance >>= 1
        for address in range(keys, keys + length, vector):
            store(address, sort_bitonic_lanes(load(key_kind, 16, address)))

    @inlined
    def sort(keys: int, length: int) -> None:
        for address in range(keys, keys + length, vector):
            store(address, sort_lanes(load(key_kind, 16, address)))
        run = vector
        while run < length:
            for offset in range(0, length >> 1, vector):
                first = offset + (offset & -run)
                _exchange(key_kind, keys + first, keys + (first ^ (2 * run - vector)), True)
            sort_bitonic(keys, length, run)
            run *= 2

    @inlined
    def select(orders: int, count: int, k: int, best: int) -> None:
        """`orders` is padded to whole vectors with EXCLUDED. `best` has room for 2 * kept + 16 keys."""
        kept = 16
        while kept < k:
            kept *= 2
        length = kept * size
        collected, waiting, position = best, 0, 0
        bar = full(I32, 0, EXCLUDED)
        while position < count or waiting > 0:
            while position < count and waiting < kept:
                candidates = load(I32, 16, orders + 4 * position)
                above = candidates > bar
                if position < 64 * kept or lane_bits(above):  # Early on, this branch could not be predicted.
                    waiting += append(collected + waiting * size, _keys(key_kind, candidates, position), above)
                position += 16
            surplus = load(key_kind, 16, collected + length)
            for address in range(collected + waiting * size, collected + length, vector):
                store(address, _padding(key_kind))
            sort(collected, length)
            if collected != best:
                for offset in range(0, length, vector):
                    _exchange(key_kind, best + offset, collected + length - vector - offset, True)
                sort_bitonic(best, length, length)
            collected, waiting = best + length, max(0, waiting - kept)
            store(collected, surplus)
            bar = _order_at(key_kind, best + (k - 1) * size)

    return select
