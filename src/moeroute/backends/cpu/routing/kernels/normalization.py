"""From logits to ratings, and from chosen scores to weights: the arithmetic that both gate kernels share."""

import math
from typing import Any

from moeroute.backends.cpu.jit.functions import score
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, F64, Kind, Value, full, maximum, minimum, where
from moeroute.backends.cpu.routing.kernels.ranking import sort_key, value_of
from moeroute.backends.protocol import RENORMALIZE_EPSILON

# From this share of the max on, the epsilon of renormalising is lost in rounding and a softmax's sum cancels.
SUM_CANCELS = 1e-6


def rating(scoring: str, logit: Value, row_max: Any, row_sum: Any) -> Value:
    """The score itself, as groups and biases see it."""
    result = score(scoring, logit, row_max)
    return result * (1.0 / full(F64, getattr(row_sum, "lanes", 0), row_sum)).to(F32) if scoring == "softmax" else result


@traced
def best_two(first: Any, second: Any, key: Value) -> tuple[Value, Value]:
    return maximum(first, key), maximum(second, minimum(first, key))


@traced
def group_key(
    scoring: str, kind: Kind, biased: bool, first: Value, second: Value, top: Value, row_max: Value, row_sum: Value
) -> Value:
    """How a group ranks, given its two highest sort keys: those of score + bias, or without a bias those of logits."""
    best, runner_up = (
        value_of(F32, key) if biased else rating(scoring, value_of(kind, key), row_max, row_sum)
        for key in (first, second)
    )
    return sort_key(F32, where(top == 2, best + runner_up, best))


@traced
def divisor(renormalize: Value, chosen_total: Value, row_sum: Any) -> Value:
    """What a chosen score is divided by, in float64. `row_sum` is 1 unless the scores are a softmax's."""
    return where(renormalize != 0, chosen_total + row_sum * RENORMALIZE_EPSILON, row_sum)


def weight(score: Value, divisor: Value, scale: Value) -> Value:
    result = score / divisor * scale
    return where(result != result, math.nan, result)  # One NaN, so that both kernels give the same bits.
