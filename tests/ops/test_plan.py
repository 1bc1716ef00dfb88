"""The plan, on every back end."""

import pytest
import torch

from moeroute import make_plan
from moeroute.runtime.checks import INTEGER
from moeroute.verify.accuracy import judge_plan
from support import assert_same_bits, each_layout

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
