"""Gradients against float64 autograd, on every back end."""

from math import log, nan

import pytest
import torch

import moeroute
from moeroute import Groups, gate, make_plan, permute, route, unpermute
from moeroute.backends.protocol import SCORINGS
from moeroute.backends.selection import load
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge_by_row
from support import LAYOUTS, assert_near, each_dtype, guard_outputs

pytestmark = pytest.mark.usefixtures("guarded")


def assert_gradients(inputs, call, formula, *tensors):
    """For contiguous, sliced and stride-0 incoming gradients, and with each input learning alone."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    actual, exact = call(*leaves), formula(*wide)
    dense = inputs.normal(*actual.shape, dtype=actual.dtype)
    for layout in ("narrowed", "every_other_column", "expanded_rows", "contiguous"):
        incoming = LAYOUTS[layout](dense)
        found = torch.autograd.grad(actual, leaves, incoming, retain_graph=True)
        wanted = torch.autograd.grad(exact, wide, incoming.double(), retain_graph=True)
        for pair in zip(found, wanted, strict=True):
            assert judge_by_row(*pair).passed, layout
    for leaf, gradient in zip(leaves, wanted, strict=True):
        alone = call(*(other if other is leaf else other.detach() for other in leaves))
        assert judge_by_row(torch.autograd.grad(alone, leaf, dense)[0], gradient).passed


@pytest.mark.parametrize(
    ("renormalize", "expected"), [(False, [-0.04, -0.08, -0.12, 0.24]), (True, [0, 0, -12 / 49, 12 / 49])]
)
def test_gradient_of_the_top_weight(inputs, renormalize, expected):
    logits = inputs.tensor([[log(n) for n in (1, 2, 3, 4)]]).requires_grad_()
    gate(logits, 2, renormalize=renormalize).weights[0, 0].backward()
    assert_near(logits.grad, [expected])


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("value", [-120.0, -1e4])
def test_renormalizing_scores_that_underflow_stays_finite(inputs, scoring, value):
    logits = inputs.tensor([[value] * 4]).requires_grad_()
    weights, _ = gate(logits, 2, scoring=scoring, renormalize=True)
    weights[0, 0].backward()
    assert weights.isfinite().all() and logits.grad.isfinite().all()


@each_dtype
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_gate(inputs, dtype, scoring, renormalize):
    options = {"scoring": scoring, "renormalize": renormalize, "scale": 2.5, "mask": inputs.flags(7, share=0.8)}
    logits = inputs.normal(7, 37, dtype=dtype)
    assert_gradients(inputs, lambda x: gate(x, 6, **options)[0], lambda x: formulas.gate(x, 6, **options)[0], logits)


@each_dtype
def test_route_with_bias_and_groups(inputs, dtype):
    bias = inputs.normal(24, spread=0.2).requires_grad_()
    options = {"scoring": "sigmoid", "renormalize": True, "bias": bias, "groups": Groups(4, 2, 2)}
    logits = inputs.normal(7, 24, dtype=dtype)
    assert_gradients(inputs, lambda x: route(x, 6, **options)[0], lambda x: formulas.gate(x, 6, **options)[0], logits)
    assert not gate(logits, 6, **options).weights.requires_grad


def test_replay_with_repeated_and_unknown_ids(inputs):
    options = {"expert_ids": inputs.tensor([[1, 1, 4, 0], [5, 2, -1, 3], [-1, 9, 5, -3]])}
    logits = inputs.normal(3, 5)
    assert_gradients(inputs, lambda x: gate(x, 4, **options)[0], lambda x: formulas.gate(x, 4, **options)[0], logits)


@each_dtype
def test_cann_gate_gives_finished_tokens_their_gradient(inputs, dtype):
    finished = inputs.flags(2, 5)

    def call(x):
        return moeroute.moe_gating_top_k_softmax(x, finished, 6)[0]

    assert_gradients(inputs, call, lambda x: formulas.gate(x, 6).weights, inputs.normal(2, 5, 13, dtype=dtype))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_masked_nan_gets_zero_gradient(inputs, scoring):
    logits = inputs.tensor([[nan] * 3, [1.0, 2, 3]]).requires_grad_()
    gate(logits, 2, scoring=scoring, renormalize=True, mask=inputs.tensor([False, True])).weights[:, 0].sum().backward()
    assert logits.grad[0].tolist() == [0, 0, 0] and logits.grad[1, 2] > 0


@each_dtype
def test_permute_and_unpermute(inputs, dtype):
    plan = make_plan(inputs.integers(-1, 6, 7, 5), 6, capacity=5, align=2)
    tokens, rows = (inputs.normal(count, 83, dtype=dtype) for count in (7, plan.row_to_slot.shape[0]))
    assert_gradients(inputs, lambda x: permute(x, plan), lambda x: formulas.permute(x, plan.row_to_slot, 5), tokens)
    for weights in (inputs.normal(7, 5), inputs.normal(7, 5, dtype=dtype), None):
        assert_gradients(
            inputs,
            lambda x, w=None: unpermute(x, plan, w),
            lambda x, w=None: formulas.unpermute(x, plan.slot_to_row, w),
            *([rows] if weights is None else [rows, weights]),
        )


@each_dtype
def test_cann_permute_and_unpermute(inputs, dtype):
    ids, indices = inputs.integers(0, 6, 7, 5), inputs.integers(-1, 14, 35)
    source = ids.flatten().argsort(stable=True)[3:20] // 5
    assert_gradients(
        inputs,
        lambda x: moeroute.moe_token_permute_with_ep(x, ids, (3, 20))[0],
        lambda x: x[source],
        inputs.normal(7, 83, dtype=dtype),
    )
    assert_gradients(
        inputs,
        lambda x, p: moeroute.moe_token_unpermute_with_ep(x, indices, p, 5, (2, 12)),
        lambda x, p: formulas.unpermute(x, indices.view(7, 5), p, (2, 12)),
        inputs.normal(12, 83, dtype=dtype),
        inputs.normal(7, 5, dtype=dtype),
    )


def test_repeated_indices_add_up_and_a_zero_weight_has_its_true_derivative(inputs):
    rows, probs = inputs.tensor([[7.0], [4]]).requires_grad_(), inputs.tensor([[2.0], [3], [0], [1]]).requires_grad_()
    moeroute.moe_token_unpermute_with_ep(rows, inputs.tensor([0, 0, 1, 2]), probs, 1, (0, 2)).sum().backward()
    assert rows.grad.tolist() == [[5], [0]]
    assert probs.grad.tolist() == [[7], [7], [4], [0]]


@pytest.mark.parametrize("count", [0, 7])
def test_the_sum_of_a_whole_step(inputs, count):
    logits, tokens = inputs.normal(count, 13).requires_grad_(), inputs.normal(count, 19).requires_grad_()
    weights, _, plan = route(logits, 4)
    found = torch.autograd.grad(unpermute(permute(tokens, plan), plan, weights).sum(), (logits, tokens))
    exact = (tokens.double() * formulas.gate(logits, 4).weights.sum(1, keepdim=True)).sum()
    torch.testing.assert_close(found, torch.autograd.grad(exact, (logits, tokens)))


def test_unpermute_keeps_its_rows_only_when_the_weights_learn(inputs):
    plan, rows = make_plan(inputs.integers(0, 5, 7, 2), 5), inputs.normal(14, 19).requires_grad_()
    for learning in (False, True):
        result = unpermute(rows, plan, inputs.normal(7, 2).requires_grad_(learning))
        assert any(x is not None and x.shape == rows.shape for x in result.grad_fn.saved_tensors) == learning


def test_backward_uses_the_back_end_of_its_forward(inputs, backend, monkeypatch):
    logits = inputs.normal(3, 5).requires_grad_()
    loss = gate(logits, 2).weights.sum()
    monkeypatch.setattr(load(backend), "gate_backward", lambda *metas: lambda *tensors: tensors[-1].fill_(42))
    with guard_outputs(), moeroute.use_backend("cpu" if backend == "reference" else "reference"):
        loss.backward()
    assert (logits.grad == 42).all()


def test_second_derivatives_are_right_or_raise(inputs):
    plan, x = make_plan(inputs.integers(0, 3, 4, 2), 3), inputs.normal(4, 5).requires_grad_()
    for result in (gate(x, 2).weights, unpermute(x.repeat(2, 1), plan, x[:, :2]), permute(x, plan)):
        (first,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no derivative"):
            torch.autograd.grad(first.square().sum(), x, create_graph=True)[0].square().sum().backward()


def test_forward_mode_is_refused_rather_than_dropped(inputs):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gate(torch.autograd.forward_ad.make_dual(inputs.normal(3, 5), inputs.normal(3, 5)), 2)


def test_a_nan_weight_of_any_payload_gives_nan_gradients(inputs):
    plan, rows = make_plan(inputs.integers(0, 3, 2, 2), 3), inputs.normal(4, 300, dtype=torch.bfloat16).requires_grad_()
    weights = inputs.tensor([[0x7FFFFFFF, -1], [0x7F800001, 0x7FFF8000]], torch.int32).view(torch.float32)
    result = unpermute(rows, plan, weights)
    assert result.isnan().all() and torch.autograd.grad(result, rows, torch.ones_like(result))[0].isnan().all()
