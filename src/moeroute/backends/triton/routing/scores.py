"""The scoring functions and their slopes."""

import math

import triton
import triton.language as tl

from moeroute.backends import protocol
from moeroute.backends.triton.floats import exp2, load_float, reciprocal, sum_pairwise

RENORMALIZE_EPSILON = tl.constexpr(protocol.RENORMALIZE_EPSILON)
LOWEST = tl.constexpr(-math.inf)
_SOFTPLUS_TAIL = tl.constexpr(protocol.SOFTPLUS_TAIL)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def exp_below(x: tl.tensor, row_max: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """exp(x - row_max). Rounding the exponent costs up to |x - row_max| ulp, which PRECISE wins back."""
    if PRECISE:
        exponent = (x.to(tl.float64) - tl.cast(row_max, tl.float64)) * tl.full((), _LOG2_E, tl.float64)
        rounded = exponent.to(tl.float32)
        power = exp2(rounded)
        result = tl.where(power == 0, 0.0, tl.fma(power * _LN_2, (exponent - rounded).to(tl.float32), power))
    else:
        result = exp2((x - row_max) * _LOG2_E)
    return result


@triton.jit
def exp_in_sum(x: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """The quickest `exp_below`. The terms that it gets wrong or flushes to 0 are too small to count."""
    return tl.exp2((x - row_max) * _LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    small = exp_below(-tl.abs(x), 0.0, PRECISE)
    numerator = tl.where(x < 0, small, 1.0)
    return numerator / (1 + small) if PRECISE else numerator * reciprocal(1 + small)


@triton.jit
def sqrt_softplus(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    tail = x < _SOFTPLUS_TAIL
    small = exp_below(tl.where(tail, x * 0.5, -tl.abs(x)), 0.0, PRECISE)
    # log(1 + small), corrected for what the sum rounds away.
    grown = 1 + small
    logarithm = tl.where(grown == 1, small, tl.log(grown) * (small / (grown - 1)))
    return tl.where(tail, small, tl.sqrt(tl.where(x > 0, x, 0.0) + logarithm))


@triton.jit
def raw_score(x: tl.tensor, row_max: tl.tensor, SCORING: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """The score times its row's sum. Only softmax has a max, and a sum other than 1."""
    if SCORING == "softmax":
        result = exp_below(x, row_max, PRECISE)
    elif SCORING == "sigmoid":
        result = sigmoid(x, PRECISE)
    else:
        result = sqrt_softplus(x, PRECISE)
    return result


@triton.jit
def slope(x: tl.tensor, score: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """The derivative of `raw_score`."""
    if SCORING == "softmax":
        result = score
    elif SCORING == "sigmoid":
        result = score * sigmoid(-x, True)
    else:
        result = tl.where(x < _SOFTPLUS_TAIL, score * 0.5, sigmoid(x, True) / (2 * score))
    return result


@triton.jit
def load_logits(rows: tl.tensor, expert: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real, load_float(rows + expert, real), LOWEST)


@triton.jit
def scan_max(rows: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The largest logit in each of a column of rows of any length."""
    row_max = tl.full(rows.shape, LOWEST, tl.float32)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        row_max = tl.maximum(row_max, tl.max(load_logits(rows, expert, expert < EXPERTS), 1, keep_dims=True))
    return row_max


@triton.jit
def scan_max_and_sum(
    rows: tl.tensor, SCORING: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The max and the sum of each of a column of rows of any length."""
    row_max, row_sum = 0.0, 1.0
    if SCORING == "softmax":
        row_max = scan_max(rows, EXPERTS, BLOCK)
        wide_sum = tl.zeros(rows.shape, tl.float64)
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            wide_sum += sum_pairwise(exp_in_sum(load_logits(rows, expert, expert < EXPERTS), row_max))
        row_sum = wide_sum.to(tl.float32)
    return row_max, row_sum
