"""The block product for fp8 weights, on rows from `round_rows`. `float_block` describes its parameters.

Decoding takes more instructions and registers than a tile's products can spare, so a piece of the block is decoded
once for all rows, into the first-level cache. Only one or two rows take the weights straight from registers. A row's
sums are the same either way and in a tile of any height, and so in any batch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.decoders import DECODERS, Layout, row_kind
from moeroute.backends.cpu.gemm.kernels.float_tiles import cell_order, is_paired, multiply_add
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import split_pairs
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I64, Value, fma, full, minimum
from moeroute.backends.cpu.limits import BLOCK_N, GROUP_TRAILER, LINE, SUMS_STRIDE
from moeroute.backends.formats import CHUNK_K, PANEL_N

_TILE_M = 6
_STEP_BYTES = 4 * BLOCK_N
_MOST_STEPS = 64


def build(group: int, *described: Any) -> Callable[..., None]:
    layout, decoder = Layout(*described), DECODERS["fp8"]
    kind = row_kind(decoder)
    size = kind.size
    piece, group_bytes = min(group, _MOST_STEPS * 4 // size), group * size + GROUP_TRAILER
    group_size, budget = layout.weights_group, target.REGISTERS * 3 // 4

    def vectors_of(height: int) -> int:
        """As wide as the registers allow, for a low tile has few sums to hide a multiplication's latency."""
        return max(count for count in (1, 2, 4, 8, 16) if count * height <= budget and count * LANES <= BLOCK_N)

    @traced
    def tile_width(height: int) -> Value:
        return full(I64, 0, vectors_of(height) * LANES)

    def steps_of(line: Value, row: int) -> list[Value]:
        """Four values of each of a vector of a panel's rows."""
        pairs = [decoder.step(line, k, row) for k in (0, 2)]
        return pairs if is_paired(kind) else [value for pair in pairs for value in split_pairs(pair)]

    def add_term(row: Value, i: Value, weight: Value, total: Value) -> Value:
        return multiply_add(kind, full(F32, LANES, read(F32, row, i)), weight, total)

    @traced
    def decode(out: Value, line: Value) -> None:
        for row in range(0, PANEL_N, LANES):
            for i, step in enumerate(steps_of(line, row)):
                store(out + (i * _STEP_BYTES + 4 * row), step)

    @traced
    def keep_scales(out: Value, panel: Value, its_group: Value) -> None:
        for row in range(0, PANEL_N, LANES):
            store(out + 4 * row, layout.scales(panel, its_group, row))

    @traced
    def begin(height: int, rows: Value, start: Value) -> list[list[Value]]:
        """The sums and the rows' addresses. Also fetch these rows' next piece."""
        addresses = [read(I64, rows, row) + start for row in range(height)]
        for address in addresses:
            for offset in range(piece * size, 2 * piece * size, LINE):
                prefetch(address + offset, 2)
        return [[full(F32, LANES, 0)] * (height * vectors_of(height)), addresses]

    @traced
    def advance(partial: Sequence[Value], rows: Sequence[Value], i: Value, decoded: Value) -> list[Value]:
        partial, count = list(partial), len(partial) // len(rows)
        for r, j in cell_order(len(rows), count):
            weight = load(F32, LANES, decoded + i * _STEP_BYTES + 4 * LANES * j)
            partial[r * count + j] = add_term(rows[r], i, weight, partial[r * count + j])
        return partial

    @traced
    def panels_of(height: int, first: Value, stride: Value, last: Value) -> list[Value]:
        return [minimum(first + stride * i, last) for i in range(vectors_of(height) * LANES // PANEL_N)]

    @traced
    def advance_packed(partial: Sequence[Value], rows: Sequence[Value], line: Value, panels: Any, ahead: Value) -> Any:
        partial, count = list(partial), len(partial) // len(rows)
        for j in range(count):
            panel, first_row = divmod(j * LANES, PANEL_N)
            if not first_row:
                prefetch(panels[panel] + line * LINE + ahead, 2)
            for i, step in enumerate(steps_of(panels[panel] + line * LINE, first_row)):
                for r, row in enumerate(rows):
                    partial[r * count + j] = add_term(row, line * size + i, step, partial[r * count + j])
        return partial

    @traced
    def end(partial: Sequence[Value], rows: Sequence[Value], to_trailer: Value, scales: Value, sums: Value) -> None:
        for position, vector in enumerate(partial):
            i, j = divmod(position, len(partial) // len(rows))
            cell, scaled = sums + (i * SUMS_STRIDE + 4 * LANES * j), vector * load(F32, 0, rows[i] + to_trailer)
            store(cell, fma(scaled, load(F32, LANES, scales + 4 * LANES * j), load(F32, LANES, cell)))

    @inlined
    def sweep(height: int, sums: int, rows: int, decoded: Any) -> None:
        weights, scales, width, steps, start, to_trailer = decoded
        for column in range(0, width, tile_width(height)):
            partial, addresses = begin(height, rows, start)
            for i in range(steps):
                partial = advance(partial, addresses, i, weights + 4 * column)
            end(partial, addresses, to_trailer, scales + 4 * column, sums + 4 * column)

    @inlined
    def sweep_packed(height: int, sums: int, rows: int, decoded: Any, packed: Any) -> None:
        (_, scales, width, steps, start, to_trailer), (first, stride, last, ahead) = decoded, packed
        for column in range(0, width, tile_width(height)):
            partial, addresses = begin(height, rows, start)
            panels = panels_of(height, first + column // PANEL_N * stride, stride, first + last * stride)
            for line in range(steps // size):
                partial = advance_packed(partial, addresses, line, panels, ahead)
            end(partial, addresses, to_trailer, scales + 4 * column, sums + 4 * column)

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
        weights, scales, padded_k = stack(_MOST_STEPS, _STEP_BYTES), stack(_STEP_BYTES), (k + CHUNK_K - 1) & -CHUNK_K
        values, last = stride - padded_k * PANEL_N, (width - 1) // PANEL_N
        tiles = (m + _TILE_M - 1) // _TILE_M
        least, taller = divmod(m, tiles)
        for start in range(0, padded_k, piece):
            length = min(piece, padded_k - start)
            for i in range(BLOCK_N // PANEL_N):  # Past the last panel, that one is decoded again.
                panel, out = first + min(i, last) * stride, weights + 4 * PANEL_N * i
                keep_scales(scales + 4 * PANEL_N * i, panel, start // group_size)
                prefetch(after + i * stride + start // group_size * LINE, 2)
                for at in range(start, start + length if m > 2 else start, 4):
                    prefetch(after + i * stride + values + at * PANEL_N, 2)
                    decode(out + (at - start) * size // 4 * _STEP_BYTES, panel + values + at * PANEL_N)
            within = start % group * size
            decoded = (
                weights,
                scales,
                width,
                length * size // 4,
                start // group * group_bytes + within,
                group * size - within,
            )
            row, packed = 0, (first + values + start * PANEL_N, stride, last, after - first)
            for index in range(tiles):
                height = least + (index < taller)
                out, listed = sums + row * SUMS_STRIDE, rows + 8 * row
                if height == 1:
                    sweep_packed(1, out, listed, decoded, packed)
                elif height == 2:
                    sweep_packed(2, out, listed, decoded, packed)
                elif height == 3:
                    sweep(3, out, listed, decoded)
                elif height == 4:
                    sweep(4, out, listed, decoded)
                elif height == 5:
                    sweep(5, out, listed, decoded)
                else:
                    sweep(_TILE_M, out, listed, decoded)
                row += height

    return block
