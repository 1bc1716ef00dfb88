"""Ranking by integer keys, with sorting networks.

An *order* is an int32 that compares as its float does in a stable descending sort: -0.0 equals 0.0 and NaN is highest.
A *key* joins an order and a tag that falls as the id rises, so that one integer `max` also breaks ties:

    narrow, for 16-bit logits   [ order: 16 | tag: 16 ]
    wide                        [ order: 32 | tag: 32 ]
"""

from collections.abc import Iterator, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import widen
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    BF16,
    F16,
    F32,
    I16,
    I32,
    I64,
    Kind,
    Value,
    constants,
    full,
    maximum,
    minimum,
    shuffle,
    where,
)

EXCLUDED = -(2**31)
"""An order below that of -inf."""
LAST_TAG = 0xFFFF
_INFINITY_BITS = {F32: 0x7F800000, BF16: 0x7F80, F16: 0x7C00}


def order_bits(kind: Kind, bits: Value) -> Value:
    """The orders of floats given as integers of their own width."""
    highest = 2 ** (8 * kind.size - 1) - 1
    magnitude = bits & highest
    return where(magnitude > _INFINITY_BITS[kind], highest, where(bits < 0, -magnitude, magnitude))


@traced
def order_of(kind: Kind, stored: Value) -> Value:
    if kind is F32:
        return order_bits(F32, stored.view(I32))
    return order_bits(kind, stored).to(I32) << 16


@traced
def value_of(kind: Kind, order: Value) -> Value:
    """The float32 that an order, or a narrow key, came from."""
    if kind is not F32:
        order = order >> 16
    bits = where(order < 0, -order | -(2 ** (8 * kind.size - 1)), order)
    if kind is F16:
        return widen(F16, bits.to(I16))
    return (bits << 16 if kind is BF16 else bits).view(F32)


@traced
def key_of(key_kind: Kind, order: Value, tag: Any) -> Value:
    tag = full(I32, order.lanes, tag)
    if key_kind is I32:
        return order | tag
    return shuffle(tag, order, (lane // 2 + lane % 2 * order.lanes for lane in range(2 * order.lanes))).view(I64)


def split_key(key: Value) -> tuple[Value, Value]:
    """The order and the tag."""
    if key.kind is I32:
        return key & ~LAST_TAG, key & LAST_TAG
    return (key >> 32).to(I32), key.to(I32)


def _odd_even_network(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge sort of a power of two."""
    run = 1
    while run < count:
        distance = run
        while distance:
            for first in range(count - distance):
                second = first + distance
                if first // (2 * run) == second // (2 * run) and (first // distance % 2 == 0) == (distance == run):
                    yield first, second
            distance //= 2
        run *= 2


def _exchange(keys: Sequence[Value], pairs: Iterator[tuple[int, int]]) -> list[Value]:
    keys = list(keys)
    for first, second in pairs:
        keys[first], keys[second] = maximum(keys[first], keys[second]), minimum(keys[first], keys[second])
    return keys


def _halving(count: int) -> list[int]:
    """The distances of the exchanges that sort a bitonic sequence."""
    return [count >> step for step in range(1, count.bit_length())]


def merge_columns(best: Sequence[Value], keys: Sequence[Value]) -> list[Value]:
    """Lane by lane, the `len(best)` largest of the sorted `best` and of `keys`, in descending order."""
    count = len(best)
    for start in range(0, len(keys), count):
        run = _exchange(keys[start : start + count], _odd_even_network(count))
        bitonic = [maximum(old, new) for old, new in zip(best, reversed(run), strict=True)]
        best = _exchange(bitonic, ((i, i + d) for d in _halving(count) for i in range(count) if not i & d))
    return list(best)


def _exchange_lanes(keys: Value, flip: int) -> Value:
    """Lane i meets lane i ^ flip, and the lower lane takes the larger key."""
    partners = shuffle(keys, keys, (lane ^ flip for lane in range(keys.lanes)))
    is_lower = constants(I32, (lane < lane ^ flip for lane in range(keys.lanes))) != 0
    return where(is_lower, maximum(keys, partners), minimum(keys, partners))


@traced
def sort_bitonic_lanes(keys: Value, run: int = 16) -> Value:
    for distance in _halving(run):
        keys = _exchange_lanes(keys, distance)
    return keys


@traced
def sort_lanes(keys: Value) -> Value:
    for run in reversed(_halving(keys.lanes)):
        keys = sort_bitonic_lanes(_exchange_lanes(keys, 2 * run - 1), run)
    return keys
