"""Elementary functions on float32 vectors, good to about an ulp, and what a softmax needs of a whole row."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import load_floats
from moeroute.backends.cpu.jit.memory import first_lanes
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import (
    F32,
    F64,
    I32,
    Kind,
    Value,
    across,
    fma,
    full,
    intrinsic,
    maximum,
    pairwise,
    where,
)
from moeroute.backends.protocol import SOFTPLUS_TAIL

_LN2_HIGH = 0.693359375  # Few enough bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_SERIES = (
    1.0,
    1.0,
    0.499999934,
    0.166665206,
    0.0416683881,
    0.00836871702,
    0.00138145985,
)  # Minimax on |r| <= ln(2) / 2.
# Minimax for the normal tail beyond z over t * e^(-z^2 / 2), in t = 1 / (1 + 0.3z).
_TAIL_SERIES = (
    0.119644773,
    0.120644948,
    0.100043721,
    0.129407727,
    -0.0570201557,
    0.211373558,
    -0.160730437,
    0.0366358875,
)
_HEADROOM = 64  # The power of two is built this much too large, so that only the last product can underflow.
_SMALLEST_NORMAL_LOG = -87.0


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = full(x.kind, x.lanes, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value, floor: float = -110.0) -> Value:
    """e^max(x, floor), for x <= 0 or NaN. The default floor gives exactly 0."""
    x = maximum(floor, x)
    rounder = 1.5 * 2**23 + 127 + _HEADROOM  # Adding this leaves a biased exponent in the low bits.
    shifted = fma(x, math.log2(math.e), rounder)
    whole = shifted - rounder
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return polynomial([c * 2.0**-_HEADROOM for c in _EXP_SERIES], rest) * (shifted.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return where(x < 0, small, 1.0) / (small + 1.0)


def normal_cdf(x: Value) -> Value:
    t = 1.0 / fma(abs(x), 0.3, 1.0)
    tail = t * polynomial(_TAIL_SERIES, t) * exp(x * x * -0.5)
    return where(x < 0, tail, 1.0 - tail)


def sqrt_softplus(x: Value) -> Value:
    in_tail = x < SOFTPLUS_TAIL
    small = exp(where(in_tail, x * 0.5, -abs(x)))
    ratio = small / (small + 2.0)  # log(1 + small) = 2 * atanh(ratio)
    softplus = fma(ratio, polynomial([2 / n for n in range(1, 17, 2)], ratio * ratio), maximum(0.0, x))
    return where(in_tail, small, intrinsic("llvm.sqrt", softplus))


@traced
def score(scoring: str, x: Value, row_max: Any) -> Value:
    """An expert's score. For softmax that is e^(x - max), still to be divided by the row's sum."""
    if scoring != "softmax":
        return sigmoid(x) if scoring == "sigmoid" else sqrt_softplus(x)
    # Far below the max, what the subtraction rounds away would be the largest error.
    gap = x - row_max
    rebuilt = gap + row_max
    lost = (x - rebuilt) - (row_max + (gap - rebuilt))
    result = exp(gap)
    return where(gap > -110.0, fma(result, lost, result), result)


@traced
def slope(scoring: str, x: Value, score: Value) -> Value:
    """d score / d x. For softmax, with the sum held fixed."""
    if scoring == "softmax":
        return score
    if scoring == "sigmoid":
        return score * sigmoid(-x)
    return where(x < SOFTPLUS_TAIL, score * 0.5, sigmoid(x) / (score * 2.0))


@traced
def total(vector: Value) -> Value:
    return across(operator.add, vector)


@traced
def _larger(kind: Kind, maxima: Value, address: Value, count: Any = None) -> Value:
    x = load_floats(kind, 16, address, count)
    return maximum(x if count is None else where(first_lanes(16, count), x, maxima), maxima)


@traced
def _largest(maxima: Value) -> Value:
    return across(maximum, maxima)


@inlined
def find_max(kind: Kind, size: int, row: int, experts: int) -> float:
    """The largest logit that is not NaN."""
    maxima = full(F32, 16, -math.inf)
    whole = experts & -16
    for expert in range(0, whole, 16):
        maxima = _larger(kind, maxima, row + expert * size)
    if whole < experts:
        maxima = _larger(kind, maxima, row + whole * size, experts - whole)
    return _largest(maxima)


@traced
def _exp_terms(kind: Kind, vectors: int, address: Value, row_max: Value, count: Any = None) -> Value:
    logits = [load_floats(kind, 16, address + 16 * kind.size * i, count) for i in range(vectors)]
    terms = pairwise(operator.add, [exp(x - row_max, _SMALLEST_NORMAL_LOG) for x in logits])
    terms = (terms if count is None else where(first_lanes(16, count), terms, 0.0)).to(F64)
    return terms[:8] + terms[8:]


@inlined
def sum_exp(kind: Kind, size: int, row: int, experts: int, row_max: float, vectors: int) -> float:
    """The sum of e^(x - max). Only `vectors` terms at a time add up in float32, where small ones get lost."""
    row_sum = full(F64, 8, 0)
    expert = 0
    while expert + 16 * vectors <= experts:
        row_sum += _exp_terms(kind, vectors, row + expert * size, row_max)
        expert += 16 * vectors
    while expert < experts:
        row_sum += _exp_terms(kind, 1, row + expert * size, row_max, min(16, experts - expert))
        expert += 16
    return total(row_sum)
