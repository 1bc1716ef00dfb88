"""Routing by mask, on every back end."""

from math import nan

import pytest
import torch

from moeroute import ArgumentError, choice_from_map
from moeroute.verify import formulas
from support import assert_same_bits, each_dtype, each_layout

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16], ids=str)
def test_ids_rise_and_end_in_minus_one(inputs, dtype):
    weights, ids = choice_from_map(inputs.tensor([[0, 1, 0, 1], [0, 0, 1, 0], [1, 1, 0, 1], [0, 0, 0, 0]], dtype), 2)
    assert_same_bits(ids, inputs.tensor([[1, 3], [2, -1], [0, 1], [-1, -1]], torch.int32))
    assert_same_bits(weights, inputs.tensor([[1.0, 1], [1, 0], [1, 1], [0, 0]]))


@each_dtype
@pytest.mark.parametrize(("count", "experts", "k"), [(0, 4, 2), (9, 1, 1), (33, 64, 8), (19, 77, 77), (3, 2305, 6)])
def test_weights_and_gradients_are_copies(inputs, dtype, count, experts, k):
    routing_map = inputs.flags(count, experts, share=0.9 * k / experts)
    routing_map[:1, -1] = True
    probs = inputs.normal(count, experts, dtype=dtype).masked_fill(~routing_map, nan).requires_grad_()
    actual, exact = choice_from_map(routing_map, k, probs), formulas.choice_from_map(routing_map, k, probs)
    assert_same_bits(actual, (exact.weights.to(dtype), exact.expert_ids))
    incoming = inputs.normal(count, k, dtype=dtype).masked_fill(exact.expert_ids < 0, nan)
    assert_same_bits(*(torch.autograd.grad(choice.weights, probs, incoming) for choice in (actual, exact)))


@each_layout
def test_strides_change_nothing(inputs, layout):
    routing_map, probs = layout(inputs.flags(19, 13, share=0.2)), layout(inputs.normal(19, 13))
    assert_same_bits(choice_from_map(routing_map, 3, probs), choice_from_map(routing_map.clone(), 3, probs.clone()))


@pytest.mark.parametrize(
    ("name", "shape", "k", "probs"),
    [("routing_map", (4,), 1, None), ("k", (3, 4), 0, None), ("k", (3, 4), 5, None), ("probs", (3, 4), 2, (2, 4))],
)
def test_what_does_not_fit_is_refused(inputs, name, shape, k, probs):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        choice_from_map(inputs.flags(*shape), k, probs and inputs.normal(*probs))
