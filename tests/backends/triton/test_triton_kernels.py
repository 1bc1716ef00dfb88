"""The places where the Triton back end changes method, which the shared suite cannot know to aim at."""

import pytest
import torch

import moeroute
from moeroute import Groups, gate, make_plan, route
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge_gate
from support import assert_same_bits
from support.experts import assert_by_row, with_gradients
from support.triton_calls import by_reference

pytest.importorskip("triton")
pytestmark = [pytest.mark.parametrize("backend", ["triton"], indirect=True), pytest.mark.usefixtures("guarded")]


@pytest.mark.parametrize(("experts", "k"), [(8, 8), (60, 4), (256, 10), (512, 20), (8192, 3)])
@pytest.mark.parametrize("centre", [1.0, -1.0, 0.0])
def test_logits_that_differ_only_in_their_lowest_bits(inputs, interpreted, experts, k, centre):
    count = 3 if interpreted else 5000
    steps = inputs.integers(0, 4, count, experts) + experts * inputs.integers(0, experts // 2, count, experts)
    logits = (inputs.tensor(centre).view(torch.int32) + steps).view(torch.float32)
    expected = logits.cpu().argsort(dim=1, descending=True, stable=True)[:, :k].int()
    assert torch.equal(gate(logits, k).expert_ids.cpu(), expected)
    assert torch.equal(route(logits[:3], k).expert_ids.cpu(), expected[:3])


def test_float32_logits_that_were_16_bit_tie_as_before(inputs, interpreted):
    logits = inputs.integers(-3, 4, 3 if interpreted else 5000, 128).bfloat16()
    assert_same_bits(gate(logits.float(), 8), gate(logits, 8))


@pytest.mark.parametrize(
    ("experts", "k", "groups"),
    [
        (100, 64, None),
        (100, 65, None),
        (8192, 2, None),
        (8193, 2, None),
        (96, 5, Groups(32, 7, 2)),
        (99, 5, Groups(33, 7, 2)),
        (90, 70, Groups(5, 4, 1)),
        (9000, 3, Groups(3, 1, 2)),
    ],
)
@pytest.mark.parametrize("biased", [False, True])
def test_either_side_of_the_limits_of_a_tile(inputs, interpreted, experts, k, groups, biased):
    logits = inputs.normal(1 if interpreted else 70, experts, dtype=torch.float16)
    options = {"groups": groups, "bias": inputs.normal(experts, spread=0.01) if biased else None, "renormalize": True}
    assert judge_gate(gate(logits, k, **options), logits, k, **options).passed


@pytest.mark.parametrize(("scoring", "stretch"), [("softmax", 1), ("sigmoid", 1), ("sqrt_softplus", 2)])
def test_groups_are_rated_by_subnormal_scores(inputs, scoring, stretch):
    logits = stretch * inputs.tensor([[0.0, -95, -90, -92, -89, -99, -97, -98]])
    assert gate(logits, 3, scoring=scoring, groups=Groups(4, 2, 1)).expert_ids.tolist() == [[0, 4, 1]]


@pytest.mark.parametrize("k", [128, 300])
def test_replayed_ids_that_repeat_across_passes_of_the_gradient(inputs, k):
    logits, ids, incoming = inputs.normal(2, 320), inputs.integers(-2, 9, 2, k), inputs.normal(2, k)
    ids[1, : k - 9] = 4

    def gradient(source, logits):
        return with_gradients(lambda x: source.gate(x, k, expert_ids=ids, renormalize=True)[0], [logits], incoming)[1]

    assert_by_row(gradient(moeroute, logits), gradient(formulas, logits.double()))


@pytest.mark.parametrize("slots", [0, 1024, 1025, 8192, 8193])
@pytest.mark.parametrize("options", [{}, {"capacity": 150, "align": 16, "local_experts": range(1, 5)}], ids=str)
def test_either_side_of_each_method_of_planning(inputs, slots, options):
    ids = inputs.integers(-1, 7, slots, 1)
    assert_same_bits(make_plan(ids, 6, **options), by_reference(make_plan, ids, 6, **options))


@pytest.mark.parametrize("count", [8, 9])
@pytest.mark.parametrize("align", [1, 3, 5000])
def test_either_side_of_routing_in_one_launch(inputs, count, align):
    logits, options = inputs.normal(count, 6), {"capacity": 4, "align": align}
    weights, ids, plan = route(logits, 3, **options)
    assert_same_bits((weights, ids), gate(logits, 3))
    assert_same_bits(plan, by_reference(make_plan, ids, 6, **options))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("slots", [100, 8193])
def test_both_ways_of_sorting_unbounded_ids(inputs, slots, dtype):
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    ids = inputs.sprinkle(inputs.integers(-3, 50, slots, 1, dtype=dtype), extremes)
    arguments = (inputs.normal(slots, 1), ids, (7, 90))
    expected = by_reference(moeroute.moe_token_permute_with_ep, *arguments)
    assert_same_bits(moeroute.moe_token_permute_with_ep(*arguments), expected)
