"""Dot products of a few rows with a panel of weights, both read where they lie.

Vectors run along K, so a weight matrix stored as [N, K] needs no repacking and a token needs no
gathering. A tile of rows stays in the first-level cache while the panel streams past it from the second, and each pass
fetches its share of the next panel from memory. Arithmetic and memory traffic so overlap at any number of rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.float_tiles import cell_order, is_paired, multiply_add
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import narrow, rounded, split_pairs, widen
from moeroute.backends.cpu.jit.memory import load, prefetch, read, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.transposition import sum_four
from moeroute.backends.cpu.jit.values import BF16, F32, I32, I64, Kind, Value, full, minimum
from moeroute.backends.cpu.limits import BLOCK_N, LINE, SUMS_STRIDE

TILE_N = 4
TILE_M = 6 if target.REGISTERS == 32 else 3


@traced
def _prefetch_rows(rows: Value, offset: Value) -> None:
    for row in range(TILE_M):
        prefetch(read(I64, rows, row) + offset, 2)


def build_dot_product(kind: Kind, stored: Kind) -> Callable[..., None]:
    size, stored_size = kind.size, stored.size
    paired = is_paired(kind)
    splits = kind is BF16 and not paired  # Into even and odd values, which takes no shuffle across a register.
    elements = 2 * LANES if kind is BF16 else LANES
    step, tile_m = elements * stored_size, TILE_M * 2 // 3 if splits else TILE_M

    def operand(held: Kind, array: Value, position: Value, lanes: Any) -> list[Value]:
        values = load(held, elements, array + position * held.size, lanes)
        if held is not kind and kind is not BF16:
            return [rounded(kind, widen(held, values))]
        values = values if held is kind else narrow(kind, widen(held, values))
        return split_pairs(values.view(I32)) if splits else [values if paired else widen(kind, values)]

    @traced
    def row_addresses(height: int, rows: Value, start: Value) -> list[Value]:
        return [read(I64, rows, row) + start * size for row in range(height)]

    @traced
    def column_addresses(first: Value, stride: Value, last: Value) -> list[Value]:
        """Past the last column, that one is read again."""
        return [minimum(first + stride * column, last) for column in range(TILE_N)]

    @traced
    def zeros(height: int) -> list[Value]:
        return [full(F32, LANES, 0)] * (height * TILE_N)

    @traced
    def advance(sums: Sequence[Value], addresses: Any, at: Value, ahead: Value, lanes: Any = None) -> list[Value]:
        rows, weight_rows, streams = addresses
        for column in streams:
            for line in range(0, step, LINE):
                prefetch(column + ahead + line, 2)
        values: dict[int, list[Value]] = {}
        weights: dict[int, list[Value]] = {}
        sums = list(sums)
        for i, j in cell_order(len(rows), TILE_N):
            values[i] = values.get(i) or operand(kind, rows[i], at, lanes)
            weights[j] = weights.get(j) or operand(stored, weight_rows[j], at, lanes)
            for value, weight in zip(values[i], weights[j], strict=True):
                sums[i * TILE_N + j] = multiply_add(kind, value, weight, sums[i * TILE_N + j])
        return sums

    @traced
    def add_totals(destination: Value, sums: Sequence[Value]) -> None:
        for row in range(len(sums) // TILE_N):
            totals = sum_four(sums[row * TILE_N : (row + 1) * TILE_N])
            address = destination + row * SUMS_STRIDE
            store(address, load(F32, TILE_N, address) + totals)

    @inlined
    def sweep(height: int, sums: int, rows: int, panel: Any, ahead: int, ahead_step: int, next_rows: int) -> None:
        """One tile of rows against the whole panel."""
        start, length, weights, stride, n = panel
        tile, whole = row_addresses(height, rows, start), length & -elements
        last = weights + (n - 1) * stride
        fetched, fetch_step = start * size, (length * size * TILE_N // BLOCK_N + LINE - 1) & -LINE
        for column in range(0, n, TILE_N):
            if next_rows:
                for offset in range(fetched, fetched + fetch_step, LINE):
                    _prefetch_rows(next_rows, offset)
                fetched += fetch_step
            # Memory is fastest in a few long streams, so each follows a quarter of the next panel's rows.
            streams = column_addresses(weights + column // TILE_N * stride, (n + TILE_N - 1) // TILE_N * stride, last)
            addresses = tile, column_addresses(weights + column * stride, stride, last), streams
            partial, at, upcoming = zeros(height), 0, ahead
            while at != whole:
                partial = advance(partial, addresses, at, upcoming)
                at, upcoming = at + elements, upcoming + ahead_step
            if whole < length:
                partial = advance(partial, addresses, whole, upcoming, length - whole)
            add_totals(sums + 4 * column, partial)

    @subroutine
    def dot_product(
        sums: int,
        rows: int,
        m: int,
        start: int,
        length: int,
        weights: int,
        stride: int,
        n: int,
        upcoming: int,
    ) -> None:
        """sums[r, c] += the dot product of `length` values of row r, from `start` on, and of the weights' row c.

        `rows` lists `m` addresses and a tile's worth of any others. `upcoming` is the next panel.
        """
        panel = start, length, weights, stride, n
        tiles = (m + tile_m - 1) // tile_m
        ahead = upcoming - weights
        ahead_step, share = (step + tiles - 1) // tiles, length * stored_size // tiles
        least, taller = divmod(m, tiles)
        for index in range(tiles):
            height = least + (index < taller)
            next_rows = rows + 8 * height if index + 1 < tiles else 0
            if height == 1:
                sweep(1, sums, rows, panel, ahead, ahead_step, next_rows)
            elif height == 2 or tile_m == 2:
                sweep(2, sums, rows, panel, ahead, ahead_step, next_rows)
            elif height == 3 or tile_m == 3:
                sweep(3, sums, rows, panel, ahead, ahead_step, next_rows)
            elif height == 4 or tile_m == 4:
                sweep(4, sums, rows, panel, ahead, ahead_step, next_rows)
            elif height == 5:
                sweep(5, sums, rows, panel, ahead, ahead_step, next_rows)
            else:
                sweep(6, sums, rows, panel, ahead, ahead_step, next_rows)
            sums, rows, ahead = sums + height * SUMS_STRIDE, next_rows, ahead + share

    return dot_product
