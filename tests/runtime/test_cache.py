"""A call that repeats skips validation and dispatch. It must still behave in every way as the first one did."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import moeroute
import moeroute.ascend as torch_npu
from moeroute import ArgumentError
from moeroute.backends import cpu
from moeroute.ops.projection import router_logits
from moeroute.runtime import shortcut
from support import LAYOUTS, Inputs, assert_same_bits


@pytest.fixture(autouse=True)
def fresh_tables():
    shortcut.forget()


def repeat(call):
    return [call() for _ in range(10)][-1]


def everything(seed, layout=lambda x: x):
    inputs = Inputs("cpu", seed)
    logits, tokens, bias = (layout(inputs.normal(*shape)) for shape in [(6, 8), (6, 20), (8,)])
    weights, ids, plan = moeroute.route(logits, 2, capacity=2, align=2)
    rows = moeroute.permute(tokens, plan)
    probs, choice, _ = moeroute.moe_gating_top_k_softmax(logits, inputs.flags(6), 2)
    part, positions = moeroute.moe_token_permute_with_ep(tokens, choice, (2, 9))
    return (
        *(weights, ids, plan, rows, part, positions),
        moeroute.gate(logits.unflatten(0, (2, 3)), 2, scoring="sigmoid", bias=bias, mask=inputs.flags(2, 3)),
        moeroute.make_plan(layout(ids), 8, local_experts=range(2, 7)),
        moeroute.expert_load(ids, 8),
        moeroute.unpermute(layout(rows), plan, weights, out=torch.empty(6, 20)),
        moeroute.moe_token_unpermute_with_ep(part, positions, probs, 2, (2, 9)),
        torch_npu.npu_moe_token_permute(tokens, ids, 7),
        torch_npu.npu_moe_compute_expert_tokens(ids, 8),
        (moeroute.z_loss(logits), moeroute.load_balancing_loss(logits, ids)),
        router_logits(tokens, inputs.normal(8, 20)),
        moeroute.apply_experts(
            tokens.bfloat16(), ids, weights, *(inputs.normal(8, 20, n).bfloat16() for n in (20, 10))
        ),
        torch_npu.npu_moe_finalize_routing(part, tokens, None, None, probs, positions, None, 2),
    )


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("recorded_alike", [True, False])
def test_new_values_give_new_results(layout, recorded_alike):
    expected = everything(1, layout)
    earlier = repeat(lambda: everything(0, layout) if recorded_alike else everything(0))
    actual = everything(1, layout)
    assert_same_bits(actual, expected)
    assert [type(item) for item in actual] == [type(item) for item in expected]
    assert not torch.equal(earlier[3], actual[3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_out_is_written_every_time_on_every_back_end(inputs, dtype):
    plan = moeroute.make_plan(inputs.integers(0, 4, 3, 2), 4)
    for _ in range(10):
        tokens, rows, back, ranged = (inputs.normal(count, 8, dtype=dtype) for count in (3, 6, 3, 3))
        moeroute.unpermute(moeroute.permute(tokens, plan, out=rows), plan, out=back)
        moeroute.moe_token_unpermute_with_ep(rows, plan.slot_to_row.flatten(), None, 2, (0, 6), out=ranged)
        assert_same_bits((back, ranged), (2 * tokens, 2 * tokens))


def test_a_repeated_call_skips_the_back_end():
    repeat(lambda: everything(0))
    with mock.patch.object(cpu, "empty", side_effect=AssertionError("took the long way")):
        assert_same_bits(everything(0), everything(0))


@pytest.mark.parametrize("width", [16, 2048], ids=["small", "huge pages"])
def test_a_training_step_follows_new_values(width):
    layer = moeroute.MoE(128, width, 4, 2, renormalize=True, capacity_factor=1.0)

    def step(seed):
        x = Inputs("cpu", seed).normal(9, 128).requires_grad_()
        output, (logits, _, ids) = layer(x, return_routing=True)
        loss = output.square().sum() + moeroute.load_balancing_loss(logits, ids) + moeroute.z_loss(logits)
        return loss, torch.autograd.grad(loss, (x, *layer.parameters()))

    expected = [step(seed) for seed in (1, 2) if not shortcut.forget()]
    repeat(lambda: step(0))
    assert_same_bits([step(1), step(2)], expected)


def test_a_tensor_passed_twice_is_not_confused_with_itself():
    rows, other, index = torch.randn(3, 4), torch.randn(3, 4), torch.arange(3)
    repeat(lambda: torch_npu.npu_moe_finalize_routing(rows, rows[:], None, None, None, index, None, 2))
    assert_same_bits(torch_npu.npu_moe_finalize_routing(rows, other, None, None, None, index, None, 2), rows + other)


def test_bad_arguments_are_still_refused():
    logits, plan, rows = torch.randn(4, 8), moeroute.make_plan(torch.arange(4)[:, None], 4), torch.randn(6, 3)
    repeat(lambda: (moeroute.gate(logits, 1), moeroute.unpermute(rows[:4], plan, out=torch.empty(4, 3))))
    for call in (
        lambda: moeroute.gate(logits, True),
        lambda: moeroute.gate(logits, 1.0),
        lambda: moeroute.unpermute(rows[:4], tuple(plan), out=torch.empty(4, 3)),
        lambda: moeroute.unpermute(rows[:4], plan, out=torch.empty(3, 3)),
        lambda: moeroute.unpermute(rows[:4], plan, out=rows[2:]),
    ):
        with pytest.raises(ArgumentError):
            call()


def test_autograd_is_never_skipped():
    logits = torch.randn(4, 8, requires_grad=True)
    repeat(lambda: moeroute.gate(logits.detach(), 2))
    with torch.no_grad():
        repeat(lambda: moeroute.gate(logits, 2))
    assert all(moeroute.gate(logits, 2).weights.requires_grad for _ in range(20))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        moeroute.gate(forward_ad.make_dual(logits.detach(), torch.ones(4, 8)), 2)


def test_autograd_notices_a_write_to_out():
    plan, rows, out = moeroute.make_plan(torch.arange(4)[:, None], 4), torch.randn(4, 3), torch.empty(4, 3)
    repeat(lambda: moeroute.unpermute(rows, plan, out=out))
    loss = (out * torch.ones(3, requires_grad=True)).sum()
    moeroute.unpermute(rows, plan, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_modes_and_forced_back_ends_are_never_skipped():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    logits, seen = torch.randn(4, 8), []
    repeat(lambda: moeroute.gate(logits, 2))
    with Watch():
        repeat(lambda: moeroute.gate(logits, 2))
    assert seen == [torch.ops.moeroute.gate.default] * 10
    with moeroute.use_backend("reference"), mock.patch("moeroute.backends.reference.gate") as reference_gate:
        repeat(lambda: moeroute.gate(logits, 2))
    assert reference_gate.call_count == 10
    with torch.inference_mode():
        assert repeat(lambda: moeroute.gate(logits, 2)).weights.is_inference()
    assert not moeroute.gate(logits, 2).weights.is_inference()
