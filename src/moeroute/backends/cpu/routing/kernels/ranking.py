"""Ranking by integers, with sorting networks.

A *sort key* is an int32 that compares as its float does in a descending sort: -0.0 equals 0.0 and NaN is highest.
An *entry* joins a sort key and a tag that falls as the id rises, so that one integer `max` also breaks ties:

    narrow, for 16-bit logits   [ key: 16 | tag: 16 ]
    wide                        [ key: 32 | tag: 32 ]
    clipped, see `near_ties`    [ the key's high bits | tag: log2(E) ]
"""

from collections.abc import Iterator, Sequence
from typing import Any

from moeroute.backends.cpu.jit import target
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
    call,
    concatenate,
    constants,
    full,
    maximum,
    minimum,
    shuffle,
    where,
)

EXCLUDED = -(2**31)
"""A sort key below that of -inf."""
LAST_TAG = 0xFFFF
_INFINITY_BITS = {F32: 0x7F800000, BF16: 0x7F80, F16: 0x7C00}


def key_bits(kind: Kind, bits: Value) -> Value:
    """The sort keys of floats given as integers of their own width."""
    highest = 2 ** (8 * kind.size - 1) - 1
    magnitude = bits & highest
    return where(magnitude > _INFINITY_BITS[kind], highest, _with_sign(magnitude, bits))


def _with_sign(magnitude: Value, bits: Value) -> Value:
    lanes = 32 // bits.kind.size
    if target.AVX512 or not target.AVX2 or bits.lanes < lanes:
        return where(bits < 0, -magnitude, magnitude)
    name = f"llvm.x86.avx2.psign.{'d' if bits.kind is I32 else 'w'}"  # One instruction for three, unknown to LLVM.
    parts = [(magnitude[start : start + lanes], bits[start : start + lanes]) for start in range(0, bits.lanes, lanes)]
    return concatenate([Value(call(name, x.ir.type, x.ir, y.ir)) for x, y in parts])


@traced
def sort_key(kind: Kind, stored: Value) -> Value:
    if kind is F32:
        return key_bits(F32, stored.view(I32))
    return key_bits(kind, stored).to(I32) << 16


@traced
def value_of(kind: Kind, key: Value) -> Value:
    """The float32 that a sort key, or a narrow entry, came from."""
    if kind is not F32:
        key = key >> 16
    bits = where(key < 0, -key | -(2 ** (8 * kind.size - 1)), key)
    if kind is F16:
        return widen(F16, bits.to(I16))
    return (bits << 16 if kind is BF16 else bits).view(F32)


@traced
def entry_of(entry_kind: Kind, key: Value, tag: Any) -> Value:
    tag = full(I32, key.lanes, tag)
    if entry_kind is I32:
        return key | tag
    return shuffle(tag, key, (lane // 2 + lane % 2 * key.lanes for lane in range(2 * key.lanes))).view(I64)


def split_entry(entry: Value) -> tuple[Value, Value]:
    """The sort key and the tag."""
    if entry.kind is I32:
        return entry & ~LAST_TAG, entry & LAST_TAG
    return (entry >> 32).to(I32), entry.to(I32)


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


def _exchange(entries: Sequence[Value], pairs: Iterator[tuple[int, int]]) -> list[Value]:
    entries = list(entries)
    for first, second in pairs:
        entries[first], entries[second] = (
            maximum(entries[first], entries[second]),
            minimum(entries[first], entries[second]),
        )
    return entries


def _halving(count: int) -> list[int]:
    """The distances of the exchanges that sort a bitonic sequence."""
    return [count >> step for step in range(1, count.bit_length())]


def merge_columns(best: Sequence[Value], entries: Sequence[Value]) -> list[Value]:
    """Lane by lane, the `len(best)` largest of the sorted `best` and of `entries`, in descending order."""
    count = len(best)
    for start in range(0, len(entries), count):
        run = _exchange(entries[start : start + count], _odd_even_network(count))
        bitonic = [maximum(old, new) for old, new in zip(best, reversed(run), strict=True)]
        best = _exchange(bitonic, ((i, i + d) for d in _halving(count) for i in range(count) if not i & d))
    return list(best)


def _exchange_lanes(entries: Value, flip: int) -> Value:
    """Lane i meets lane i ^ flip, and the lower lane takes the larger entry."""
    partners = shuffle(entries, entries, (lane ^ flip for lane in range(entries.lanes)))
    is_lower = constants(I32, (lane < lane ^ flip for lane in range(entries.lanes))) != 0
    return where(is_lower, maximum(entries, partners), minimum(entries, partners))


@traced
def sort_bitonic_lanes(entries: Value, run: int = 16) -> Value:
    for distance in _halving(run):
        entries = _exchange_lanes(entries, distance)
    return entries


@traced
def sort_lanes(entries: Value) -> Value:
    for run in reversed(_halving(entries.lanes)):
        entries = sort_bitonic_lanes(_exchange_lanes(entries, 2 * run - 1), run)
    return entries
