"""Load balancing, on every back end."""

from math import log, nan

import pytest
import torch

from moeroute import ArgumentError, expert_load, gate, load_balancing_loss, update_selection_bias, z_loss
from moeroute.backends.protocol import SCORINGS
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge, judge_by_row
from support import assert_near, each_dtype

pytestmark = pytest.mark.usefixtures("guarded")


def test_load_counts_only_real_experts(inputs):
    load = expert_load(inputs.tensor([[[0, 3], [3, 3]], [[-1, 4], [2**32 + 1, 0]]]), 4)
    assert load.tolist() == [2, 0, 0, 3] and load.dtype == torch.int32


def test_the_loss_is_one_when_balanced_and_the_number_of_experts_when_collapsed(inputs):
    assert_near(load_balancing_loss(inputs.normal(4, 4), inputs.tensor([[0], [1], [2], [3]])), 1)
    assert_near(load_balancing_loss(inputs.tensor([[50.0, 0, 0, 0]] * 3), inputs.tensor([[0]] * 3)), 4)


def test_z_loss_of_equal_logits(inputs):
    assert_near(z_loss(inputs.tensor([[0.0] * 4] * 2)), log(4) ** 2)


@each_dtype
@pytest.mark.parametrize("scoring", SCORINGS)
def test_losses_and_their_gradients_leave_out_padding(inputs, dtype, scoring):
    mask = inputs.flags(2, 9, share=0.6)
    logits = inputs.normal(2, 9, 13, dtype=dtype).masked_fill(~mask[..., None], nan).requires_grad_()
    _, ids = gate(logits, 2, mask=mask)
    for actual, exact in (
        (load_balancing_loss(logits, ids, scoring=scoring), formulas.load_balancing_loss(logits, ids, scoring=scoring)),
        (z_loss(logits, mask), formulas.z_loss(logits, mask)),
    ):
        assert actual.dtype == torch.float32 and judge(actual, exact).passed
        (found,), (wanted,) = (torch.autograd.grad(loss, logits, retain_graph=True) for loss in (actual, exact))
        assert judge_by_row(found, wanted.double()).passed and not found[~mask].any()


def test_sequences_that_each_keep_to_one_expert_are_balanced_only_together(inputs):
    logits, ids = inputs.tensor([[[50.0, 0]] * 3, [[0, 50.0]] * 3]), inputs.tensor([[[0]] * 3, [[1]] * 3])
    assert_near(load_balancing_loss(logits, ids), 1)
    assert_near(load_balancing_loss(logits, ids, per_sequence=True), 2)


@pytest.mark.parametrize("leading", [(9,), (3, 70), (2, 9, 2)])
def test_the_loss_per_sequence_leaves_out_padding_and_empty_sequences(inputs, leading):
    mask = inputs.flags(*leading, share=0.6)
    mask[0] = False
    logits = inputs.normal(*leading, 13).masked_fill(~mask[..., None], nan).requires_grad_()
    ids = inputs.integers(0, 14, *leading, 2).masked_fill(~mask[..., None], -1)
    actual, exact = (
        loss(logits, ids, scoring="sigmoid", per_sequence=True)
        for loss in (load_balancing_loss, formulas.load_balancing_loss)
    )
    (found,), (wanted,) = (torch.autograd.grad(loss, logits) for loss in (actual, exact))
    assert judge(actual, exact).passed and judge_by_row(found, wanted.double()).passed and not found[~mask].any()


@pytest.mark.parametrize("leading", [(0, 3), (3, 0)])
def test_no_sequences_or_only_empty_ones(inputs, leading):
    logits = inputs.normal(*leading, 5).requires_grad_()
    loss = load_balancing_loss(logits, inputs.integers(0, 5, *leading, 2), per_sequence=True)
    assert loss == 0 and torch.autograd.grad(loss, logits)[0].shape == logits.shape


def test_a_sequence_needs_an_axis(inputs):
    with pytest.raises(ArgumentError, match=r"^logits must be .* with per_sequence"):
        load_balancing_loss(inputs.normal(5), inputs.tensor([1]), per_sequence=True)


@pytest.mark.parametrize("count", [0, 3])
def test_no_real_token_gives_zero_loss_that_stays_in_autograd(inputs, count):
    logits, mask = inputs.normal(count, 5).requires_grad_(), inputs.flags(count, share=0)
    loss = load_balancing_loss(logits, gate(logits, 2, mask=mask).expert_ids) + z_loss(logits, mask)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@pytest.mark.parametrize("base", [0, 2**30])
def test_the_bias_moves_towards_the_mean_load(inputs, base):
    bias = torch.nn.Parameter(inputs.tensor([1.0, 1, 1]))
    update_selection_bias(bias, inputs.tensor([base, base + 1, base + 2], torch.int32), 0.25)
    assert bias.tolist() == [1.25, 1, 0.75]


@pytest.mark.parametrize("experts", [0, 1, 7, 700])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_the_bias_follows_a_load_of_any_type_and_stride(inputs, dtype, experts):
    bias, load = inputs.normal(experts), inputs.integers(0, 9, experts, 2).to(dtype)[:, 0]
    exact = bias + 0.25 * (load.double().sum() - experts * load.double()).sign().float()
    update_selection_bias(bias, load.requires_grad_(dtype.is_floating_point), 0.25)
    assert torch.equal(bias, exact) and not bias.requires_grad


def test_a_load_that_is_not_a_number_moves_nothing(inputs):
    bias = inputs.tensor([1.0, 2.0])
    update_selection_bias(bias, inputs.tensor([nan, 1.0]), 0.25)
    assert bias.tolist() == [1, 2]
