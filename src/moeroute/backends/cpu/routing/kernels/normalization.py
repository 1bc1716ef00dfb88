"""From logits to ratings, and from chosen scores to weights: the arithmetic that both gate kernels share."""

import math
from typing import Any

from moeroute.backends.cpu.jit.floats import float_argument
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, F64, Kind, Value, full, maximum, minimum, where
from moeroute.backends.cpu.routing.kernels.functions import score
from moeroute.backends.cpu.routing.kernels.ranking import order_of, value_of
from moeroute.backends.protocol import RENORMALIZE_EPSILON


def rating(scoring: str, logit: Value, peak: Any, mass: Any) -> Value:
    """The score itself, as groups and biases see it."""
    result = score(scoring, logit, peak)
    return result * (1.0 / full(F64, getattr(mass, "lanes", 0), mass)).to(F32) if scoring == "softmax" else result


@traced
def best_two(first: Any, second: Any, order: Value) -> tuple[Value, Value]:
    return maximum(first, order), maximum(second, minimum(first, order))


@traced
def group_order(
    scoring: str, kind: Kind, biased: bool, first: Value, second: Value, top: Value, peak: Value, mass: Value
) -> Value:
    """How a group ranks, given its two highest orders: those of score + bias, or without a bias those of logits."""
    best, runner_up = (
        value_of(F32, order) if biased else rating(scoring, value_of(kind, order), peak, mass)
        for order in (first, second)
    )
    return order_of(F32, where(top == 2, best + runner_up, best))


@traced
def divisor(renormalize: Value, chosen_total: Value, mass: Any) -> Value:
    """What a chosen score is divided by, in float64. `mass` is 1 unless the scores are a softmax's."""
    return where(renormalize != 0, chosen_total + mass * RENORMALIZE_EPSILON, mass)


def weight(score: Value, divisor: Value, scale: Value) -> Value:
    result = score / divisor * float_argument(scale)
    return where(result != result, math.nan, result)  # One NaN, so that both kernels give the same bits.
