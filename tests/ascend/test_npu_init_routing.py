"""`npu_moe_init_routing_v2`, against its definition in plain Python."""

import pytest
import torch

from moeroute import ArgumentError
from moeroute.ascend import npu_moe_init_routing_v2 as init_routing
from support import assert_same_bits, each_dtype
from support.functions import assert_close, assert_same_function, leaves

pytestmark = pytest.mark.usefixtures("guarded")


def sorted_slots(ids, start, end):
    """All the slots in order, and how many are live."""
    flat = ids.flatten().tolist()
    order = sorted(range(len(flat)), key=lambda slot: flat[slot] if flat[slot] >= start else 2**63)
    return order, sum(start <= expert < end for expert in flat)


def by_row(values, order, live, k):
    rows = values[[slot // k for slot in order]]
    return torch.cat([rows[:live], torch.zeros_like(rows[live:])])


@pytest.mark.parametrize("active_num", [-1, 0, 4, 99])
@pytest.mark.parametrize(
    ("options", "start", "end"),
    [({}, 0, 2**63), ({"expert_num": 6}, 0, 6), ({"expert_num": 6, "active_expert_range": [2, 5]}, 2, 5)],
)
def test_rows_indices_and_scales(inputs, options, start, end, active_num):
    (x, scale), wide = leaves(inputs.normal(9, 5), inputs.normal(9))
    ids = inputs.integers(-2, 8, 9, 2)
    order, live = sorted_slots(ids, start, end)
    kept = slice(active_num if active_num > 0 else None)
    rows, row_idx, counts, row_scale = init_routing(x, ids, scale=scale, active_num=active_num, **options)
    assert_same_function(rows, [x], by_row(wide[0], order, live, 2)[kept], wide[:1])
    assert_same_function(row_scale, [scale], by_row(wide[1], order, live, 2)[kept], wide[1:])
    positions = [order.index(slot) if slot in order[:live] else -1 for slot in range(18)]
    assert_same_bits((row_idx, counts), (inputs.tensor(positions, torch.int32), inputs.tensor([], torch.int64)))
    assert_same_bits(init_routing(x, ids, row_idx_type=1, **options)[1], inputs.tensor(order, torch.int32))


@pytest.mark.parametrize(
    ("count_type", "expected"), [(0, [2, 2, 3]), (1, [2, 0, 1]), (2, [[1, 2], [3, 1], [0, 0], [0, 0], [0, 0]])]
)
def test_counts_are_those_of_the_range(inputs, count_type, expected):
    options = {"expert_num": 5, "active_expert_range": [1, 4], "expert_tokens_num_type": count_type}
    ids = inputs.tensor([[3, 1], [0, 4], [1, 0]])
    counts = init_routing(inputs.normal(3, 5), ids, expert_tokens_num_flag=True, **options)[2]
    assert_same_bits(counts, inputs.tensor(expected))


def test_dropping_and_padding_copies_any_type_and_counts_before_dropping(inputs):
    x, ids = inputs.tensor([[1], [2], [3]], torch.int32), inputs.tensor([[2, 0], [2, 3], [2, -1]])
    options = {"expert_num": 3, "expert_capacity": 2, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, row_idx, counts, _ = init_routing(x, ids, drop_pad_mode=1, **options)
    assert_same_bits(rows, inputs.tensor([[[1], [0]], [[0], [0]], [[1], [2]]], torch.int32))
    assert (row_idx.tolist(), counts.tolist()) == ([4, 0, 5, -1, -1, -1], [1, 0, 3])


def test_static_rounding_is_to_even_and_saturates(inputs):
    x, ids = inputs.tensor([[0, 0.5, 1, -99, 99], [1, 1, 1, 1, 1]], torch.bfloat16), inputs.tensor([[0], [7]])
    factors = {"scale": inputs.tensor([2.0]), "offset": inputs.tensor([0.5])}
    rows, *_ = init_routing(x, ids, expert_num=2, quant_mode=0, **factors)
    assert_same_bits(rows, inputs.tensor([[0, 2, 2, -128, 127], [0] * 5], torch.int8))


@pytest.mark.parametrize("scale_rows", [0, 1, 3])
def test_dynamic_rounding(inputs, scale_rows):
    tensors, wide = leaves(inputs.normal(9, 5), *[inputs.normal(scale_rows, 5)] * bool(scale_rows))
    ids = inputs.integers(0, 6, 9, 2)
    options = {"expert_num": 6, "active_expert_range": [2, 5], "quant_mode": 1}
    rows, _, _, row_scale = init_routing(tensors[0], ids, scale=tensors[1] if scale_rows else None, **options)
    order, live = sorted_slots(ids, 2, 5)
    exact = by_row(wide[0], order, live, 2)
    if scale_rows:
        exact = exact * wide[1][(ids.flatten()[order] - 2).clamp(0, scale_rows - 1)]
    steps = exact.abs().amax(1) / 127
    assert live < 18 and rows.dtype == torch.int8
    assert_close(rows.double(), (exact / steps[:, None]).nan_to_num(0).round())
    assert_same_function(row_scale, tensors, steps, wide)


@each_dtype
@pytest.mark.parametrize("hidden", [1, 15, 16, 50, 1100])
def test_dynamic_rounding_is_exact_at_any_width(inputs, dtype, hidden):
    x, scale = inputs.normal(7, hidden + 1, dtype=dtype)[:, 1:], inputs.normal(1, hidden, dtype=dtype)
    x[0], x[1, -1], x[2, 0] = 0, torch.nan, torch.inf
    rows, _, _, row_scale = init_routing(x, inputs.integers(0, 1, 7, 1), scale=scale, quant_mode=1)
    values = (x.double() * scale.double()).float().double()  # Each step is rounded to float32, as the kernels' are.
    steps = (values.abs().amax(1) / 127).float()
    torch.testing.assert_close(row_scale, steps, rtol=2**-23, atol=0, equal_nan=True)
    assert_same_bits(rows, (values / row_scale[:, None]).float().nan_to_num(0).round().to(torch.int8))


def test_no_tokens(inputs):
    x, ids = inputs.normal(0, 5), inputs.integers(0, 4, 0, 2)
    rows, *others = init_routing(x, ids, expert_num=4, expert_capacity=3, drop_pad_mode=1, quant_mode=1)
    assert rows.shape == (4, 3, 5) and not rows.any() and [len(other) for other in others] == [0, 0, 12]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("x_dtype", {"x_dtype": torch.int8}),
        ("quant_mode", {"quant_mode": 2}),
        ("scale", {"quant_mode": 0}),
        ("scale", {"scale": torch.ones(4)}),
        ("scale", {"quant_mode": 1, "expert_num": 4, "scale": torch.ones(3, 5)}),
        ("offset", {"offset": torch.ones(1)}),
        ("expert_num", {"expert_tokens_num_flag": True}),
        ("expert_num", {"drop_pad_mode": 1, "expert_capacity": 1}),
        ("expert_capacity", {"drop_pad_mode": 1, "expert_num": 4}),
        ("row_idx_type", {"drop_pad_mode": 1, "expert_num": 4, "row_idx_type": 1}),
        ("active_expert_range", {"drop_pad_mode": 1, "expert_num": 4, "active_expert_range": [0, 2]}),
        ("active_expert_range", {"active_expert_range": [1]}),
        ("the end of active_expert_range", {"expert_num": 4, "active_expert_range": [1, 5]}),
    ],
)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_what_is_not_served_is_refused(name, options):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        init_routing(torch.ones(3, 5), torch.zeros(3, 2, dtype=torch.int32), **options)
