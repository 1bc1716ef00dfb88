"""Each expert's rows times its weights, with one of three endings.

    LINEAR   out[row] = the product + bias
    GATED    out[row] = activation(gate product) * up product, for rows that are read from their tokens
    COMBINE  out[row's token] += routing weight * the product, in float32

A thread owns a range of output columns in every expert. So its share is the same however skewed the load, and no two
threads add into one place.
"""

import math
from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import KINDS, for_code, load_floats, read_float, store_floats
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, branch, fma, full, maximum
from moeroute.backends.cpu.kernels.dot_tiles import build_dot_product
from moeroute.backends.cpu.kernels.functions import normal_cdf, sigmoid
from moeroute.backends.cpu.kernels.outer_tiles import TILE_COLUMNS, build_outer_product
from moeroute.backends.cpu.limits import (
    COMBINE,
    GATED,
    LINE,
    LINEAR,
    PANEL_BYTES,
    PANEL_COLUMNS,
    PANEL_ROWS,
    PRODUCT_WORKSPACE,
    SUMS_STRIDE,
)
from moeroute.backends.protocol import ACTIVATIONS

_OUTER_ROWS = 32  # From here on, turning a panel costs less than folding every dot product.
_ROWS_AHEAD = 12
_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 = sigmoid(2u)
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.044715 * _TANH_FACTOR, _TANH_FACTOR)),
    "relu": lambda x: maximum(0.0, x),
}


def _activate(code: Value, x: Value, candidate: int = 0) -> Value:
    function = _ACTIVATIONS[ACTIVATIONS[candidate]]
    if candidate == len(ACTIVATIONS) - 1:
        return function(x)
    return branch(code == candidate, lambda: function(x), lambda: _activate(code, x, candidate + 1))


@traced
def _take(sums: Value) -> Value:
    """Sixteen sums, which are left zero for the next panel."""
    value = load(F32, 16, sums)
    store(sums, full(F32, 16, 0))
    return value


@traced
def _gate(activation: Value, sums: Value) -> Value:
    return _activate(activation, _take(sums)) * _take(sums + 4 * PANEL_COLUMNS)


@traced
def _store_as(code: Value, array: Value, position: Value, value: Value, count: Value) -> None:
    for_code(code, lambda kind: store_floats(kind, array + position * kind.size, value, count))


@inlined
def _finish_combined(sums: int, count: int, width: int, out: int, stride: int, owners: int, shares: int) -> None:
    for i in range(count):
        row, share = out + read(I32, owners, i) * stride, read(F32, shares, i)
        later = out + read(I32, owners, min(i + _ROWS_AHEAD, count - 1)) * stride
        for column in range(0, width, 16):
            prefetch(later + 4 * column)
            prefetch(row + 4 * (column + PANEL_COLUMNS), 2)
            product, lanes = _take(sums + i * SUMS_STRIDE + 4 * column), min(16, width - column)
            if share != 0:
                store(row + 4 * column, fma(product, share, load(F32, 16, row + 4 * column, lanes)), lanes)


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
    def finish_gated(sums: int, count: int, width: int, out: int, stride: int, activation: int) -> None:
        for i in range(count):
            for column in range(0, width, 16):
                value = _gate(activation, sums + i * SUMS_STRIDE + 4 * column)
                store_floats(kind, out + i * stride + column * size, value, min(16, width - column))

    @inlined
    def finish_linear(
        sums: int, count: int, width: int, out: int, code: int, cell: int, stride: int, bias: int
    ) -> None:
        for i in range(count):
            for column in range(0, width, 16):
                value, lanes = _take(sums + i * SUMS_STRIDE + 4 * column), min(16, width - column)
                if bias:
                    value += load_floats(kind, 16, bias + column * size, lanes)
                _store_as(code, out, cell + i * stride + column, value, lanes)

    def experts_product(
        begin: int,
        end: int,
        parts: int,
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
        vectors = (columns + 15) // 16
        left, right = vectors * begin // parts * 16, min(columns, vectors * end // parts * 16)
        expert_stride, stride, depth = expert_stride * size, stride * size, depth * size
        column_step, depth_step = (size, stride) if transposed else (stride, size)
        halves = 2 if ending == GATED else 1
        length = max(1, (depth + PANEL_BYTES - 1) // PANEL_BYTES)
        length = ((depth + length - 1) // length + LINE - 1) & -LINE
        sums, listed = workspace + begin * PRODUCT_WORKSPACE, stack(PANEL_ROWS, 16)
        owners, shares = stack(PANEL_ROWS, 4), stack(PANEL_ROWS, 4)
        turned = sums + PANEL_ROWS * SUMS_STRIDE
        clean_rows = 0

        row = first_row
        expert, stop = _next_run(offsets, experts, 0, row, last_row)
        while expert < experts:
            following, following_stop = _next_run(offsets, experts, expert, stop, last_row)
            count = stop - row
            for address in range(sums + clean_rows * SUMS_STRIDE, sums + count * SUMS_STRIDE, 64):
                store(address, full(F32, 16, 0))
            clean_rows = max(clean_rows, count)
            for i in range(count):
                if ending != LINEAR:
                    slot = read(I32, row_to_slot, row + i)
                    write(I32, owners, i, slot // k)
                    write(F32, shares, i, read_float(weights_code, weights, slot))
                position = read(I32, owners, i) if ending == GATED else row + i - first_row
                write(I64, listed, i, source + position * source_stride * size)

            for column in range(left, right, PANEL_COLUMNS):
                width = min(PANEL_COLUMNS, right - column)
                block = matrices + expert * expert_stride + column * column_step
                next_block = block + width * column_step
                if column + width == right and following < experts:
                    next_block = matrices + following * expert_stride + left * column_step
                for half in range(halves):
                    first, target, start = block + half * columns * column_step, sums + half * 4 * PANEL_COLUMNS, 0
                    after = first + columns * column_step if half + 1 < halves else next_block
                    while start < depth:
                        span, panel = min(length, depth - start), first + start // size * depth_step
                        upcoming = panel + span // size * depth_step if start + span < depth else after
                        lines = (
                            span & -LINE if transposed or (count >= _OUTER_ROWS and width % TILE_COLUMNS == 0) else 0
                        )
                        if lines:
                            outer_product(target, listed, count, start, lines, panel, stride, width, upcoming, turned)
                        if not transposed and lines < span:
                            rest = start + lines, span - lines, panel + lines
                            dot_product(target, listed, count, *rest, stride, width, upcoming)
                        start += span

                cell = (row - first_row) * columns + column
                if ending == GATED:
                    finish_gated(sums, count, width, out + cell * size, columns * size, activation)
                elif ending == COMBINE:
                    _finish_combined(sums, count, width, out + 4 * column, 4 * columns, owners, shares)
                else:
                    biases = bias + (expert * columns + column) * size if bias else 0
                    finish_linear(sums, count, width, out, out_code, cell, columns, biases)
            expert, row, stop = following, stop, following_stop

    return experts_product
