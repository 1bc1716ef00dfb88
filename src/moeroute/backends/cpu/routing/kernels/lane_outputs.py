"""Writing the gate's results from columns: one vector per choice, with a token in each lane."""

from collections.abc import Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import (
    for_code,
    narrow,
)
from moeroute.backends.cpu.jit.memory import copy_bytes, load, stack, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.transposition import interleave
from moeroute.backends.cpu.jit.values import (
    I8,
    I32,
    Value,
    branch,
    constants,
    where,
)


@traced
def _store_rows(address: Value, size: Any, columns: Sequence[Value], convert: Any, k: Value, tokens: Value) -> None:
    """Write the first k `columns` as rows. This thread has `tokens` rows left to write, these included."""
    width = len(columns)
    vectors = [convert(vector) for vector in interleave(columns)]

    def store_at(destination: Value) -> None:
        for position, vector in enumerate(vectors):
            store(destination + position * LANES * size, vector)

    def close_up(destination: Value) -> None:
        store_at(padded := stack(LANES, width, size))
        for token in range(LANES):  # Each row overwrites the padding of the one before.
            store(destination + k * (token * size), load(vectors[0].kind, width, padded + token * width * size))

    def with_padding() -> None:
        buffer = stack(LANES, width, size)
        close_up(where(tokens > LANES, address, buffer))
        branch(tokens <= LANES, lambda: copy_bytes(address, buffer, tokens * k * size))

    branch((k == width) & (tokens >= LANES), lambda: store_at(address), with_padding)


@traced
def flags(address: Value, first: Value, tokens: Value) -> Value:
    return load(I8, LANES, address + first, tokens) != 0


@traced
def keep_where(kept: Value, columns: Sequence[Value], otherwise: Any) -> list[Value]:
    return [where(kept, column, otherwise) for column in columns]


@traced
def replace_where(replaced: Value, columns: Sequence[Value], value: Any) -> list[Value]:
    return [where(replaced, value, column) for column in columns]


@traced
def store_weights(array: Value, code: Value, first: Value, columns: Any, k: Value, tokens: Value) -> None:
    for_code(
        code,
        lambda out: _store_rows(array + first * k * out.size, out.size, columns, lambda v: narrow(out, v), k, tokens),
    )


@traced
def store_ints(array: Value, first: Value, columns: Any, k: Value, tokens: Value) -> None:
    _store_rows(array + first * k * 4, 4, columns, lambda vector: vector, k, tokens)


@traced
def row_numbers(width: int, first: Value, count: Value) -> list[Value]:
    return [constants(I32, range(LANES)) + (first + count * choice) for choice in range(width)]
