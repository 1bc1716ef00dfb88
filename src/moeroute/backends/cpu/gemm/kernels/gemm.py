"""Each expert's rows times its weights, with one of three endings.

    LINEAR   out[row] = the product + bias
    GATED    out[row] = activation(gate product) * up product, for rows that are read from their tokens
    COMBINE  out[row's token] += routing weight * the product, in float32

A thread owns a range of output columns in every expert. So its share is the same however skewed the load, and no two
threads add into one place. With more threads than columns can feed, rows are shared out too: for COMBINE, by token.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.gemm.kernels.dot_tiles import TILE_ROWS, build_dot_product
from moeroute.backends.cpu.gemm.kernels.epilogues import finish_combined, finish_gated, finish_linear
from moeroute.backends.cpu.gemm.kernels.outer_tiles import build_outer_product
from moeroute.backends.cpu.jit.floats import KINDS, read_float
from moeroute.backends.cpu.jit.memory import fill_bytes, read, stack, write
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import F32, I32, I64
from moeroute.backends.cpu.limits import (
    COMBINE,
    GATED,
    LINE,
    LINEAR,
    OUTER_ROWS,
    PANEL_BYTES,
    PANEL_COLUMNS,
    PANEL_ROWS,
    PRODUCT_WORKSPACE,
    SUMS_STRIDE,
)

_OUTER_COLUMNS = 48  # Fewer would leave too much of an outer product's tile idle.


@inlined
def _next_run(offsets: int, experts: int, expert: int, row: int, last_row: int) -> tuple[int, int]:
    """The expert that `row` belongs to, or `experts`; and where its next block of rows ends."""
    while expert < experts:
        rows = min(read(I32, offsets, expert), last_row) - row if offsets else last_row - row
        if rows > 0:
            return expert, row + rows // ((rows + PANEL_ROWS - 1) // PANEL_ROWS)
        expert += 1
    return experts, row


def build(dtype: str, transposed: bool) -> Callable[..., None]:
    """`transposed` matrices are stored as [in, out], and their depth must be a whole number of lines."""
    kind = KINDS[dtype]
    size = kind.size
    dot_product, outer_product = build_dot_product(kind), build_outer_product(kind, transposed)

    @inlined
    def multiply(sums: int, turned: int, rows: Any, first: int, after: int, width: int, matrix: Any) -> None:
        """The listed rows times `width` columns of weights from `first` on, a panel at a time. `after` comes next."""
        (listed, count), (stride, columns, depth) = rows, matrix
        # The fewer the rows, the more of each fits in the cache, and memory is fastest when read straight through.
        longest = PANEL_BYTES if transposed or count >= OUTER_ROWS else 2 * PANEL_BYTES if count > TILE_ROWS else depth
        panels = max(1, (depth + longest - 1) // max(longest, 1))
        length = ((depth + panels - 1) // panels + LINE - 1) & -LINE
        # The form depends on the column, not on the thread that has it, so that the bits do not either.
        wide = width if transposed else width & -16 if count >= OUTER_ROWS and columns >= _OUTER_COLUMNS else 0
        depth_step, start = stride if transposed else size, 0
        while start < depth:
            span, panel = min(length, depth - start), first + start // size * depth_step
            upcoming = panel + span // size * depth_step if start + span < depth else after
            lines = span & -LINE
            if wide and lines:
                outer_product(sums, listed, count, start, lines, panel, stride, wide, upcoming, turned)
            if not transposed and wide and lines < span:
                dot_product(sums, listed, count, start + lines, span - lines, panel + lines, stride, wide, upcoming)
            if not transposed and wide < width:
                rest = panel + wide * stride
                dot_product(sums + 4 * wide, listed, count, start, span, rest, stride, width - wide, upcoming)
            start += span

    def experts_product(
        begin: int,
        end: int,
        column_unit: int,
        column_parts: int,
        row_parts: int,
        workspace: int,
        ending: int,
        source: int,
        source_stride: int,
        out: int,
        out_code: int,
        matrices: int,
        expert_stride: int,
        stride: int,
        experts: int,
        columns: int,
        depth: int,
        offsets: int,
        first_row: int,
        last_row: int,
        bias: int,
        row_to_slot: int,
        k: int,
        activation: int,
        weights: int,
        weights_code: int,
    ) -> None:
        """Rows are numbered from `first_row` in `source` and `out`, where these are not indexed by token."""
        expert_stride, stride, depth = expert_stride * size, stride * size, depth * size
        column_step = size if transposed else stride
        matrix = stride, columns, depth
        sums = workspace + begin * PRODUCT_WORKSPACE
        turned, clean_rows = sums + PANEL_ROWS * SUMS_STRIDE, 0
        listed, owners, shares = stack(PANEL_ROWS, 16), stack(PANEL_ROWS, 4), stack(PANEL_ROWS, 4)
        units, halves = (columns + column_unit - 1) // column_unit, 2 if ending == GATED else 1

        for task in range(begin, end):
            row_part, part = divmod(task, column_parts)
            left = units * part // column_parts * column_unit
            right = min(columns, units * (part + 1) // column_parts * column_unit)
            row, limit = first_row, last_row
            if ending != COMBINE:
                row = first_row + (last_row - first_row) * row_part // row_parts
                limit = first_row + (last_row - first_row) * (row_part + 1) // row_parts
            expert, stop = _next_run(offsets, experts, 0, row, limit)
            while expert < experts:
                following, following_stop = _next_run(offsets, experts, expert, stop, limit)
                count = 0
                for candidate in range(row, stop):
                    token = 0
                    if ending != LINEAR:
                        slot = read(I32, row_to_slot, candidate)
                        token = slot // k
                        write(I32, owners, count, token)
                        write(F32, shares, count, read_float(weights_code, weights, slot))
                    position = token if ending == GATED else candidate - first_row
                    write(I64, listed, count, source + position * source_stride * size)
                    count += ending != COMBINE or row_parts == 1 or token % row_parts == row_part
                fill_bytes(sums + clean_rows * SUMS_STRIDE, max(0, count - clean_rows) * SUMS_STRIDE, 0)
                clean_rows = max(clean_rows, count)

                for column in range(left, right if count else left, PANEL_COLUMNS):
                    width = min(PANEL_COLUMNS, right - column)
                    block = matrices + expert * expert_stride + column * column_step
                    next_block = block + width * column_step
                    if column + width == right and following < experts:
                        next_block = matrices + following * expert_stride + left * column_step
                    for half in range(halves):
                        first = block + half * columns * column_step
                        after = first + columns * column_step if half + 1 < halves else next_block
                        multiply(sums + half * 4 * PANEL_COLUMNS, turned, (listed, count), first, after, width, matrix)
                    cell = (row - first_row) * columns + column
                    if ending == GATED:
                        finish_gated(kind, size, sums, count, width, out + cell * size, columns * size, activation)
                    elif ending == COMBINE:
                        finish_combined(sums, count, width, out + 4 * column, 4 * columns, owners, shares)
                    else:
                        biases = bias + (expert * columns + column) * size if bias else 0
                        finish_linear(kind, size, sums, count, width, out, out_code, cell, columns, biases)
                expert, row, stop = following, stop, following_stop

    return experts_product
