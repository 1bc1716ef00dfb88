"""What becomes of a block of sums once an expert's product is complete."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.activations import beyond, gate_and_slope, load_parts, store_parts, up_factor
from moeroute.backends.cpu.jit.floats import load_floats, store_floats
from moeroute.backends.cpu.jit.memory import load, prefetch, read, store
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, Kind, Value, branch, fma, where
from moeroute.backends.cpu.limits import BLOCK_N, SUMS_STRIDE
from moeroute.backends.protocol import CLAMPED

_ROWS_AHEAD = 12


@inlined
def add_bias(kind: Kind, size: int, sums: int, m: int, width: int, bias: int) -> None:
    for column in range(0, width, 16):
        values = load_floats(kind, 16, bias + column * size, min(16, width - column))
        for cell in range(sums + 4 * column, sums + m * SUMS_STRIDE, SUMS_STRIDE):
            store(cell, load(F32, 16, cell) + values)


@inlined
def plain_epilogue(kind: Kind, size: int, sums: int, m: int, width: int, out: int, n: int, scale: float) -> None:
    for i in range(m):
        for column in range(0, width, 16):
            value = load(F32, 16, sums + i * SUMS_STRIDE + 4 * column) * scale
            store_floats(kind, out + (i * n + column) * size, value, min(16, width - column))


@inlined
def combine_epilogue(sums: int, m: int, width: int, totals: int, n: int, owners: int, shares: int) -> None:
    for i in range(m):
        row, share = totals + read(I32, owners, i) * 4 * n, read(F32, shares, i)
        later = totals + read(I32, owners, min(i + _ROWS_AHEAD, m - 1)) * 4 * n
        for column in range(0, width if share != 0 else 0, 16):
            prefetch(later + 4 * column)
            prefetch(row + 4 * (column + BLOCK_N), 2)
            product, lanes = load(F32, 16, sums + i * SUMS_STRIDE + 4 * column), min(16, width - column)
            store(row + 4 * column, fma(product, share, load(F32, 16, row + 4 * column, lanes)), lanes)


def build_activation_epilogue(kind: Kind, name: str, gate: str) -> Callable[..., None]:
    size, kept_per_column = kind.size, 1 if gate == "none" else 2

    @traced
    def step(
        sums: Value, column: Value, lanes: Value, half: Value, out: Value, kept: Any, clamp: Sequence[Value]
    ) -> None:
        parts, (is_kept, kept_row, first, n) = load_parts(F32, gate, sums, column, half), kept

        def keep() -> None:
            marked = parts
            if name == CLAMPED:
                marked = [
                    where(is_beyond, x * math.inf, x)
                    for is_beyond, x in zip(beyond(clamp[0], parts), parts, strict=True)
                ]
            store_parts(kind, gate, kept_row, first + column, n, marked, lanes)

        branch(is_kept, keep)
        value, _ = gate_and_slope(name, parts[0], clamp)
        store_floats(
            kind, out + column * size, value if gate == "none" else value * up_factor(name, parts[1], clamp), lanes
        )

    @inlined
    def epilogue(sums: int, m: int, first: int, width: int, half: int, out: int, kept: int, n: int, clamp: Any) -> None:
        """From column `first`. `out` and `kept`, which may be 0, are the block's first row. Up sums are `half` on."""
        for i in range(m):
            keeping = kept != 0, kept + i * kept_per_column * n * size, first, n
            for column in range(0, width, 16):
                step(
                    sums + i * SUMS_STRIDE,
                    column,
                    min(16, width - column),
                    half,
                    out + (i * n + first) * size,
                    keeping,
                    clamp,
                )

    return epilogue
