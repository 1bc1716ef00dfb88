"""A call that is prepared skips its checks of types and its dispatch. It must still behave as the first did."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import moeroute
import moeroute.ascend as torch_npu
from moeroute import ArgumentError, Groups
from moeroute.backends import reference
from moeroute.runtime import cache
from moeroute.runtime.metadata import Rows
from support import LAYOUTS, allocating_with, assert_same_bits
from support.everything import everything, training_step


@pytest.fixture(autouse=True)
def nothing_prepared():
    cache.forget()


def repeat(call):
    return [call() for _ in range(3)][-1]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_result_does_not_depend_on_earlier_calls(layout):
    expected = everything(1, 6, layout), training_step(1)
    for earlier_layout in LAYOUTS.values():
        cache.forget()
        earlier = everything(0, 10, earlier_layout), training_step(0, 30)
        actual = everything(1, 6, layout), training_step(1)
        assert_same_bits(actual, expected)
        assert [type(item) for item in actual[0]] == [type(item) for item in earlier[0]]


@pytest.mark.parametrize("layout", ["contiguous", "narrowed", "transposed"])
def test_a_new_number_of_tokens_prepares_nothing(layout):
    for count in 6, 30:  # In the first, some of the transposed tensors are square.
        everything(0, count, LAYOUTS[layout]), training_step(0, count)
    with mock.patch.object(cache, "describe", side_effect=AssertionError("prepared again")):
        for count in 4, 14, 2000:
            assert everything(0, count, LAYOUTS[layout])[0].shape == (count, 2)
            assert training_step(0, count)[1][0].shape == (count, 20)


def test_what_prepares_a_call_can_reach_neither_values_nor_the_number_of_tokens():
    for misuse in (lambda x: x.shape[0] == 1, lambda x: x.shape[0] * 2, lambda x: x.shape[0] < 9, lambda x: x.mul_(2)):

        def prepare(options, x: Rows, misuse=misuse):
            misuse(x)

        with pytest.raises((TypeError, AttributeError)):
            cache.prepared(prepare)((), torch.ones(1, 3))


def test_every_tensor_is_freed_when_its_last_reference_goes():
    made = []

    def empty(device, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        made.append(weakref.ref(tensor))
        return tensor

    gc.disable()
    try:
        with allocating_with(empty):
            for count in 6, 6, 8:
                everything(0, count), training_step(0, count)
                assert made and not [tensor for tensor in made if tensor() is not None]
            logits = torch.randn(3, 11)
            moeroute.gate(logits, 2)
            logits = weakref.ref(logits)
            assert logits() is None
    finally:
        gc.enable()


def test_the_cache_is_bounded():
    for width in range(1, 3 * cache._MOST_KINDS):
        moeroute.gate(torch.ones(1, width), 1)
    for scale in range(cache._MOST_KEYS + 5):
        moeroute.gate(torch.ones(1, 2), 1, scale=scale)
        assert all(len(table) <= cache._MOST_KEYS for table in cache._tables)
    assert all(
        len(form[-1]) <= cache._MOST_KINDS for table in cache._tables for forms in table.values() for form in forms
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_out_is_written_every_time_on_every_back_end(inputs, dtype):
    plan = moeroute.make_plan(inputs.integers(0, 4, 3, 2), 4)
    for _ in range(10):
        tokens, rows, back, ranged = (inputs.normal(count, 8, dtype=dtype) for count in (3, 6, 3, 3))
        moeroute.unpermute(moeroute.permute(tokens, plan, out=rows), plan, out=back)
        moeroute.moe_token_unpermute_with_ep(rows, plan.slot_to_row.flatten(), None, 2, (0, 6), out=ranged)
        assert_same_bits((back, ranged), (2 * tokens, 2 * tokens))


def test_a_tensor_passed_twice_is_not_confused_with_itself():
    rows, other, index = torch.randn(3, 4), torch.randn(3, 4), torch.arange(3)
    repeat(lambda: torch_npu.npu_moe_finalize_routing(rows, rows[:], None, None, None, index, None, 2))
    assert_same_bits(torch_npu.npu_moe_finalize_routing(rows, other, None, None, None, index, None, 2), rows + other)


@pytest.mark.parametrize(
    ("valid", "equal"),
    [
        ({"k": 1}, {"k": True}),
        ({"k": 1}, {"k": 1.0}),
        ({"scale": 1}, {"scale": True}),
        ({"renormalize": True}, {"renormalize": 1.0}),
        ({"groups": Groups(4, 2, 1)}, {"groups": Groups(4.0, 2, 1)}),
        ({"groups": Groups(4, 2, 1)}, {"groups": Groups(4, 2, True)}),
        ({"local_experts": range(2, 3)}, {"local_experts": range(2, 3, 5)}),
        ({"local_experts": range(0)}, {"local_experts": range(9, 9)}),
        ({"capacity": 2}, {"capacity": 2.0}),
        ({"align": 1}, {"align": True}),
    ],
)
def test_an_option_that_only_equals_a_valid_one_is_still_refused(valid, equal):
    logits = torch.randn(4, 8)
    repeat(lambda: moeroute.route(logits, **{"k": 2} | valid))
    with pytest.raises(ArgumentError):
        moeroute.route(logits, **{"k": 2} | equal)


def test_the_two_zeros_are_different_scales():
    signs = [moeroute.gate(torch.ones(1, 2), 1, scale=scale).weights.signbit().item() for scale in (0.0, -0.0, 0.0)]
    assert signs == [False, True, False]


def test_autograd_is_never_skipped():
    logits = torch.randn(4, 8, requires_grad=True)
    repeat(lambda: moeroute.gate(logits.detach(), 2))
    with torch.no_grad():
        repeat(lambda: moeroute.gate(logits, 2))
    assert all(moeroute.gate(logits, 2).weights.requires_grad for _ in range(3))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        moeroute.gate(forward_ad.make_dual(logits.detach(), torch.ones(4, 8)), 2)


def test_autograd_notices_a_write_to_out():
    plan, rows, out = moeroute.make_plan(torch.arange(4)[:, None], 4), torch.randn(4, 3), torch.empty(4, 3)
    repeat(lambda: moeroute.unpermute(rows, plan, out=out))
    loss = (out * torch.ones(3, requires_grad=True)).sum()
    moeroute.unpermute(rows, plan, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_forced_back_end_and_inference_mode_are_never_skipped():
    logits = torch.randn(4, 8)
    repeat(lambda: moeroute.gate(logits, 2))
    with moeroute.use_backend("reference"), mock.patch.object(reference, "gate") as prepare:
        repeat(lambda: moeroute.gate(logits, 2))
    cache.forget()
    assert (prepare.call_count, prepare.return_value.call_count) == (1, 3)
    with torch.inference_mode():
        assert repeat(lambda: moeroute.gate(logits, 2)).weights.is_inference()
    assert not moeroute.gate(logits, 2).weights.is_inference()


def test_a_compiled_call_follows_a_forced_back_end():
    torch.compiler.reset()
    logits, compiled = torch.randn(4, 8), torch.compile(moeroute.gate, fullgraph=True, backend="eager")
    compiled(logits, 2)
    with moeroute.use_backend("reference"), mock.patch.object(reference, "gate", wraps=reference.gate) as prepare:
        compiled(logits, 2)
    assert prepare.call_count == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_is_refused_after_dense_ones():
    x = torch.randn(5, 8)
    nested, (weights, _, plan) = torch.nested.nested_tensor([x, x[:2]]), moeroute.route(x, 1)
    moeroute.unpermute(x, plan, weights)
    for call in lambda: moeroute.route(nested, 1), lambda: moeroute.unpermute(x, plan, nested):
        with pytest.raises(ArgumentError, match="dense tensor, but was a nested one"):
            call()
