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
from moeroute.backends.cpu.kernels.dot_tiles import build_panel_product
from moeroute.backends.cpu.kernels.functions import normal_cdf, sigmoid
from moeroute.backends.cpu.limits import COMBINE, GATED, PANEL_BYTES, PANEL_COLUMNS, PANEL_ROWS, SUMS_STRIDE
from moeroute.backends.protocol import ACTIVATIONS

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
def _next_run(offsets: int, experts: int, expert: int, row: int, last_row: int) -> tuple[int, int]:
    """The expert that `row` belongs to, or `experts`; and where its next block of rows ends."""
    while expert < experts:
        rows = min(read(I32, offsets, expert), last_row) - row if offsets else last_row - row
        if rows > 0:
            return expert, row + rows // ((rows + PANEL_ROWS - 1) // PANEL_ROWS)
        expert += 1
    return experts, row


def build(dtype: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    panel_product = build_panel_product(kind)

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
        halves = 2 if ending == GATED else 1
        length = max(1, (depth + PANEL_BYTES - 1) // PANEL_BYTES)
        length = ((depth + length - 1) // length + 63) & -64
        sums, listed = workspace + begin * PANEL_ROWS * SUMS_STRIDE, stack(PANEL_ROWS, 16)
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
                position = read(I32, row_to_slot, row + i) // k if ending == GATED else row + i - first_row
                write(I64, listed, i, source + position * source_stride * size)

            for column in range(left, right, PANEL_COLUMNS):
                width = min(PANEL_COLUMNS, right - column)
                block = matrices + expert * expert_stride + column * stride
                if column + width < right:
                    next_block = block + width * stride
                else:
                    next_block = matrices + following * expert_stride + left * stride if following < experts else block
                for half in range(halves):
                    panel, start = block + half * columns * stride, 0
                    after = panel + columns * stride if half + 1 < halves else next_block
                    while start < depth:
                        ahead = length if start + length < depth else after - panel - start
                        target, span = sums + half * 4 * PANEL_COLUMNS, min(length, depth - start)
                        panel_product(target, listed, count, start, span, panel, stride, width, ahead)
                        start += length

                for i in range(count):
                    cell, weight = (row + i - first_row) * columns + column, full(F32, 0, 0)
                    if ending == COMBINE:
                        slot = read(I32, row_to_slot, row + i)
                        cell, weight = slot // k * columns + column, read_float(weights_code, weights, slot)
                    for offset in range(0, width, 16):
                        ready, lanes = sums + i * SUMS_STRIDE + 4 * offset, min(16, width - offset)
                        if ending == GATED:
                            value = _gate(activation, ready)
                        elif ending == COMBINE:
                            prefetch(out + 4 * (cell + offset + PANEL_COLUMNS), 2)
                            value, product = load(F32, 16, out + 4 * (cell + offset), lanes), _take(ready)
                            if weight != 0:
                                value = fma(product, weight, value)
                        else:
                            value = _take(ready)
                            if bias:
                                value += load_floats(
                                    kind, 16, bias + (expert * columns + column + offset) * size, lanes
                                )
                        _store_as(out_code, out, cell + offset, value, lanes)
            expert, row, stop = following, stop, following_stop

    return experts_product
