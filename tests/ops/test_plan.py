"""The plan, on every back end."""

from math import inf, nan

import pytest
import torch

from moeroute import ArgumentError, gate, make_plan, route
from moeroute.runtime.checks import INTEGER
from moeroute.verify.accuracy import judge_plan
from support import assert_same_bits, each_dtype, each_layout

pytestmark = pytest.mark.usefixtures("guarded")


def as_lists(plan):
    return [field.tolist() for field in plan]


def test_empty_experts(inputs):
    plan = make_plan(inputs.tensor([[0], [3], [3]]), 5)
    assert as_lists(plan) == [[[0], [1], [2]], [0, 1, 2], [1, 0, 0, 2, 0], [1, 1, 1, 3, 3]]
    assert {field.dtype for field in plan} == {torch.int32}


def test_ids_out_of_range_are_skipped_and_do_not_wrap(inputs):
    plan = make_plan(inputs.tensor([[4, -2], [2**32 + 1, 1]]), 4)
    assert as_lists(plan) == [[[-1, -1], [-1, 0]], [3, -1, -1, -1], [0, 1, 0, 0], [0, 1, 1, 1]]


def test_a_repeated_id_gets_two_rows(inputs):
    assert as_lists(make_plan(inputs.tensor([[2, 2]]), 3)) == [[[0, 1]], [0, 1], [0, 0, 2], [0, 0, 2]]


def test_alignment_pads_each_run_and_trim_drops_the_tail(inputs):
    plan = make_plan(inputs.tensor([[2], [0], [2], [-1]]), 3, align=4)
    assert as_lists(plan.trim()) == [[[4], [0], [5], [-1]], [1, -1, -1, -1, 0, 2, -1, -1], [1, 0, 2], [4, 4, 8]]
    assert (plan.row_to_slot[8:] == -1).all()


@pytest.mark.parametrize(("options", "rows"), [({}, 12), ({"capacity": 2}, 8), ({"align": 4}, 24)])
def test_the_row_count_is_the_worst_case_whatever_the_ids(inputs, options, rows):
    for ids in ([0] * 12, [-1] * 12, [0, 1, 2] + [3] * 9, [0, 1, 2, 3] * 3):
        ids = inputs.tensor(ids).view(6, 2)
        plan = make_plan(ids, 4, **options)
        assert plan.row_to_slot.shape == (rows,) and judge_plan(plan, ids, 4, **options).passed


@pytest.mark.parametrize("dtype", sorted(INTEGER.members, key=str), ids=str)
def test_ids_of_any_integer_type(inputs, dtype):
    ids = inputs.integers(0, 15, 7, 3)
    assert_same_bits(make_plan(ids.to(dtype), 13), make_plan(ids, 13))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (3, 2)])
@pytest.mark.parametrize("local", [None, range(2, 2)])
def test_no_slots_or_no_local_experts(inputs, shape, local):
    ids = inputs.integers(0, 4, *shape)
    plan = make_plan(ids, 4, local_experts=local, align=2)
    assert judge_plan(plan, ids, 4, local_experts=local, align=2).passed
    assert plan.trim().row_to_slot.shape[0] == (plan.offsets.tolist() or [0])[-1]


@pytest.mark.parametrize("experts", [1, 60, 257, 2304, 65_536])
def test_any_number_of_experts(inputs, interpreted, experts):
    for count in (1, 33) if interpreted else (1, 33, 1025, 20_001):
        ids = inputs.integers(-1, experts + 1, count, 3)
        ids[-1] = experts - 1
        for options in ({}, {"local_experts": range(experts // 3, experts), "capacity": count // 9, "align": 8}):
            assert judge_plan(make_plan(ids, experts, **options), ids, experts, **options).passed


@each_layout
def test_strides_change_nothing(inputs, layout):
    ids = layout(inputs.integers(-1, 14, 19, 3))
    assert_same_bits(make_plan(ids, 13), make_plan(ids.contiguous(), 13))


def test_padding_gives_every_expert_its_capacity(inputs):
    plan = make_plan(inputs.tensor([[2], [0], [2], [2]]), 3, capacity=2, pad_to_capacity=True)
    assert as_lists(plan) == [[[4], [0], [5], [-1]], [1, -1, -1, -1, 0, 2], [1, 0, 2], [2, 4, 6]]


def test_priority_keeps_the_highest_in_slot_order_and_ties_go_to_the_earlier(inputs):
    ids, priority = inputs.tensor([[0]] * 6), inputs.tensor([[-0.0], [-inf], [0.0], [nan], [0.0], [inf]])
    for capacity, kept in enumerate([[], [3], [3, 5], [0, 3, 5], [0, 2, 3, 5], [0, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]):
        assert make_plan(ids, 1, capacity=capacity, priority=priority).row_to_slot.tolist() == kept


@each_dtype
def test_priority_and_padding_with_every_other_option(inputs, interpreted, dtype):
    large = [(40_001, 20_000)] if not interpreted else [(200, 80)] if dtype is torch.float32 else []
    for count, capacity in (0, 4), (33, 16), *large:
        ids = inputs.integers(-1, 5, count, 3).clamp(max=3)
        priority = inputs.sprinkle(inputs.normal(count, 3, dtype=dtype), [0.5, -nan, -inf], share=0.3)
        for options in ({}, {"local_experts": range(2, 5), "align": 4, "pad_to_capacity": True}):
            options |= {"capacity": capacity, "priority": priority}
            assert judge_plan(make_plan(ids, 6, **options), ids, 6, **options).passed


def test_priority_tells_neighbouring_floats_apart_in_a_long_run(inputs):
    ids = inputs.integers(0, 1, 2500, 1)
    priority = (inputs.integers(0, 3, 2500, 1) + 0x3F800000).view(torch.float32)
    assert judge_plan(
        make_plan(ids, 1, capacity=1500, priority=priority), ids, 1, capacity=1500, priority=priority
    ).passed


def test_priority_with_no_local_experts(inputs):
    plan = make_plan(inputs.tensor([[1]]), 4, local_experts=range(0), capacity=1, priority=inputs.normal(1, 1))
    assert as_lists(plan) == [[[-1]], [], [], []]


@pytest.mark.parametrize("count", [5, 33])
@pytest.mark.parametrize("by_weight", [False, True])
def test_route_pads_and_ranks_by_its_weights(inputs, count, by_weight):
    logits, options = inputs.normal(count, 8).requires_grad_(), {"capacity": 2, "pad_to_capacity": True}
    weights, ids, plan = route(logits, 2, **options, priority=by_weight)
    assert_same_bits((weights, ids), gate(logits, 2))
    assert weights.requires_grad and plan.row_to_slot.shape == (16,)
    assert judge_plan(plan, ids, 8, **options, priority=weights if by_weight else None).passed


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("capacity must be given with pad_to_capacity", {"pad_to_capacity": True}),
        ("capacity must be given with priority", {"priority": torch.ones(3, 2)}),
        ("capacity must be a multiple of align", {"capacity": 3, "align": 2, "pad_to_capacity": True}),
        ("rows after padding to capacity must be below", {"capacity": 2**29, "pad_to_capacity": True}),
        ("pad_to_capacity must be True or False", {"capacity": 1, "pad_to_capacity": "yes"}),
        ("priority must be of shape", {"capacity": 1, "priority": torch.ones(2, 2)}),
        ("priority must be a tensor", {"capacity": 1, "priority": True}),
    ],
)
def test_padding_and_priority_refuse(device, message, options):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    with pytest.raises(ArgumentError, match=message):
        make_plan(torch.zeros(3, 2, dtype=torch.int32, device=device), 4, **options)
