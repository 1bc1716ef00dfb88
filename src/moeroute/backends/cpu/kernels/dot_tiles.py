"""Dot products of a few rows with a panel of weights, both read where they lie.

Vectors run along the shared axis, so a weight matrix stored as [out, in] needs no repacking and a token needs no
gathering. A tile of rows stays in the first-level cache while the panel streams past it from the second, and each pass
fetches its share of the next panel from memory. Arithmetic and memory traffic so overlap at any number of rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import widen
from moeroute.backends.cpu.jit.memory import load, prefetch, read, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.values import BF16, F32, I64, Kind, Value, fma, full, minimum, pair_dot
from moeroute.backends.cpu.kernels.transposition import sum_four
from moeroute.backends.cpu.limits import LINE, SUMS_STRIDE

TILE_COLUMNS = 4
TILE_ROWS = 6 if target.REGISTERS == 32 else 3


def build_panel_product(kind: Kind) -> Callable[..., None]:
    size = kind.size
    paired = kind is BF16 and target.BFLOAT16_DOT
    elements = 2 * LANES if paired else LANES
    step = elements * size

    def operand(address: Value, count: Any) -> Value:
        stored = load(kind, elements, address, count)
        return stored if paired else widen(kind, stored)

    @traced
    def tile_addresses(height: int, rows: Value, start: Value, weights: Value, stride: Value, columns: Value) -> Any:
        """Past the last column, that one is read again."""
        row_addresses = [read(I64, rows, row) + start for row in range(height)]
        return row_addresses, [weights + stride * minimum(column, columns - 1) for column in range(TILE_COLUMNS)]

    @traced
    def zeros(height: int) -> list[Value]:
        return [full(F32, LANES, 0)] * (height * TILE_COLUMNS)

    @traced
    def advance(sums: Sequence[Value], addresses: Any, offset: Value, ahead: Value, count: Any = None) -> list[Value]:
        rows, columns = addresses
        for column in columns:
            prefetch(column + ahead, 2)
        weights = [operand(column + offset, count) for column in columns]
        values = (operand(row + offset, count) for row in rows)
        terms = ((value, weight) for value in values for weight in weights)
        return [(pair_dot if paired else fma)(*term, partial) for term, partial in zip(terms, sums, strict=True)]

    @traced
    def add_totals(destination: Value, sums: Sequence[Value]) -> None:
        for row in range(len(sums) // TILE_COLUMNS):
            totals = sum_four(sums[row * TILE_COLUMNS : (row + 1) * TILE_COLUMNS])
            address = destination + row * SUMS_STRIDE
            store(address, load(F32, TILE_COLUMNS, address) + totals)

    @inlined
    def tile(height: int, sums: int, addresses: Any, length: int, ahead: int, ahead_step: int) -> None:
        partial, whole = zeros(height), length & -step
        for offset in range(0, whole, step):
            partial = advance(partial, addresses, offset, ahead)
            ahead += ahead_step
        if whole < length:
            partial = advance(partial, addresses, whole, ahead, (length - whole) // size)
        add_totals(sums, partial)

    @subroutine
    def panel_product(
        sums: int, rows: int, count: int, start: int, length: int, weights: int, stride: int, columns: int, ahead: int
    ) -> None:
        """sums[r, c] += the dot product of `length` bytes, from `start` on, of row r and of the weights' row c.

        `rows` lists `count` addresses, and the next panel is `ahead` bytes on from this one.
        """
        tiles = (count + TILE_ROWS - 1) // TILE_ROWS
        ahead_step, share = (step + tiles - 1) // tiles, length // tiles
        slices = (columns + TILE_COLUMNS - 1) // TILE_COLUMNS
        slice_size = (length + slices * LINE - 1) // (slices * LINE) * LINE
        least, taller = divmod(count, tiles)
        first = 0
        for index in range(tiles):
            height = least + (index < taller)
            listed, upcoming = rows + 8 * first, start
            for column in range(0, columns, TILE_COLUMNS):
                for row in range(first + height, min(count, first + height + TILE_ROWS)):
                    for offset in range(upcoming, min(upcoming + slice_size, start + length), LINE):
                        prefetch(read(I64, rows, row) + offset, 2)
                upcoming += slice_size
                at, left = weights + column * stride + start, columns - column
                out = sums + first * SUMS_STRIDE + 4 * column
                if height == 1:
                    tile(1, out, tile_addresses(1, listed, start, at, stride, left), length, ahead, ahead_step)
                elif height == 2:
                    tile(2, out, tile_addresses(2, listed, start, at, stride, left), length, ahead, ahead_step)
                elif height == 3 or TILE_ROWS == 3:
                    tile(3, out, tile_addresses(3, listed, start, at, stride, left), length, ahead, ahead_step)
                elif height == 4:
                    tile(4, out, tile_addresses(4, listed, start, at, stride, left), length, ahead, ahead_step)
                elif height == 5:
                    tile(5, out, tile_addresses(5, listed, start, at, stride, left), length, ahead, ahead_step)
                else:
                    tile(6, out, tile_addresses(6, listed, start, at, stride, left), length, ahead, ahead_step)
            first += height
            ahead += share

    return panel_product
