"""The permute and unpermute that take a routing map, against Megatron's formulas."""

import pytest
import torch

from moeroute import ArgumentError
from moeroute.ascend import npu_moe_token_permute_with_routing_map as permute
from moeroute.ascend import npu_moe_token_unpermute_with_routing_map as unpermute
from support import assert_same_bits
from support.functions import assert_same_function, leaves


def summed(rows, owners, count):
    return rows.new_zeros(count, rows.shape[1]).index_add(0, owners, rows)


@pytest.mark.parametrize("has_size", [False, True])
@pytest.mark.parametrize("count", [0, 9])
def test_k_experts_a_token(inputs, guarded, count, has_size):
    (tokens, probs, outputs), wide = leaves(
        inputs.normal(count, 5), inputs.normal(count, 6), inputs.normal(2 * count, 5)
    )
    routing_map = probs >= probs.topk(2).values[:, -1:]
    experts, owners = routing_map.T.nonzero(as_tuple=True)
    rows, row_probs, index = permute(tokens, routing_map, probs=probs, num_out_tokens=2 * count if has_size else None)
    assert_same_bits(index, owners.argsort(stable=True).int())
    assert_same_function(rows, [tokens], wide[0][owners], wide[:1])
    assert_same_function(row_probs, [probs], wide[1][owners, experts], wide[1:2])
    result = unpermute(outputs, index, tokens.shape, probs=probs, routing_map=routing_map)
    assert_same_function(
        result, [probs, outputs], summed(wide[2] * wide[1][owners, experts, None], owners, count), wide[1:]
    )
    assert_same_function(unpermute(outputs, index, [count, 5]), [outputs], summed(wide[2], owners, count), wide[2:])


@pytest.mark.parametrize(("count", "experts", "capacity"), [(9, 3, 0), (9, 3, 4), (9, 3, 9), (5, 70, 2)])
def test_dropping_and_padding(inputs, guarded, count, experts, capacity):
    shapes = (count, 5), (count, experts), (experts * capacity, 5)
    (tokens, probs, outputs), wide = leaves(*(inputs.normal(*shape) for shape in shapes))
    routing_map = probs > torch.linspace(-1, 1, experts, device=probs.device)
    by_expert = routing_map.T.int().argsort(descending=True, stable=True)[:, :capacity]
    owners, shares = by_expert.flatten(), wide[1].T.gather(1, by_expert).flatten()
    size = experts * capacity + 1
    rows, row_probs, index = permute(tokens, routing_map, probs=probs, num_out_tokens=size, drop_and_pad=True)
    assert_same_bits(index, owners.int())
    assert_same_function(rows, [tokens], wide[0][owners], wide[:1])
    assert_same_function(row_probs, [probs], shares, wide[1:2])
    result = unpermute(outputs, index, tokens.shape, probs=probs, drop_and_pad=True)
    assert_same_function(result, [probs, outputs], summed(wide[2] * shares[:, None], owners, count), wide[1:])
    result = unpermute(outputs, index, tokens.shape, drop_and_pad=True)
    assert_same_function(result, [outputs], summed(wide[2], owners, count), wide[2:])


def test_the_gradient_of_the_rows_depends_on_the_probs(inputs):
    (rows, probs), (_, wide) = leaves(inputs.normal(4, 5), inputs.normal(3, 2))
    owners = inputs.tensor([0, 1, 2, 0])
    total = unpermute(rows, owners, (3, 5), probs=probs, drop_and_pad=True).sum()
    (grad,) = torch.autograd.grad(total, rows, create_graph=True)
    assert_same_function(grad, [probs], wide[owners, [0, 0, 1, 1]][:, None].expand(4, 5), [wide])


def test_a_padded_row_of_no_token_is_skipped(inputs, guarded):
    rows, probs = inputs.tensor([[1.0], [2], [4], [8]]), inputs.tensor([[1.0, 1], [1, 1]])
    result = unpermute(rows, inputs.tensor([1, -1, 2**40, 1]), (2, 1), probs=probs, drop_and_pad=True)
    assert result.tolist() == [[0], [9]]


X, MAP, INDEX = torch.ones(4, 5), torch.eye(4, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("routing_map", lambda: permute(X, MAP[:3])),
        ("probs", lambda: permute(X, MAP, probs=MAP[:3], num_out_tokens=6, drop_and_pad=True)),
        ("num_out_tokens", lambda: permute(X, MAP, num_out_tokens=6)),
        ("num_out_tokens", lambda: permute(X, MAP, drop_and_pad=True)),
        ("num_out_tokens", lambda: permute(X, MAP, num_out_tokens=15, drop_and_pad=True)),
        ("restore_shape", lambda: unpermute(X, INDEX, (4, 6))),
        ("the length of sorted_indices", lambda: unpermute(X, INDEX, (3, 5))),
        ("routing_map", lambda: unpermute(X, INDEX, (4, 5), probs=MAP)),
        ("permuted_tokens", lambda: unpermute(X, INDEX, (4, 5), probs=MAP, drop_and_pad=True)),
    ],
)
def test_what_does_not_fit_is_refused(name, call):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        call()
