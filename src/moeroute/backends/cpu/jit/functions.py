"""Elementary functions on float32 vectors, good to about an ulp."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    F32,
    I32,
    Value,
    across,
    fma,
    full,
    intrinsic,
    maximum,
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
