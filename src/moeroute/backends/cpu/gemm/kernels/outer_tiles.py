"""Many rows times a panel of weights, as a sum of outer products.

The panel is first packed, transposed, into scratch that stays in the second-level cache. That costs as much as about
four rows do, and then vectors run along the output, so no sum has to be folded across its lanes. Weights that are
stored as [K, N] always come this way.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import load_floats, split_words
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.transposition import interleave, load_columns
from moeroute.backends.cpu.jit.values import (
    BF16,
    F32,
    I16,
    I64,
    Kind,
    Value,
    concatenate,
    fma,
    full,
    maximum,
    minimum,
    pair_dot,
    where,
)
from moeroute.backends.cpu.limits import LINE, SUMS_STRIDE

TILE_M = 6
TILE_VECTORS = target.REGISTERS // 8
TILE_N = TILE_VECTORS * LANES
STEP_BYTES = 4 * TILE_N  # Of the packed panel: one float32, or one pair of bfloat16, for each column of a tile.


def build_outer_product(kind: Kind, transposed: bool) -> Callable[..., None]:
    size = kind.size
    paired = kind is BF16 and target.BFLOAT16_DOT
    step = 4 if paired else size  # Bytes of a row that one multiply-add takes.
    widened = step == 2
    steps_per_line = LINE // step

    @traced
    def pack_rows(destination: Value, source: Value, stride: Value) -> None:
        """Sixteen bytes from each of a vector's worth of rows."""
        words = load_columns(LANES, source, stride, 4)
        for position, vector in enumerate(words if paired else [x for word in words for x in split_words(kind, word)]):
            store(destination + position * STEP_BYTES, vector)

    @traced
    def copy_step(destination: Value, source: Value, stride: Value, n: Value) -> None:
        for column in range(0, TILE_N, LANES):
            address, lanes = source + column * size, minimum(maximum(n - column, 0), LANES)
            if paired:
                pair = interleave([load(I16, LANES, address + stride * row, lanes) for row in range(2)])
                store(destination + 4 * column, concatenate(pair))
            else:
                store(destination + 4 * column, load_floats(kind, LANES, address, lanes))

    @inlined
    def pack(packed: int, weights: int, stride: int, steps: int, n: int) -> None:
        for first in range(0, n, TILE_N):
            if transposed:
                for i in range(steps):
                    source = weights + i * (step // size) * stride + first * size
                    copy_step(packed + i * STEP_BYTES, source, stride, n - first)
            else:
                for column in range(first, min(n, first + TILE_N), LANES):
                    for offset in range(0, steps * step, 16):
                        destination = packed + offset // step * STEP_BYTES + 4 * (column - first)
                        pack_rows(destination, weights + column * stride + offset, stride)
            packed += steps * STEP_BYTES

    def cells(height: int, sums: Value) -> list[Value]:
        return [sums + (i * SUMS_STRIDE + 4 * LANES * j) for i in range(height) for j in range(TILE_VECTORS)]

    @traced
    def begin_sums(height: int, sums: Value) -> list[Value]:
        for cell in cells(height, sums):
            prefetch(cell, 2)
        return [full(F32, LANES, 0)] * (height * TILE_VECTORS)

    @traced
    def add_sums(height: int, sums: Value, partial: Sequence[Value], n: Value) -> None:
        for position, (cell, vector) in enumerate(zip(cells(height, sums), partial, strict=True)):
            exists = n > position % TILE_VECTORS * LANES
            store(cell, load(F32, LANES, cell) + where(exists, vector, 0.0))

    @traced
    def next_line(height: int, rows: Value, offset: Value) -> list[Value]:
        """Where each row's next steps are, as 4-byte values. Also fetch the same line of the next tile's rows."""
        lines = [read(I64, rows, row) + offset for row in range(height)]
        for row in range(height, height + TILE_M):
            prefetch(read(I64, rows, row) + offset, 2)
        if not widened:
            return lines
        wide = stack(height, steps_per_line, 4)
        for row, line in enumerate(lines):
            store(wide + row * steps_per_line * 4, load_floats(kind, steps_per_line, line))
        return [wide + row * steps_per_line * 4 for row in range(height)]

    @traced
    def advance(partial: Sequence[Value], lines: Sequence[Value], i: Value, packed: Value) -> list[Value]:
        weights = [load(F32, LANES, packed + 4 * column) for column in range(0, TILE_N, LANES)]
        values = (full(F32, LANES, read(F32, line, i)) for line in lines)
        terms = ((value, weight) for value in values for weight in weights)
        return [(pair_dot if paired else fma)(*term, total) for term, total in zip(terms, partial, strict=True)]

    @inlined
    def sweep(height: int, sums: int, rows: int, tile: Any, plan: Any, cursor: Any) -> Any:
        """One tile of rows against one of columns. `cursor` walks the next panel, as `plan` says."""
        packed, start, length, n = tile
        share, run_size, stride = plan
        run, within, lines_left = cursor
        partial = begin_sums(height, sums)
        for offset in range(start, start + length, LINE):
            for _ in range(min(share, lines_left)):
                prefetch(run + within, 2)
                run, within = (run, within + LINE) if within + LINE < run_size else (run + stride, 0)
            lines_left -= share
            lines = next_line(height, rows, offset)
            for i in range(steps_per_line):
                partial = advance(partial, lines, i, packed)
                packed += STEP_BYTES
        add_sums(height, sums, partial, n)
        return run, within, lines_left

    @subroutine
    def outer_product(
        sums: int,
        rows: int,
        m: int,
        start: int,
        length: int,
        weights: int,
        stride: int,
        n: int,
        upcoming: int,
        packed: int,
    ) -> None:
        """As `dot_product`, for a `length` of whole lines and, unless transposed, `n` in sixteens."""
        steps = length // step
        pack(packed, weights, stride, steps, n)
        runs, run_size = (length // size, n * size) if transposed else (n, length)
        run_size += upcoming & (LINE - 1)
        lines = runs * ((run_size + LINE - 1) // LINE)
        passes = (m + TILE_M - 1) // TILE_M * ((n + TILE_N - 1) // TILE_N) * (length // LINE)
        plan, cursor = ((lines + passes - 1) // passes, run_size, stride), (upcoming & -LINE, 0, lines)
        while m > 0:
            height = TILE_M if m >= TILE_M else min(m, 3)
            for column in range(0, n, TILE_N):
                out, tile = sums + 4 * column, (packed + 4 * column * steps, start, length, n - column)
                if height == 1:
                    cursor = sweep(1, out, rows, tile, plan, cursor)
                elif height == 2:
                    cursor = sweep(2, out, rows, tile, plan, cursor)
                elif height == 3:
                    cursor = sweep(3, out, rows, tile, plan, cursor)
                else:
                    cursor = sweep(TILE_M, out, rows, tile, plan, cursor)
            sums, rows, m = sums + height * SUMS_STRIDE, rows + 8 * height, m - height

    return outer_product
