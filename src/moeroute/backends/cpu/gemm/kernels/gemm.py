"""The grouped GEMM: each expert's rows [M, K] times its weights [N, K], with one of three epilogues.

    LINEAR   out[row] = the product + bias
    GATED    out[row] = activation(gate product) * up product, for rows that are read from their tokens
    COMBINE  out[row's token] += routing weight * the product, in float32

A thread owns a range of output columns in every expert. So its share is the same however skewed the load, and no two
threads add into one place. With more threads than columns can feed, rows are shared out too: for COMBINE, by token.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.gemm.kernels.dot_tiles import TILE_M, build_dot_product
from moeroute.backends.cpu.gemm.kernels.epilogues import combine_epilogue, gated_epilogue, keep_sums, linear_epilogue
from moeroute.backends.cpu.gemm.kernels.outer_tiles import build_outer_product
from moeroute.backends.cpu.jit.floats import KINDS, read_float
from moeroute.backends.cpu.jit.memory import fill_bytes, read, stack, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import F32, I32, I64
from moeroute.backends.cpu.limits import (
    BLOCK_K_BYTES,
    BLOCK_M,
    BLOCK_N,
    COMBINE,
    GATED,
    GEMM_WORKSPACE,
    LINE,
    LINEAR,
    PACKED_M,
    SUMS_STRIDE,
)

_PACKED_N = 48  # Fewer would leave too much of an outer product's tile idle.


@inlined
def _next_run(offsets: int, experts: int, expert: int, row: int, last_row: int) -> tuple[int, int]:
    """The expert that `row` belongs to, or `experts`; and where its next block of rows ends."""
    while expert < experts:
        rows = min(read(I32, offsets, expert), last_row) - row if offsets else last_row - row
        if rows > 0:
            return expert, row + rows // ((rows + BLOCK_M - 1) // BLOCK_M)
        expert += 1
    return experts, row


def build(dtype: str, transposed: bool) -> Callable[..., None]:
    """`transposed` matrices are stored as [K, N], and their K must be a whole number of lines."""
    kind = KINDS[dtype]
    size = kind.size
    dot_product, outer_product = build_dot_product(kind), build_outer_product(kind, transposed)

    @inlined
    def multiply(sums: int, packed: int, rows: Any, first: int, after: int, width: int, matrix: Any) -> None:
        """The listed rows times `width` columns of weights from `first` on, a panel at a time. `after` comes next."""
        (listed, m), (stride, n, k_bytes) = rows, matrix
        # The fewer the rows, the more of each fits in the cache, and memory is fastest when read straight through.
        longest = BLOCK_K_BYTES if transposed or m >= PACKED_M else 2 * BLOCK_K_BYTES if m > TILE_M else k_bytes
        panels = max(1, (k_bytes + longest - 1) // max(longest, 1))
        length = ((k_bytes + panels - 1) // panels + LINE - 1) & -LINE
        # The form depends on the column, not on the thread that has it, so that the bits do not either.
        wide = width if transposed else width & -16 if m >= PACKED_M and n >= _PACKED_N else 0
        k_step, start = stride if transposed else size, 0
        while start < k_bytes:
            span, panel = min(length, k_bytes - start), first + start // size * k_step
            upcoming = panel + span // size * k_step if start + span < k_bytes else after
            lines = span & -LINE
            if wide and lines:
                outer_product(sums, listed, m, start, lines, panel, stride, wide, upcoming, packed)
            if not transposed and wide and lines < span:
                dot_product(sums, listed, m, start + lines, span - lines, panel + lines, stride, wide, upcoming)
            if not transposed and wide < width:
                rest = panel + wide * stride
                dot_product(sums + 4 * wide, listed, m, start, span, rest, stride, width - wide, upcoming)
            start += span

    def gemm(
        part: int,
        parts: int,
        n_unit: int,
        n_parts: int,
        workspace: Pointer,
        epilogue: int,
        source: Pointer,
        source_stride: int,
        out: Pointer,
        out_code: int,
        matrices: Pointer,
        expert_stride: int,
        stride: int,
        experts: int,
        n: int,
        k: int,
        offsets: OptionalPointer,
        first_row: int,
        last_row: int,
        bias: OptionalPointer,
        row_to_slot: OptionalPointer,
        top_k: int,
        activation: int,
        weights: OptionalPointer,
        weights_code: int,
        pre_activations: OptionalPointer,
    ) -> None:
        """Rows are numbered from `first_row` in `source` and `out`, where these are not indexed by token."""
        expert_stride, stride, k_bytes = expert_stride * size, stride * size, k * size
        n_step = size if transposed else stride
        matrix = stride, n, k_bytes
        sums = workspace + part * GEMM_WORKSPACE
        packed, clean_rows = sums + BLOCK_M * SUMS_STRIDE, 0
        listed, owners, shares = stack(BLOCK_M, 16), stack(BLOCK_M, 4), stack(BLOCK_M, 4)
        units, halves = (n + n_unit - 1) // n_unit, 2 if epilogue == GATED else 1

        m_parts, (m_part, n_part) = parts // n_parts, divmod(part, n_parts)
        left = units * n_part // n_parts * n_unit
        right = min(n, units * (n_part + 1) // n_parts * n_unit)
        row, limit = first_row, last_row
        if epilogue != COMBINE:
            row = first_row + (last_row - first_row) * m_part // m_parts
            limit = first_row + (last_row - first_row) * (m_part + 1) // m_parts
        expert, stop = _next_run(offsets, experts, 0, row, limit)
        while expert < experts:
            following, following_stop = _next_run(offsets, experts, expert, stop, limit)
            m = 0
            for candidate in range(row, stop):
                token = 0
                if epilogue != LINEAR:
                    slot = read(I32, row_to_slot, candidate)
                    token = slot // top_k
                    write(I32, owners, m, token)
                    write(F32, shares, m, read_float(weights_code, weights, slot))
                position = token if epilogue == GATED else candidate - first_row
                write(I64, listed, m, source + position * source_stride * size)
                m += epilogue != COMBINE or m_parts == 1 or token % m_parts == m_part
            fill_bytes(sums + clean_rows * SUMS_STRIDE, max(0, m - clean_rows) * SUMS_STRIDE, 0)
            clean_rows = max(clean_rows, m)

            for column in range(left, right if m else left, BLOCK_N):
                width = min(BLOCK_N, right - column)
                block = matrices + expert * expert_stride + column * n_step
                next_block = block + width * n_step
                if column + width == right and following < experts:
                    next_block = matrices + following * expert_stride + left * n_step
                for half in range(halves):
                    first = block + half * n * n_step
                    after = first + n * n_step if half + 1 < halves else next_block
                    multiply(sums + half * 4 * BLOCK_N, packed, (listed, m), first, after, width, matrix)
                cell = (row - first_row) * n + column
                if epilogue == GATED:
                    if pre_activations:
                        keep_sums(kind, size, sums, m, width, pre_activations + (2 * row * n + column) * size, n * size)
                    gated_epilogue(kind, size, sums, m, width, out + cell * size, n * size, activation)
                elif epilogue == COMBINE:
                    combine_epilogue(sums, m, width, out + 4 * column, 4 * n, owners, shares)
                else:
                    biases = bias + (expert * n + column) * size if bias else 0
                    linear_epilogue(kind, size, sums, m, width, out, out_code, cell, n, biases)
            expert, row, stop = following, stop, following_stop

    return gemm
