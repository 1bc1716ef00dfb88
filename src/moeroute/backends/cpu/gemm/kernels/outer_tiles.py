"""Many rows times a panel of weights, as a sum of outer products.

The panel is first packed, transposed, into scratch that stays in the second-level cache. That costs as much as about
four rows do, and then vectors run along the output, so no sum has to be folded across its lanes. Weights that are
stored as [K, N] always come this way.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.float_tiles import is_paired, multiply_add
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import join_pairs, load_floats, rounded, split_words
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.transposition import interleave, load_columns
from moeroute.backends.cpu.jit.values import (
    F32,
    I16,
    I64,
    Kind,
    Value,
    concatenate,
    full,
    maximum,
    minimum,
    where,
)
from moeroute.backends.cpu.limits import BLOCK_K_BYTES, BLOCK_M, LINE, PANEL_BYTES, SUMS_STRIDE

TILE_M = 6
TILE_VECTORS = target.REGISTERS // 8
TILE_N = TILE_VECTORS * LANES
STEP_BYTES = 4 * TILE_N  # Of the packed panel: one float32, or one pair of bfloat16, for each column of a tile.
WIDE_STRIDE = 2 * BLOCK_K_BYTES + LINE  # Of a tile's rows, where they are widened to float32.


def load_step(kind: Kind, stored: Kind, lanes: int, sources: Sequence[tuple[Value, Any]]) -> Value:
    """One step of a packed panel, from the address and the count of values of one row of K, or if paired two."""
    if is_paired(kind) and stored is kind:
        return concatenate(interleave([load(I16, lanes, *source) for source in sources]))
    (step,) = _as_steps(kind, stored, [load_floats(stored, lanes, *source) for source in sources])
    return step


def _as_steps(kind: Kind, stored: Kind, values: Sequence[Value]) -> list[Value]:
    if is_paired(kind):
        return [*map(join_pairs, values[::2], values[1::2])]
    return [value if stored is kind else rounded(kind, value) for value in values]


@traced
def advance(kind: Kind, partial: Sequence[Value], lines: Sequence[Value], i: Value, packed: Value) -> list[Value]:
    """Add the outer product of word `i` of each line and a step of the panel."""
    weights = [load(F32, LANES, packed + 4 * column) for column in range(0, TILE_N, LANES)]
    values = (full(F32, LANES, read(F32, line, i)) for line in lines)
    terms = ((value, weight) for value in values for weight in weights)
    return [multiply_add(kind, value, weight, total) for (value, weight), total in zip(terms, partial, strict=True)]


def build_outer_product(kind: Kind, stored: Kind, transposed: bool) -> Callable[..., None]:
    size, stored_size, paired = kind.size, stored.size, is_paired(kind)
    depth = 2 if paired else 1  # Values of a row that one multiply-add takes.
    widened, line = size == 2 and not paired, LINE // size
    steps_per_line = line // depth

    @traced
    def pack_rows(destination: Value, source: Value, stride: Value) -> None:
        """Eight values from each of a vector's worth of rows."""
        steps = load_columns(LANES, source, stride, 2 * stored_size)
        if not (paired and stored is kind):
            steps = _as_steps(kind, stored, [value for word in steps for value in split_words(stored, word)])
        for position, vector in enumerate(steps):
            store(destination + position * STEP_BYTES, vector)

    @traced
    def copy_step(destination: Value, source: Value, stride: Value, n: Any = None, k: Any = None) -> None:
        """At an edge, only `n` columns and `k` rows exist."""
        for column in range(0, TILE_N, LANES):
            lanes = None if n is None else minimum(maximum(n - column, 0), LANES)
            counts = [None if lanes is None else where(k > row, lanes, 0) for row in range(depth)]
            sources = [(source + stride * row + column * stored_size, count) for row, count in enumerate(counts)]
            store(destination + 4 * column, load_step(kind, stored, LANES, sources))

    @inlined
    def pack(packed: int, weights: int, stride: int, steps: int, n: int, k: int) -> None:
        for first in range(0, n, TILE_N):
            if not transposed:
                for column in range(first, min(n, first + TILE_N), LANES):
                    for at in range(0, steps * depth, 8):
                        destination = packed + at // depth * STEP_BYTES + 4 * (column - first)
                        pack_rows(destination, weights + column * stride + at * stored_size, stride)
            elif first + TILE_N <= n and k == steps * depth:
                for i in range(steps):
                    copy_step(packed + i * STEP_BYTES, weights + i * depth * stride + first * stored_size, stride)
            else:
                for i in range(steps):
                    source = weights + i * depth * stride + first * stored_size
                    copy_step(packed + i * STEP_BYTES, source, stride, n - first, k - i * depth)
            packed += steps * STEP_BYTES

    @traced
    def pad(held: Kind, destination: Value, source: Value, length: Value) -> None:
        store(destination, load(held, line, source, length))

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
    def widen_line(destination: Value, source: Value) -> None:
        store(destination, load_floats(kind, line, source))

    @traced
    def next_line(height: int, rows: Value, offset: Value, wide: Value, i: Value) -> list[Value]:
        """Where each row's next steps are, as 4-byte values. Also fetch the same line of the next tile's rows."""
        for row in range(height, height + TILE_M):
            prefetch(read(I64, rows, row) + offset, 2)
        return [wide + i * 4 + row * WIDE_STRIDE if widened else read(I64, rows, row) + offset for row in range(height)]

    @inlined
    def sweep(height: int, sums: int, rows: int, tile: Any, plan: Any, cursor: Any) -> Any:
        """One tile of rows against one of columns. `cursor` walks the next panel, as `plan` says."""
        packed, start, length, n, wide = tile
        share, run_size, stride = plan
        run, within, lines_left = cursor
        partial = begin_sums(height, sums)
        for offset in range(start, start + length, LINE):
            for _ in range(min(share, lines_left)):
                prefetch(run + within, 2)
                run, within = (run, within + LINE) if within + LINE < run_size else (run + stride, 0)
            lines_left -= share
            lines = next_line(height, rows, offset, wide, (offset - start) // size)
            for i in range(steps_per_line):
                partial = advance(kind, partial, lines, i, packed)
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
        """As `dot_product`, for a `length` of whole lines or less than one and, unless transposed, `n` in sixteens."""
        runs, run_size = (length, n * stored_size) if transposed else (n, length * stored_size)
        k, start, source_stride = length, start * size, stride
        if k < line:  # Both sides are copied, with zeros to fill the line.
            listed = packed + PANEL_BYTES // 2
            padded = listed + 16 * BLOCK_M
            for i in range(m):
                pad(kind, padded, read(I64, rows, i) + start, k)
                write(I64, listed, i, padded)
                padded += LINE
            rows, start, length = listed, 0, line
            if not transposed:
                for i in range(n):
                    pad(stored, padded + i * line * stored_size, weights + i * stride, k)
                weights, source_stride = padded, line * stored_size
        steps, length = length // depth, length * size
        pack(packed, weights, source_stride, steps, n, k)
        run_size += upcoming & (LINE - 1)
        lines = runs * ((run_size + LINE - 1) // LINE)
        passes = (m + TILE_M - 1) // TILE_M * ((n + TILE_N - 1) // TILE_N) * (length // LINE)
        plan, cursor = ((lines + passes - 1) // passes, run_size, stride), (upcoming & -LINE, 0, lines)
        tiles, wide = (m + TILE_M - 1) // TILE_M, stack(TILE_M, WIDE_STRIDE)
        least, taller = divmod(m, tiles)
        for index in range(tiles):
            height = least + (index < taller)
            for row in range(height if widened else 0):
                for offset in range(0, length, LINE):
                    widen_line(wide + row * WIDE_STRIDE + 2 * offset, read(I64, rows, row) + start + offset)
            for column in range(0, n, TILE_N):
                out, tile = sums + 4 * column, (packed + 4 * column * steps, start, length, n - column, wide)
                if height == 1:
                    cursor = sweep(1, out, rows, tile, plan, cursor)
                elif height == 2:
                    cursor = sweep(2, out, rows, tile, plan, cursor)
                elif height == 3:
                    cursor = sweep(3, out, rows, tile, plan, cursor)
                elif height == 4:
                    cursor = sweep(4, out, rows, tile, plan, cursor)
                elif height == 5:
                    cursor = sweep(5, out, rows, tile, plan, cursor)
                else:
                    cursor = sweep(TILE_M, out, rows, tile, plan, cursor)
            sums, rows = sums + height * SUMS_STRIDE, rows + 8 * height

    return outer_product
