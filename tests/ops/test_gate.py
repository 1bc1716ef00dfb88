"""The gate's results, on every back end."""

import math
from math import inf, log, nan

import pytest
import torch

from moeroute import Groups, gate, make_plan, route
from moeroute.backends.protocol import SCORINGS
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge_gate
from support import assert_near, assert_same_bits, each_dtype, each_layout

pytestmark = pytest.mark.usefixtures("guarded")

SIGMOID = {"scoring": "sigmoid", "renormalize": True}
ONE_TO_FOUR = [log(n) for n in (1, 2, 3, 4)]
UNEVEN_GROUPS = [log(p / (1 - p)) for p in (0.9, 0.1, 0.6, 0.55)]

# Logits, options, and the ids and weights that they give.
EXAMPLES = {
    "minus_infinity_is_not_taken": ([-inf, -inf, 5, -inf], {}, [2, 0, 1], [1, 0, 0]),
    "all_negative": ([-9, -8, -7, -6, -5], {}, [4, 3], [0.636409, 0.234122]),
    "tie": ([1, 3, 3, 3, 0], {}, [1, 2], None),
    "all_tied": ([0] * 8, {}, [0, 1, 2], [0.125] * 3),
    "signed_zeros": ([-0.0, 0.0], {}, [0], [0.5]),
    "nan_ranks_highest": ([inf, -nan, 1, nan], {"scoring": "sigmoid"}, [1, 3, 0], None),
    "softmax_underflow": ([0, -200, -150, -300], {}, [0, 2], [1, 0]),
    "sigmoid_saturation": ([20, 30, 25, 0], {"scoring": "sigmoid"}, [1, 2], [1, 1]),
    "last_mantissa_bit": ([1, 1 + 2**-23, 1, 0], {}, [1, 0], None),
    "bias_not_in_weights": ([0, log(3), -log(3), 0], SIGMOID | {"bias": [0, 0, 1, 0]}, [2, 1], [0.25, 0.75]),
    "large_bias": ([-17, -18, -30, -30], SIGMOID | {"bias": [12, 12, 0, 0]}, None, [0.731059, 0.268941]),
    "negative_ratings_in_groups": (
        [0, 0, 0, 0],
        {"scoring": "sigmoid", "bias": [-1, -1.25, -2, -2], "groups": Groups(2, 1, 2)},
        [0, 1],
        [0.5, 0.5],
    ),
    "groups_by_best_two": (UNEVEN_GROUPS, {"scoring": "sigmoid", "groups": Groups(2, 1, 2)}, [2, 3], [0.6, 0.55]),
    "groups_by_best": (UNEVEN_GROUPS, {"scoring": "sigmoid", "groups": Groups(2, 1, 1)}, [0, 1], [0.9, 0.1]),
    "tied_groups": ([0, 1, 1, 0, 1, 0], {"scoring": "sigmoid", "groups": Groups(3, 1, 2)}, [1, 0], None),
    "tied_with_bias": ([0, 0, 0, 0], SIGMOID | {"bias": [0, 1, 1, 1]}, [1, 2], [0.5, 0.5]),
    "scale": (ONE_TO_FOUR, {"scale": 2.5}, [3, 2], [1, 0.75]),
    "scale_renormalized": (ONE_TO_FOUR, {"scale": 2.5, "renormalize": True}, [3, 2], [1.428571, 1.071429]),
    "sqrt_softplus": ([0, 100, -30], {"scoring": "sqrt_softplus"}, [1, 0, 2], [10, math.sqrt(log(2)), math.exp(-15)]),
}


def assert_right(logits, k, **options):
    verdict = judge_gate(gate(logits, k, **options), logits, k, **options)
    assert verdict.passed, verdict


@pytest.mark.parametrize(("row", "options", "ids", "weights"), EXAMPLES.values(), ids=EXAMPLES)
def test_examples(inputs, row, options, ids, weights):
    if "bias" in options:
        options = options | {"bias": inputs.tensor(options["bias"], torch.float32)}
    choice = gate(inputs.tensor([row], torch.float32), len(ids or weights), **options)
    if ids is not None:
        assert choice.expert_ids.tolist() == [ids]
    if weights is not None:
        assert_near(choice.weights, [weights])


@pytest.mark.parametrize("experts", [4, 5])
@each_dtype
def test_non_finite_rows_get_distinct_ids_and_touch_no_other_row(inputs, experts, dtype):
    clean = inputs.normal(1, experts, dtype=dtype)
    broken = inputs.tensor([[nan] * experts, [-inf] * experts, [inf, inf] + [0] * (experts - 2)], dtype)
    weights, ids = gate(torch.cat([broken, clean]), 2)
    assert ids[:3].tolist() == [[0, 1]] * 3
    assert weights[:3].isnan().all()
    assert_same_bits((weights[3:], ids[3:]), gate(clean, 2))


@pytest.mark.parametrize("experts", [1, 3, 60, 160, 257, 384, 896, 2304])
def test_any_number_of_experts_and_any_k(inputs, interpreted, experts):
    for k in sorted({k for k in (1, 10, 22, experts) if k <= experts}):
        logits = inputs.normal(1 if interpreted else 19, experts)
        logits[:, -1] = 6
        assert_right(logits, k)


def test_token_counts_either_side_of_each_power_of_two(inputs, interpreted):
    logits = inputs.normal(2**6 + 1 if interpreted else 2**14 + 1, 13)
    whole = gate(logits, 2)
    assert judge_gate(whole, logits, 2).passed
    for power in range(logits.shape[0].bit_length()):
        for count in (2**power - 1, 2**power, 2**power + 1):
            assert_same_bits(gate(logits[:count], 2), [part[:count] for part in whole])


@pytest.mark.parametrize("experts", [512, 65_536])
@pytest.mark.parametrize("winner", [0, -1])
def test_small_terms_count_in_the_softmax_sum(inputs, experts, winner):
    logits = torch.zeros(1, experts, device=inputs.device)
    logits[:, winner] = 17
    assert_right(logits, 2)


@pytest.mark.parametrize("scoring", SCORINGS)
@each_dtype
def test_accuracy_over_a_wide_range_of_logits(inputs, scoring, dtype):
    logits = inputs.normal(24, 29, spread=3) + torch.linspace(-60, 60, 24, device=inputs.device)[:, None]
    for renormalize in (False, True):
        assert_right(logits.to(dtype), 8, scoring=scoring, renormalize=renormalize, scale=1.5)


@each_dtype
def test_deepseek_v3_router(inputs, interpreted, dtype):
    logits, bias = inputs.normal(5 if interpreted else 300, 256, dtype=dtype), inputs.normal(256, spread=0.1)
    assert_right(logits, 8, **SIGMOID, scale=2.5, bias=bias, groups=Groups(8, 4, 2))


@each_dtype
def test_weights_in_another_type(inputs, dtype):
    logits = inputs.normal(7, 13)
    choice = gate(logits, 2, dtype=dtype)
    assert choice.weights.dtype == dtype and judge_gate(choice, logits, 2).passed
    assert gate(logits.to(dtype), 2).weights.dtype == torch.float32


def test_float64_is_computed_and_returned_as_such(inputs):
    logits = inputs.normal(7, 13).double() / 3
    choice = gate(logits, 3, renormalize=True)
    assert choice.weights.dtype == torch.float64
    assert judge_gate(choice, logits, 3, renormalize=True).passed


def test_masked_tokens_get_nothing_whatever_they_hold(inputs):
    logits = inputs.tensor([[nan] * 4, ONE_TO_FOUR, [inf] * 4, ONE_TO_FOUR])
    weights, ids = gate(logits, 2, mask=inputs.tensor([False, True, False, False]))
    assert ids.tolist() == [[-1, -1], [3, 2], [-1, -1], [-1, -1]]
    assert_near(weights, [[0, 0], [0.4, 0.3], [0, 0], [0, 0]])


def test_replay_keeps_the_recorded_order_and_drops_unknown_ids(inputs):
    recorded = inputs.tensor([[0, 2, 2], [4, 1, -2], [2**32 + 1, -1, 4]])
    options = {"bias": inputs.tensor([0.0, 0, 0, 9]), "groups": Groups(4, 3, 1), "renormalize": True}
    weights, ids = gate(inputs.tensor([ONE_TO_FOUR] * 3), 3, expert_ids=recorded, **options)
    assert ids.tolist() == [[0, 2, 2], [-1, 1, -1], [-1, -1, -1]]
    assert_near(weights, [[1 / 7, 3 / 7, 3 / 7], [0, 1, 0], [0, 0, 0]])


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 3), (0,), (2, 0)])
def test_any_leading_axes(inputs, batch):
    logits, mask = inputs.normal(*batch, 13), inputs.flags(*batch)
    assert_right(logits, 2, mask=mask)
    assert_right(logits, 3, mask=mask, expert_ids=inputs.integers(-1, 14, *batch, 3))


@each_layout
def test_strides_change_nothing(inputs, layout):
    logits = layout(inputs.normal(19, 16))
    options = {"bias": layout(inputs.normal(16)), "mask": layout(inputs.flags(19, share=0.9))}
    copies = {name: tensor.contiguous() for name, tensor in options.items()}
    assert_same_bits(gate(logits[:, :5], 2), gate(logits[:, :5].contiguous(), 2))
    assert_same_bits(gate(logits, 2, **SIGMOID, **options), gate(logits.contiguous(), 2, **SIGMOID, **copies))
    recorded = layout(inputs.integers(0, 16, 19, 3))
    assert_same_bits(gate(logits, 3, expert_ids=recorded), gate(logits, 3, expert_ids=recorded.contiguous()))


@pytest.mark.parametrize("count", [0, 1, 7, 70])
@pytest.mark.parametrize("planning", [{}, {"local_experts": range(3, 9), "capacity": 5, "align": 4}])
def test_route_is_gate_then_plan(inputs, count, planning):
    logits, options = inputs.normal(count, 13), {"renormalize": True, "mask": inputs.flags(count, share=0.8)}
    weights, ids = gate(logits, 3, **options)
    assert_same_bits(route(logits, 3, **options, **planning), (weights, ids, make_plan(ids, 13, **planning)))
    assert_same_bits(ids, formulas.gate(logits, 3, **options).expert_ids)
