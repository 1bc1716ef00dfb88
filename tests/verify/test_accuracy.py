"""The judge of every other test must itself tell wrong from right."""

import ctypes
from math import inf, nan

import pytest
import torch

from moeroute import Groups
from moeroute.runtime.memory import allocator
from moeroute.verify.accuracy import judge, judge_gate, judge_unpermute
from moeroute.verify.formulas import gate
from support import guard_outputs


@pytest.mark.parametrize(
    ("actual", "exact", "passed"),
    [
        ([1 + 2**-21] * 2, [1, 1], True),
        ([1 + 2**-19] * 2, [1, 1], False),
        ([1 + 2**-16] + [1] * 99, [1] * 100, False),
        ([nan, inf], [nan, inf], True),
        ([nan], [1], False),
        ([1], [nan], False),
        ([1], [inf], False),
        ([1], [1, 1], False),
    ],
)
def test_mean_and_maximum_error(actual, exact, passed):
    assert judge(torch.tensor(actual, dtype=torch.float32), torch.tensor(exact, dtype=torch.float64)).passed == passed


def test_one_subnormal_step_counts_as_none():
    verdicts = [judge(torch.tensor([steps * 2.0**-24]).half(), torch.zeros(1).double()) for steps in (1, 2)]
    assert [verdict.passed for verdict in verdicts] == [True, False]


def test_a_sum_is_judged_against_its_terms():
    rows, index = torch.tensor([[2.0**24], [1], [-(2.0**24)]]), torch.tensor([[0, 1, 2]])
    assert judge_unpermute(torch.zeros(1, 1), rows, index, None).passed
    assert not judge_unpermute(torch.full((1, 1), 100.0), rows, index, None).passed


@pytest.mark.parametrize(
    ("bias", "groups", "ids", "passed"),
    [
        (None, None, [1, 0], False),
        ([1, 1 - 2**-23, 0, 0], None, [1, 0], True),
        ([1, 1 - 2**-18, 0, 0], None, [1, 0], False),
        ([1, 1, 0, 0], None, [0, 2], False),
        ([1, 1, 0, 0], None, [0, 0], False),
        ([1, 1, 0, 0], None, [0, 4], False),
        ([1, 1, 1, 1 - 2**-23], Groups(2, 1, 2), [2, 3], True),
        ([1, 1, 1, 0.9], Groups(2, 1, 2), [2, 3], False),
        ([1, 1, 1, 1], Groups(2, 1, 2), [0, 2], False),
    ],
)
def test_only_near_ties_of_ratings_may_swap(bias, groups, ids, passed):
    logits, ids = torch.zeros(1, 4), torch.tensor([ids], dtype=torch.int32)
    choice = gate(logits, 2, expert_ids=ids).weights.float(), ids
    assert judge_gate(choice, logits, 2, bias=bias and torch.tensor(bias), groups=groups).passed == passed


def test_guard_bytes_catch_a_stray_write():
    with pytest.raises(AssertionError, match="wrote outside"), guard_outputs():
        out = allocator(torch.device("cpu"), torch.float32)(3)
        assert out.isnan().all()
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)


@pytest.mark.parametrize(("gap", "passes"), [(1e-8, True), (1e-5, False)])
def test_groups_with_a_barred_expert_may_swap_only_within_the_same_margin(gap, passes):
    logits, bias = torch.tensor([[0, 0, gap, 0]]), torch.tensor([1, -inf, 1, -inf])
    choice = torch.tensor([[0.5]]), torch.tensor([[0]], dtype=torch.int32)
    assert judge_gate(choice, logits, 1, scoring="sigmoid", bias=bias, groups=Groups(2, 1, 1)).passed == passes
