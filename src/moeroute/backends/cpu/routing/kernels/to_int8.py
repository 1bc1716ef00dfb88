"""Rows as int8, each in steps of its largest magnitude over 127."""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, load_floats
from moeroute.backends.cpu.jit.memory import load, read, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, I8, I32, Value, across, branch, full, maximum, where
from moeroute.backends.protocol import LEAST_STEP, ROUNDER

_LANES = 16


def build(dtype: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size

    def values(row: Any, column: Value, count: Any) -> Value:
        source, factors = row
        x = load_floats(kind, _LANES, source + column * size, count)
        return branch(factors != 0, lambda: x * load(F32, _LANES, factors + 4 * column, count), lambda: x)

    @traced
    def larger(largest: Value, row: Any, column: Value, count: Any = None) -> Value:
        """Of magnitudes as bits, among which NaN is the largest."""
        return maximum(largest, abs(values(row, column, count)).view(I32))

    @traced
    def step_of(largest: Value) -> Value:
        return across(maximum, largest).view(F32) / 127.0

    @traced
    def put(out: Value, row: Any, step: Value, column: Value, count: Any = None) -> None:
        steps = values(row, column, count) / maximum(LEAST_STEP, step)
        store(out + column, (where(steps == steps, steps, 0.0) + ROUNDER).view(I32).to(I8), count)

    def to_int8(
        part: int,
        parts: int,
        rows: Pointer,
        stride: int,
        count: int,
        hidden: int,
        factors: OptionalPointer,
        groups: OptionalPointer,
        out: Pointer,
        steps: Pointer,
    ) -> None:
        for number in range(part * count // parts, (part + 1) * count // parts):
            row = rows + number * stride * size, factors + (4 * hidden * read(I32, groups, number) if groups else 0)
            target, largest = out + number * hidden, full(I32, _LANES, 0)
            if hidden < _LANES:
                step = step_of(larger(largest, row, 0, hidden))
                put(target, row, step, 0, hidden)
            else:  # The last vector overlaps the one before.
                for column in range(0, hidden, _LANES):
                    largest = larger(largest, row, min(column, hidden - _LANES))
                step = step_of(largest)
                for column in range(0, hidden, _LANES):
                    put(target, row, step, min(column, hidden - _LANES))
            write(F32, steps, number, step)

    return to_int8
