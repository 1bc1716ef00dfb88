"""What becomes of a block of sums once an expert's product is complete. Each epilogue leaves the sums zero."""

import math
from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import for_code, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import normal_cdf, sigmoid
from moeroute.backends.cpu.jit.memory import load, prefetch, read, store
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, Kind, Value, branch, fma, full, maximum
from moeroute.backends.cpu.limits import (
    BLOCK_N,
    SUMS_STRIDE,
)
from moeroute.backends.protocol import ACTIVATIONS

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
    return _activate(activation, _take(sums)) * _take(sums + 4 * BLOCK_N)


@traced
def _store_as(code: Value, array: Value, position: Value, value: Value, lanes: Value) -> None:
    for_code(code, lambda kind: store_floats(kind, array + position * kind.size, value, lanes))


@inlined
def combine_epilogue(sums: int, m: int, width: int, out: int, stride: int, owners: int, shares: int) -> None:
    for i in range(m):
        row, share = out + read(I32, owners, i) * stride, read(F32, shares, i)
        later = out + read(I32, owners, min(i + _ROWS_AHEAD, m - 1)) * stride
        for column in range(0, width, 16):
            prefetch(later + 4 * column)
            prefetch(row + 4 * (column + BLOCK_N), 2)
            product, lanes = _take(sums + i * SUMS_STRIDE + 4 * column), min(16, width - column)
            if share != 0:
                store(row + 4 * column, fma(product, share, load(F32, 16, row + 4 * column, lanes)), lanes)


@inlined
def keep_sums(kind: Kind, size: int, sums: int, m: int, width: int, out: int, half: int) -> None:
    """Store the gate's and the up product's sums, `half` bytes apart, and leave them as they are."""
    for i in range(2 * m):
        for column in range(0, width, 16):
            value = load(F32, 16, sums + (i >> 1) * SUMS_STRIDE + 4 * ((i & 1) * BLOCK_N + column))
            store_floats(kind, out + i * half + column * size, value, min(16, width - column))


@inlined
def gated_epilogue(
    kind: Kind, size: int, sums: int, m: int, width: int, out: int, stride: int, activation: int
) -> None:
    for i in range(m):
        for column in range(0, width, 16):
            value = _gate(activation, sums + i * SUMS_STRIDE + 4 * column)
            store_floats(kind, out + i * stride + column * size, value, min(16, width - column))


@inlined
def linear_epilogue(
    kind: Kind, size: int, sums: int, m: int, width: int, out: int, code: int, cell: int, stride: int, bias: int
) -> None:
    for i in range(m):
        for column in range(0, width, 16):
            value, lanes = _take(sums + i * SUMS_STRIDE + 4 * column), min(16, width - column)
            if bias:
                value += load_floats(kind, 16, bias + column * size, lanes)
            _store_as(code, out, cell + i * stride + column, value, lanes)
