"""The block product for int8, int4 and mxfp4, on rows from `round_rows`. `float_block` describes its parameters.

Each lane holds one column of the result, and takes the groups along K in order. So a row's sums are the same in a tile
of any height, and so in any batch. Weights are decoded in registers for each tile of rows, by units that the
multiplications leave idle.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.decoders import DECODERS, Layout, offset_of, row_kind
from moeroute.backends.cpu.gemm.kernels.integer_tiles import add_chunk
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, fma, full, minimum
from moeroute.backends.cpu.limits import BLOCK_N, GROUP_TRAILER, LINE, SUMS_STRIDE
from moeroute.backends.formats import CHUNK_K, PANEL_N

_VECTORS = PANEL_N // LANES
_STREAMS = BLOCK_N // PANEL_N  # Memory is fastest when a core reads several places at once.
_FRACTION = 8  # Bits below a byte, in the position up to which the next block has been prefetched.


def build(group: int, *described: Any) -> Callable[..., None]:
    """The rows have a scale for each `group` values, which divides the weights' group."""
    layout = Layout(*described)
    decoder, value_size = DECODERS[layout.name], row_kind(DECODERS[layout.name]).size
    group_bytes, chunk_bytes, chunks_per_group = (
        group * value_size + GROUP_TRAILER,
        layout.chunk_bytes,
        group // CHUNK_K,
    )
    group_size, rounds_per_chunk = layout.weights_group, chunk_bytes // LINE // _STREAMS
    budget = 20 if target.REGISTERS == 32 else 8  # Registers for sums.
    tile_m = budget // max(_VECTORS, _STREAMS if LANES == 16 else 1)

    def panels_of(height: int) -> int:
        return next((count for count in (4, 2) if height * count * _VECTORS <= budget), 1)

    @traced
    def tile_width(height: int) -> Value:
        return full(I64, 0, panels_of(height) * PANEL_N)

    @traced
    def addresses(height: int, rows: Value, first: Value, stride: Value, last: Value) -> list[list[Value]]:
        """Of the rows and the panels. Past the last panel, that one is read again."""
        panels = [minimum(first + stride * i, last) for i in range(panels_of(height))]
        return [[read(I64, rows, row) for row in range(height)], panels]

    def columns_of(panels: Sequence[Value]) -> list[tuple[Value, int]]:
        return [(panel, row) for panel in panels for row in range(0, PANEL_N, LANES)]

    def trailers(rows: Sequence[Value], index: Value) -> list[Value]:
        return [row + index * group_bytes + group * value_size for row in rows]

    @traced
    def clear(tile: Any, totals: Value) -> None:
        for i in range(len(tile[0]) * len(tile[1])):
            store(totals + i * 4 * PANEL_N, full(F32, PANEL_N, 0))

    @traced
    def begin_group(tile: Any, index: Value) -> list[Value]:
        rows, panels = tile
        starts = [full(I32, LANES, load(I32, 0, at + 4) if offset_of(decoder) else 0) for at in trailers(rows, index)]
        return [start for start in starts for _ in columns_of(panels)]

    @traced
    def advance(partial: Sequence[Value], tile: Any, at_row: Value, at_panel: Value) -> list[Value]:
        rows, panels = tile
        return add_chunk(decoder, partial, [row + at_row for row in rows], columns_of([p + at_panel for p in panels]))

    @traced
    def fetch(tile: Any, after: Value, stride: Value, cursor: Value, step: Value) -> Value:
        """As many lines of the next block as a chunk of this tile reads."""
        for _ in range(len(tile[1]) * rounds_per_chunk):
            for stream in range(_STREAMS):
                prefetch(after + stride * stream + (cursor >> _FRACTION), 2)
            cursor += step
        return cursor

    @traced
    def end_group(
        partial: Sequence[Value], tile: Any, index: Value, its_group: Value, groups: Value, totals: Value
    ) -> None:
        rows, panels = tile
        columns = columns_of(panels)
        for j, (panel, row) in enumerate(columns):
            scales = layout.scales(panel, its_group, row)
            zeros = layout.zeros(panel, groups, its_group, row) if layout.has_zeros else None
            for i, trailer in enumerate(trailers(rows, index)):
                position = i * len(columns) + j
                value = partial[position].to(F32) * load(F32, 0, trailer)
                if zeros is not None:
                    value = fma(-zeros, load(F32, 0, trailer + 8), value)
                cell = totals + position * 4 * LANES
                store(cell, fma(value, scales, load(F32, LANES, cell)))

    @inlined
    def sweep(height: int, sums: int, rows: int, totals: int, weights: Any, ahead: Any, cursor: int) -> int:
        """One tile of rows against the whole block."""
        (first, stride, width, chunks, values, groups), (after, step) = weights, ahead
        last, span = first + (width - 1) // PANEL_N * stride, tile_width(height)
        for column in range(0, width, span):
            tile = addresses(height, rows, first + column // PANEL_N * stride, stride, last)
            clear(tile, totals)
            for index in range((chunks + chunks_per_group - 1) // chunks_per_group):
                partial, chunk = begin_group(tile, index), index * chunks_per_group
                for i in range(1 if chunks_per_group == 1 else min(chunks_per_group, chunks - chunk)):
                    cursor = fetch(tile, after, stride, cursor, step)
                    at_row = index * group_bytes + i * CHUNK_K * value_size
                    partial = advance(partial, tile, at_row, values + (chunk + i) * chunk_bytes)
                end_group(partial, tile, index, index * group // group_size, groups, totals)
            for i in range(height):
                for at in range(0, min(span, width - column), PANEL_N):
                    store(sums + i * SUMS_STRIDE + 4 * (column + at), load(F32, PANEL_N, totals + 4 * (i * span + at)))
        return cursor

    def block(
        sums: int,
        scratch: int,
        rows: int,
        m: int,
        first: int,
        after: int,
        column: int,
        width: int,
        stride: int,
        n: int,
        k: int,
        adapts: int,
        inner: int,
    ) -> None:
        chunks, totals = (k + CHUNK_K - 1) // CHUNK_K, stack(budget, PANEL_N, 4)
        values = stride - chunks * chunk_bytes
        for offset in range(0, values, LINE):
            for stream in range(_STREAMS):
                prefetch(after + stream * stride + offset, 2)
        weights, tiles = (
            (first, stride, width, chunks, values, (k + group_size - 1) // group_size),
            (m + tile_m - 1) // tile_m,
        )
        ahead, cursor = (after + values, (LINE << _FRACTION) // tiles), 0
        while m > 0:
            height = tile_m if m >= tile_m else min(m, 4)
            if height == 1:
                cursor = sweep(1, sums, rows, totals, weights, ahead, cursor)
            elif height == 2 or tile_m == 2:
                cursor = sweep(2, sums, rows, totals, weights, ahead, cursor)
            elif height == 3 or tile_m == 3:
                cursor = sweep(3, sums, rows, totals, weights, ahead, cursor)
            elif height == 4 or tile_m == 4:
                cursor = sweep(4, sums, rows, totals, weights, ahead, cursor)
            else:
                cursor = sweep(tile_m, sums, rows, totals, weights, ahead, cursor)
            sums, rows, m = sums + height * SUMS_STRIDE, rows + 8 * height, m - height

    return block
