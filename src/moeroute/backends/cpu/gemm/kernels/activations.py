"""The activations and their slopes, on sixteen values at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import load_floats, store_floats
from moeroute.backends.cpu.jit.functions import exp, normal_cdf, sigmoid
from moeroute.backends.cpu.jit.transposition import interleave
from moeroute.backends.cpu.jit.values import F32, Kind, Value, fma, full, maximum, minimum, shuffle, where
from moeroute.backends.protocol import CLAMPED

_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 = sigmoid(2u)
_TANH_CUBIC = 0.044715 * _TANH_FACTOR


def _swish(x: Value, argument: Value, rate: Any) -> tuple[Value, Value]:
    """x * sigmoid(argument), where the argument grows with x at `rate`."""
    share = sigmoid(argument)
    return x * share, fma(x * share * (1.0 - share), rate, share)


def _gelu(x: Value) -> tuple[Value, Value]:
    share = normal_cdf(x)
    return x * share, fma(x * (2 * math.pi) ** -0.5, exp(x * x * -0.5), share)


_FUNCTIONS: dict[str, Callable[[Value], tuple[Value, Value]]] = {
    "silu": lambda x: _swish(x, x, 1.0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _swish(
        x, x * fma(x * x, _TANH_CUBIC, _TANH_FACTOR), fma(x * x, 3 * _TANH_CUBIC, _TANH_FACTOR)
    ),
    "relu": lambda x: (maximum(0.0, x), where(x > 0, full(F32, 0, 1), 0.0)),
    "relu2": lambda x: (maximum(0.0, x) * maximum(0.0, x), maximum(0.0, x) * 2.0),
}
"""Each gives its value and its slope. LLVM drops the slope where nothing uses it."""


def gate_and_slope(name: str, gate: Value, clamp: Sequence[Value]) -> tuple[Value, Value]:
    """`clamp` is a `ClampedSwiGLU`'s limit, alpha and shift. The slope is that within the limit."""
    if name != CLAMPED:
        return _FUNCTIONS[name](gate)
    limit, alpha, _ = clamp
    gate = minimum(limit, gate)
    return _swish(gate, gate * alpha, alpha)


def up_factor(name: str, up: Value, clamp: Sequence[Value]) -> Value:
    limit, _, shift = clamp
    return maximum(-limit, minimum(limit, up)) + shift if name == CLAMPED else up


def beyond(limit: Value, parts: Sequence[Value]) -> list[Value]:
    """Where the gate, and the up value if there is one, are clamped."""
    return [(abs(part) if is_up else part) > full(F32, 0, limit) for is_up, part in enumerate(parts)]


def load_parts(kind: Kind, gate: str, row: Value, column: Value, half: Value, lanes: Any = None) -> list[Value]:
    """The gate's values from `column` on, and the up projection's if there is one. In halves, `half` values apart."""
    if gate != "interleaved":
        return [
            load_floats(kind, 16, row + (column + half * i) * kind.size, lanes) for i in range(1 + (gate != "none"))
        ]
    pairs = [load_floats(kind, 16, address, count) for address, count in _pairs(kind, row, column, lanes)]
    return [shuffle(pairs[0], pairs[1], range(i, 32, 2)) for i in range(2)]


def store_parts(
    kind: Kind, gate: str, row: Value, column: Value, half: Value, parts: Sequence[Value], lanes: Value
) -> None:
    if gate == "interleaved":
        for (address, count), pairs in zip(_pairs(kind, row, column, lanes), interleave(parts), strict=True):
            store_floats(kind, address, pairs, count)
    else:
        for i, part in enumerate(parts):
            store_floats(kind, row + (column + half * i) * kind.size, part, lanes)


def _pairs(kind: Kind, row: Value, column: Value, lanes: Any) -> list[tuple[Value, Any]]:
    counts = (None, None) if lanes is None else (minimum(lanes * 2, 16), maximum(lanes * 2 - 16, 0))
    return [(row + (column * 2 + 16 * i) * kind.size, count) for i, count in enumerate(counts)]
