"""Inputs for the experts, and the accuracy standard applied to their results."""

from functools import partial

import torch

import moeroute
from moeroute.verify import accuracy, formulas
from support import assert_same_bits

FEWEST_FOR_A_MEAN = 8
"""A value is rounded several times, so only on average is its error below t. Fewer distinct ones have only MARE."""


def experts_problem(inputs, count, experts, k, hidden, width, dtype=torch.float32):
    """The tensors of `apply_experts`. Some ids are out of range, and some repeat within a token."""
    return (
        inputs.normal(count, hidden, dtype=dtype),
        inputs.integers(-1, experts + 1, count, k),
        inputs.normal(count, k),
        inputs.normal(experts, 2 * width, hidden, dtype=dtype, spread=hidden**-0.5),
        inputs.normal(experts, hidden, width, dtype=dtype, spread=width**-0.5),
    )


def with_gradients(function, tensors, incoming):
    """The result, and then the gradient of each floating tensor."""
    leaves = [x.detach().requires_grad_() if x.is_floating_point() else x for x in tensors]
    result = function(*leaves)
    wanted = [x for x in leaves if x.requires_grad]
    return result.detach(), *torch.autograd.grad(result, wanted, incoming.to(result.dtype), materialize_grads=True)


def in_float64(tensors):
    return [x.double() if x.is_floating_point() else x for x in tensors]


def term_sizes(tensors, incoming, norm=2):
    """For each value of `with_gradients` on the experts, the norm of its terms.

    The 2-norm is the usual size of a sum of many independent terms. The 1-norm is the bound for any others.
    """
    sizes = [x.double().abs() ** norm + 1e-40 if x.is_floating_point() else x for x in (*tensors, incoming)]
    formula = partial(formulas.apply_experts, activation="relu")  # Above 0 it stands in for any slope up to about 1.
    return [x ** (1 / norm) for x in with_gradients(formula, sizes[:-1], sizes[-1])]


def assert_by_row(actual, exact, terms=None, dtype=None, name=""):
    """`dtype` is that of the products, where `actual` is wider."""
    verdict = accuracy.judge_by_row(actual, exact, terms, accuracy.THRESHOLDS[dtype or actual.dtype])
    if not verdict.passed and exact.unique().numel() < FEWEST_FOR_A_MEAN:
        verdict = verdict._replace(mere=0.0)
    assert verdict.passed, f"{name} {verdict}"


def assert_experts(tensors):
    """Call `apply_experts` without gradients, and judge the result."""
    assert_by_row(moeroute.apply_experts(*tensors), formulas.apply_experts(*tensors))


def assert_experts_and_gradients(tensors, incoming, activation="silu", norm=2):
    """The same with and without gradients, at any size: a short row, or one of a gradient, can cancel as a whole."""
    ours, formula = (partial(source.apply_experts, activation=activation) for source in (moeroute, formulas))
    dtype, inferred, trained = tensors[0].dtype, ours(*tensors), with_gradients(ours, tensors, incoming)
    assert inferred.dtype == dtype
    assert_same_bits(trained[0], inferred)
    exact, terms = with_gradients(formula, in_float64(tensors), incoming), term_sizes(tensors, incoming, norm)
    for parts in zip(trained, exact, terms, strict=True):
        assert_by_row(*parts, dtype)
