"""The weights' gradient: for each expert a GEMM whose K is its run of rows.

Both sides are stored along the result's axes, so packing them only widens or pairs their values. Each of its tiles
belongs to one thread, and is summed in the order of the rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.float_tiles import is_paired
from moeroute.backends.cpu.gemm.kernels.outer_tiles import (
    STEP_BYTES,
    TILE_M,
    TILE_N,
    TILE_VECTORS,
    advance,
    load_step,
)
from moeroute.backends.cpu.gemm.kernels.runs import run_end
from moeroute.backends.cpu.jit.floats import KINDS, store_floats
from moeroute.backends.cpu.jit.memory import fill_bytes, load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, subroutine, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, branch, full, maximum, minimum, where
from moeroute.backends.cpu.limits import BLOCK_N, LINE, OUTER_K, OUTER_M, OUTER_N, OUTER_STRIP, OUTER_WORKSPACE

_LEFT_WORDS = 8  # A step of the left side: a tile's six values, and two more to fill a store.
_ROWS_AHEAD = 8


def build(dtype: str, out_dtype: str) -> Callable[..., None]:
    kind, out_kind = KINDS[dtype], KINDS[out_dtype]
    size, out_size, depth = kind.size, out_kind.size, 2 if is_paired(kind) else 1

    @traced
    def copy_step(
        lanes: int, vectors: int, destination: Value, listed: Value, at: Value, count: Value, rows: Value
    ) -> None:
        """From column `at` of the listed rows, of which `rows` and `count` columns exist."""

        def copy(is_whole: bool) -> None:
            for column in range(0, vectors * lanes, lanes):
                some = minimum(maximum(count - column, 0), lanes)
                sources = [
                    (read(I64, listed, i) + (at + column) * size, None if is_whole else where(rows > i, some, 0))
                    for i in range(depth)
                ]
                store(destination + 4 * column, load_step(kind, kind, lanes, sources))

        branch((count >= vectors * lanes) & (rows >= depth), lambda: copy(True), lambda: copy(False))

    @inlined
    def pack(
        lanes: int, vectors: int, tile: int, packed: int, listed: int, k: int, first: int, last: int, end: int
    ) -> None:
        """The columns from `first` to `last`, of `end`, in tiles of `tile` that are each a panel of their own."""
        step_bytes = 4 * lanes * vectors
        panel_bytes = (
            k + depth - 1
        ) // depth * step_bytes + LINE  # Panels a power of two apart would evict each other.
        for row in range(0, k, depth):
            for i in range(row + _ROWS_AHEAD, min(k, row + _ROWS_AHEAD + depth)):
                for offset in range(first * size, last * size + LINE, LINE):
                    prefetch(read(I64, listed, i) + offset)
            destination = packed + row // depth * step_bytes
            for at in range(first, last, tile):
                copy_step(lanes, vectors, destination, listed + 8 * row, at, end - at, k - row)
                destination += panel_bytes

    @traced
    def begin(out: Value, n: Value) -> list[Value]:
        for i in range(TILE_M):
            for offset in range(0, TILE_N * out_size, LINE):
                prefetch(out + n * (i * out_size) + offset)
        return [full(F32, LANES, 0)] * (TILE_M * TILE_VECTORS)

    @traced
    def left_words(panel: Value) -> list[Value]:
        return [panel + 4 * i for i in range(TILE_M)]

    @traced
    def keep(partial: Sequence[Value], sums: Value) -> None:
        for i, vector in enumerate(partial):
            store(sums + i * 4 * LANES, vector)

    @traced
    def add_kept(partial: Sequence[Value], sums: Value) -> list[Value]:
        return [vector + load(F32, LANES, sums + i * 4 * LANES) for i, vector in enumerate(partial)]

    @traced
    def store_tile(partial: Sequence[Value], out: Value, n: Value) -> None:
        for position, vector in enumerate(partial):
            i, j = divmod(position, TILE_VECTORS)
            store_floats(out_kind, out + (n * i + j * LANES) * out_size, vector)

    @subroutine
    def sweep(
        left: int, right: int, steps: int, sums: int, adds: int, out: int, n: int, height: int, width: int
    ) -> None:
        """One tile. Its sums so far wait in `sums`, until there is an `out` to store them in."""
        partial, words = begin(out or sums, n), left_words(left)
        for i in range(steps):
            partial = advance(kind, partial, words, i * _LEFT_WORDS, right + i * STEP_BYTES)
        if adds:
            partial = add_kept(partial, sums)
        if out and height >= TILE_M and width >= TILE_N:
            store_tile(partial, out, n)
            return
        keep(partial, sums)
        for i in range(min(height, TILE_M) if out else 0):
            for j in range(0, min(width, TILE_N), LANES):
                vector = load(F32, LANES, sums + 4 * (i * TILE_N + j))
                store_floats(out_kind, out + (i * n + j) * out_size, vector, min(LANES, width - j))

    @inlined
    def list_rows(listed: int, side: Any, row_to_slot: int, top_k: int, first: int, k: int) -> None:
        address, stride, gathers = side
        for i in range(k):
            position = read(I32, row_to_slot, first + i) // top_k if gathers else first + i
            write(I64, listed, i, address + position * stride * size)

    @inlined
    def share(length: int, unit: int, index: int, count: int) -> tuple[int, int]:
        units = (length + unit - 1) // unit
        return units * index // count * unit, min(length, units * (index + 1) // count * unit)

    def outer(
        part: int,
        parts: int,
        workspace: Pointer,
        left: Pointer,
        left_stride: int,
        gathers_left: int,
        right: Pointer,
        right_stride: int,
        gathers_right: int,
        row_count: int,
        offsets: OptionalPointer,
        row_to_slot: OptionalPointer,
        top_k: int,
        out: Pointer,
        experts: int,
        m: int,
        n: int,
        down: int,
        across: int,
    ) -> None:
        """Each matrix [m, n] is `down` by `across` tasks, which the parts take in turn."""
        sums = workspace + part * OUTER_WORKSPACE
        packed_right = sums + 4 * OUTER_M * OUTER_N
        packed_left = packed_right + 4 * (OUTER_K + 2) * OUTER_N
        lefts, rights = stack(OUTER_K, 8), stack(OUTER_K, 8)
        task, start = part, 0
        for expert in range(experts):
            end, matrix = run_end(offsets, expert, start, row_count), out + expert * m * n * out_size
            chunks = (end - start + OUTER_K - 1) // OUTER_K
            while task < down * across:
                top, bottom = share(m, OUTER_STRIP, task // across, down)
                first, last = share(n, BLOCK_N, task % across, across)
                for i in range(top, top if chunks else bottom):
                    fill_bytes(matrix + (i * n + first) * out_size, (last - first) * out_size, 0)
                for chunk in range(chunks):
                    row, stop = share(end - start, 1, chunk, chunks)
                    k, steps = stop - row, (stop - row + depth - 1) // depth
                    list_rows(lefts, (left, left_stride, gathers_left), row_to_slot, top_k, start + row, k)
                    list_rows(rights, (right, right_stride, gathers_right), row_to_slot, top_k, start + row, k)
                    pack(LANES, TILE_VECTORS, TILE_N, packed_right, rights, k, first, last, n)
                    kept = sums
                    for strip in range(top, bottom, OUTER_STRIP):
                        strip_end, words = min(bottom, strip + OUTER_STRIP), packed_left
                        pack(_LEFT_WORDS, 1, TILE_M, packed_left, lefts, k, strip, strip_end, m)
                        for i in range(strip, strip_end, TILE_M):
                            panel = packed_right
                            for j in range(first, last, TILE_N):
                                cell = matrix + (i * n + j) * out_size if chunk + 1 == chunks else 0
                                sweep(words, panel, steps, kept, chunk, cell, n, strip_end - i, last - j)
                                panel, kept = panel + steps * STEP_BYTES + LINE, kept + TILE_M * STEP_BYTES
                            words += steps * 4 * _LEFT_WORDS + LINE
                task += parts
            task, start = task - down * across, end

    return outer
