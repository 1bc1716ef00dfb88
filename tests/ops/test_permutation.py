"""Permute and unpermute, on every back end."""

from math import inf, nan

import pytest
import torch

from moeroute import Plan, make_plan, permute, unpermute
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge_unpermute
from support import LAYOUTS, assert_same_bits, each_dtype, each_layout

pytestmark = pytest.mark.usefixtures("guarded")


def in_slot_order(inputs, count, k):
    return make_plan(inputs.integers(0, 1, count, k), 1)


@pytest.mark.parametrize(("local", "expected"), [(range(2, 4), [0.5, 5, 0]), (range(2), [0.5, 0, 50])])
def test_only_local_experts_do_work(inputs, local, expected):
    plan = make_plan(inputs.tensor([[0, 2], [-1, 3], [1, -1]]), 4, local_experts=local)
    rows = permute(inputs.tensor([[1.0], [10], [100]]), plan)
    assert unpermute(rows, plan, inputs.tensor([[0.5, 0.5]] * 3)).flatten().tolist() == expected


@pytest.mark.parametrize(("capacity", "expected"), [(0, [0, 0, 0, 0]), (2, [1, 2, 0, 0]), (9, [1, 2, 3, 4])])
def test_tokens_over_capacity_give_zero(inputs, capacity, expected):
    plan = make_plan(inputs.tensor([[0]] * 4), 2, capacity=capacity)
    assert plan.counts.tolist() == [min(capacity, 4), 0]
    assert unpermute(permute(inputs.tensor([[1.0], [2], [3], [4]]), plan), plan).flatten().tolist() == expected


def test_nan_in_unused_rows_reaches_nothing(inputs):
    plan = make_plan(inputs.integers(-1, 6, 7, 3), 5, local_experts=range(1, 4), align=4)
    unused = plan.row_to_slot < 0
    tokens, weights = inputs.normal(7, 19).requires_grad_(), inputs.normal(7, 3).requires_grad_()
    rows = inputs.normal(unused.shape[0], 19).masked_fill(unused[:, None], nan).requires_grad_()
    result = unpermute(rows, plan, weights)
    result.sum().backward()
    permute(tokens, plan).backward(rows.detach())
    assert all(x.isfinite().all() for x in (result, tokens.grad, rows.grad, weights.grad))
    assert unused.any() and (rows.grad[unused] == 0).all()
    assert (weights.grad[plan.slot_to_row < 0] == 0).all()


def test_a_row_of_weight_zero_is_not_read(inputs):
    rows, weights = inputs.tensor([[nan], [3], [inf]]), inputs.tensor([[0, 2, -0.0]])
    assert unpermute(rows, in_slot_order(inputs, 1, 3), weights).tolist() == [[6]]


@pytest.mark.parametrize("count", [1, 33, 4097])
def test_sums_run_in_slot_order_in_any_batch(inputs, interpreted, count):
    count = min(count, 129) if interpreted else count
    rows = inputs.tensor([[2.0**24], [1], [-(2.0**24)]]).repeat(count, 17)
    assert (unpermute(rows, in_slot_order(inputs, count, 3), rows.new_ones(count, 3)) == 0).all()


def test_bfloat16_is_summed_in_float32(inputs):
    rows = inputs.tensor([[256], [1], [1], [1], [1]], torch.bfloat16)
    assert unpermute(rows, in_slot_order(inputs, 1, 5)).tolist() == [[260]]


@each_dtype
def test_any_hidden_size(inputs, interpreted, dtype):
    plan, weights = make_plan(inputs.integers(-1, 5, 3, 3), 5), inputs.normal(3, 3)
    for hidden in (0, 1, 15, 16, 17, 63, 65, 257, 2880, *(() if interpreted else (7168, 70_001))):
        tokens, rows = inputs.normal(3, hidden, dtype=dtype), inputs.normal(9, hidden, dtype=dtype)
        assert_same_bits(permute(tokens, plan), formulas.permute(tokens, plan.row_to_slot, 3))
        for factors in (weights, weights.to(dtype), None):
            result = unpermute(rows, plan, factors)
            assert result.dtype == dtype and judge_unpermute(result, rows, plan.slot_to_row, factors).passed


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.float8_e4m3fn, torch.int16, torch.int64, torch.float64, torch.complex128], ids=str
)
def test_permute_copies_the_bits_of_any_type(inputs, dtype):
    plan = make_plan(inputs.integers(-1, 5, 7, 3), 5, align=2)
    raw = inputs.integers(0, 256, 7, 19 * dtype.itemsize, dtype=torch.uint8)
    assert_same_bits(permute(raw.view(dtype), plan), formulas.permute(raw, plan.row_to_slot, 3).view(dtype))


def test_unpermute_in_float64(inputs):
    rows, weights = inputs.tensor([[1], [2.0**-40]], torch.float64), inputs.tensor([[1, 3]], torch.float64)
    assert unpermute(rows, in_slot_order(inputs, 1, 2), weights).tolist() == [[1 + 3 * 2.0**-40]]


@pytest.mark.parametrize("local", [range(1, 3), range(0)])
def test_without_zero_tail_padding_is_zeroed_and_the_tail_is_untouched(inputs, local):
    plan = make_plan(inputs.integers(0, 8, 9, 2), 8, local_experts=local, align=4)
    tokens, used = inputs.normal(9, 5), plan.trim().row_to_slot.shape[0]
    out = permute(tokens, plan, zero_tail=False, out=tokens.new_full((plan.row_to_slot.shape[0], 5), 7))
    assert_same_bits(out[:used], formulas.permute(tokens, plan.row_to_slot[:used], 2))
    assert used < out.shape[0] and (out[used:] == 7).all()


@each_dtype
def test_out_is_filled_and_returned_and_its_neighbours_are_kept(inputs, dtype):
    plan = make_plan(inputs.integers(-1, 5, 7, 3), 5)
    tokens, rows = inputs.normal(7, 67, dtype=dtype), inputs.normal(21, 67, dtype=dtype)
    for call, source in ((permute, tokens), (unpermute, rows)):
        expected = call(source, plan)
        buffer = expected.new_full((expected.numel() + 65,), nan)
        out = buffer[1:-64].view(expected.shape)
        assert call(source, plan, out=out) is out
        assert_same_bits(out, expected)
        assert buffer[0].isnan() and buffer[-64:].isnan().all()


def test_autograd_notices_that_out_was_overwritten(inputs):
    out, factor = inputs.normal(2, 3), inputs.normal(2, 3).requires_grad_()
    loss = (out * factor).sum()
    unpermute(inputs.normal(4, 3), in_slot_order(inputs, 2, 2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_layout
def test_strides_change_nothing(inputs, layout):
    plan = make_plan(inputs.integers(-1, 5, 7, 3), 5)
    strided = Plan(*map(LAYOUTS["every_other_row"], plan))
    tokens, rows = (layout(inputs.normal(count, 35, dtype=torch.bfloat16)) for count in (7, 21))
    weights = layout(inputs.normal(7, 3))
    assert_same_bits(permute(tokens, strided), permute(tokens.contiguous(), plan))
    assert_same_bits(unpermute(rows, strided, weights), unpermute(rows.contiguous(), plan, weights.contiguous()))


def assert_last_rows_are_right(inputs, count, hidden):
    plan = make_plan(torch.arange(8, device=inputs.device).expand(count, 8), 8)
    tokens = torch.zeros(count, hidden, dtype=torch.bfloat16, device=inputs.device)
    tokens[-2:] = last = inputs.integers(1, 9, 2, hidden, dtype=torch.bfloat16)
    weights = tokens.new_full((count, 8), 0.5, dtype=torch.float32).requires_grad_()
    rows = permute(tokens.requires_grad_(), plan)
    assert torch.equal(rows[-2:], last)
    result = unpermute(rows, plan, weights)
    assert torch.equal(result[-2:], 4 * last)
    result.backward(tokens.detach())
    assert torch.equal(tokens.grad[-2:], 4 * last) and not tokens.grad[:-2].any()
    assert torch.equal(weights.grad[-2:], last.float().square().sum(1, keepdim=True).expand(2, 8))


def test_more_tokens_than_sixteen_bits_count(inputs, interpreted):
    assert_last_rows_are_right(inputs, 70 if interpreted else 70_000, 1)


@pytest.mark.slow
def test_offsets_beyond_32_bits(inputs, backend, interpreted):
    if interpreted or backend == "reference":
        pytest.skip("the interpreter would take days, and the reference's float64 gradients 50 GB")
    assert_last_rows_are_right(inputs, 65_537, 4096)
