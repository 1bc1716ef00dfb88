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


class Layer:
    """Experts with any of the options, as functions of their floating tensors. `ours` and `formula` take `tensors`."""

    def __init__(self, inputs, count, experts, hidden, width, dtype=torch.float32, bias=False, rank=0, **options):
        tokens, self.ids, weights, up, down = experts_problem(inputs, count, experts, 2, hidden, width, dtype)
        up = up if options.get("gated", True) else up[:, :width]
        self.options, self.parts = options, {"tokens": tokens, "weights": weights, "up": up, "down": down}
        for name, (_, n, k) in ("up", up.shape), ("down", down.shape):
            if bias:
                self.parts[f"{name}_bias"] = inputs.normal(experts, n, dtype=dtype, spread=0.5)
            if rank:
                self.parts[f"{name}_a"] = inputs.normal(experts, rank, k, dtype=dtype, spread=k**-0.5)
                self.parts[f"{name}_b"] = inputs.normal(experts, n, rank, dtype=dtype, spread=rank**-0.5)
        self.frozen = {}
        self.ours, self.formula = (partial(self._apply, source) for source in (moeroute, formulas))

    @property
    def tensors(self):
        return tuple(self.parts.values())

    def quantize(self, format, **options):
        self.frozen = {name: moeroute.quantize(self.parts.pop(name), format, **options) for name in ("up", "down")}
        return self

    def projections(self, parts):
        parts = parts | self.frozen

        def projection(name, scale):
            lora = moeroute.LoRA(parts[f"{name}_a"], parts[f"{name}_b"], scale) if f"{name}_a" in parts else None
            return moeroute.Projection(parts[name], parts.get(f"{name}_bias"), lora)

        return projection("up", 0.5), projection("down", -0.75)

    def _apply(self, source, *tensors):
        parts = dict(zip(self.parts, tensors, strict=True))
        projections = self.projections(parts)
        return source.apply_experts(parts["tokens"], self.ids, parts["weights"], *projections, **self.options)


def assert_layer(layer, incoming):
    """The result, with and without gradients, and each gradient, against the size of its whole tensor's values."""
    found = with_gradients(layer.ours, layer.tensors, incoming)
    assert_same_bits(found[0], layer.ours(*layer.tensors))
    exact = with_gradients(layer.formula, in_float64(layer.tensors), incoming)
    for name, actual, wanted in zip(("result", *layer.parts), found, exact, strict=True):
        assert_by_row(actual, wanted, wanted.square().mean().sqrt(), found[0].dtype, name)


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
