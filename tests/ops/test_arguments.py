"""Every bad argument is refused by name, with CANN's code, before a back end allocates or writes anything."""

from math import inf, nan

import pytest
import torch
from torch import ones

import moeroute
from moeroute import ArgumentError, Groups, Plan
from moeroute.runtime import cache
from support import allocating_with


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def flags(*shape):
    return ones(shape, dtype=torch.bool)


def vast(*shape, dtype=torch.float32):
    return ones((), dtype=dtype).expand(shape)


PLAN = Plan(ids(3, 2), ids(6), ids(4), ids(4))
LEARNING = ones(6, 5, requires_grad=True)
UNPERMUTE = {"permuted_tokens": ones(6, 5), "sorted_indices": ids(6), "probs": ones(3, 2), "num_topk": 2}
VALID = {
    "gate": {"logits": ones(3, 8), "k": 4},
    "route": {"logits": ones(3, 8), "k": 4},
    "make_plan": {"expert_ids": ids(3, 2), "num_experts": 8},
    "permute": {"tokens": ones(3, 5), "plan": PLAN},
    "unpermute": {"rows": ones(6, 5), "plan": PLAN},
    "moe_gating_top_k_softmax": {"x": ones(3, 8)},
    "moe_token_permute_with_ep": {"tokens": ones(3, 5), "indices": ids(3, 2), "range": (0, 6)},
    "moe_token_unpermute_with_ep": UNPERMUTE | {"range": (0, 6)},
    "prepare_unpermute_with_ep": UNPERMUTE | {"range": (0, 6)},
    "expert_load": {"expert_ids": ids(3, 2), "num_experts": 8},
    "load_balancing_loss": {"logits": ones(3, 8), "expert_ids": ids(3, 2)},
    "z_loss": {"logits": ones(3, 8)},
    "update_selection_bias": {"bias": ones(8), "load": ids(8), "rate": 0.1},
}


def bad_outs(rows):
    wrong = [ones(rows, 4), ones(rows, 5).half(), ones(5, rows).T, ones(rows, 5, device="meta"), [1.0]]
    return [*wrong, ones(rows, 5, requires_grad=True)]


BAD_GATE = {
    "logits": [ids(3, 8), [[1.0]], ones(()), ones(3, 8).to_sparse(), ones(3, 8).to(torch.float8_e5m2)],
    "k": [0, -1, 9, 2.0, True, "2", None, [2]],
    "scoring": ["tanh", None],
    "renormalize": ["yes", 2],
    "scale": [nan, inf, "1", None],
    "bias": [ones(7), ones(1, 8), ids(8), ones(8, device="meta")],
    "groups": [2, (2, 1), Groups(3, 2, 1), Groups(0, 1, 1), Groups(2, 3, 1), Groups(2, 0, 1), Groups(2, 1, 3)],
    "mask": [flags(2), flags(3, 1), ones(3)],
    "expert_ids": [ids(3, 2), ones(3, 4)],
    "dtype": [torch.int32, "float32"],
}
BAD_PLAN = {
    "local_experts": [range(0, 8, 2), range(9), range(-1, 2), range(3, 2), (0, 2)],
    "capacity": [-1, 1.5],
    "align": [0, 1.0, 2**31 - 1],
}
BAD_PLANS = [tuple(PLAN), PLAN._replace(slot_to_row=ids(3, 2).long()), PLAN._replace(row_to_slot=ids(6, 1))]
BAD_RANGES = [(-1, 2), (3, 2), (0, 7), (0,), (0, 1, 2), 4, (0.0, 2), (0.0, 6.0), (False, 6)]
BAD_UNPERMUTE = {
    "permuted_tokens": [ones(6), ones(1, 6, 5), ids(6, 5)],
    "sorted_indices": [ids(3, 2), ids(7), ones(6), ids(6).to("meta")],
    "probs": [ones(3, 1), ones(1, 2), ones(6), ids(3, 2)],
    "num_topk": [0, 513, 2.0],
    "range": [*BAD_RANGES, (0, 2**70)],
    "padded_mode": [True],
    "restore_shape": [(3, 5)],
    "out": bad_outs(3),
}
# Each value is wrong for its argument in a call that is otherwise VALID.
BAD_VALUES = {
    "gate": BAD_GATE,
    "route": BAD_GATE | BAD_PLAN | {"logits": [ones(2, 3, 8)]},
    "make_plan": BAD_PLAN | {"expert_ids": [ids(6), ones(3, 2), flags(3, 2)], "num_experts": [0, 65_537, 8.0]},
    "permute": {"tokens": [ones(4, 5), ones(3)], "plan": BAD_PLANS, "out": bad_outs(6)},
    "unpermute": {
        "rows": [ones(5, 5), ids(6, 5)],
        "plan": BAD_PLANS,
        "weights": [ones(3, 1), ids(3, 2)],
        "out": bad_outs(3),
    },
    "moe_gating_top_k_softmax": {
        "x": [ones(8), ones(1, 2, 3, 8), ids(3, 8)],
        "finished": [flags(4), flags(3, 1), ids(3)],
        "k": [0, 9, 1.0],
    },
    "moe_token_permute_with_ep": {"tokens": [ones(3)], "indices": [ids(4, 2), ids(3), ones(3, 2)], "range": BAD_RANGES},
    "moe_token_unpermute_with_ep": BAD_UNPERMUTE,
    "prepare_unpermute_with_ep": BAD_UNPERMUTE
    | {"permuted_tokens": [LEARNING], "probs": [ones(3, 2, requires_grad=True)]},
    "expert_load": {"expert_ids": [ones(3, 2)], "num_experts": [0, 65_537]},
    "load_balancing_loss": {"logits": [ids(3, 8)], "expert_ids": [ids(2, 2), ids(3)], "scoring": ["tanh"]},
    "z_loss": {"logits": [ones(())], "mask": [flags(2), ones(3)]},
    "update_selection_bias": {
        "bias": [ids(8), ones(1, 8), ones(8).bfloat16(), ones(8).half()],
        "load": [ids(7)],
        "rate": [nan, "1"],
    },
}
# Faults that lie in a combination or a limit, and what the message says.
BAD_CALLS = [
    ("gate", {"groups": Groups(4, 1, 1)}, "k must be at most the 2 experts of the kept groups, but was 4"),
    ("gate", {"groups": Groups(8, 4, 2)}, "groups.top"),
    ("gate", {"logits": ones(3, 0)}, "number of experts"),
    ("gate", {"logits": vast(3, 65_537)}, "number of experts must be from 1 to 65536, but was 65537"),
    ("gate", {"logits": vast(2**29, 8)}, r"below 2\^31"),
    ("route", {"logits": vast(2**29, 8)}, r"below 2\^31"),
    ("make_plan", {"expert_ids": vast(2**30, 2, dtype=torch.int32)}, r"below 2\^31"),
    ("expert_load", {"expert_ids": vast(2**30, 2, dtype=torch.int32)}, r"below 2\^31"),
    ("permute", {"plan": PLAN._replace(row_to_slot=vast(2**31, dtype=torch.int32))}, r"below 2\^31"),
    ("permute", {"tokens": LEARNING[:3], "out": ones(6, 5)}, "out must be None when a gradient"),
    ("unpermute", {"weights": LEARNING[:3, :2], "out": ones(3, 5)}, "out must be None when a gradient"),
    ("moe_gating_top_k_softmax", {"x": ones(1, 2000), "k": 1025}, "k must be from 1 to 1024, but was 1025"),
    ("moe_gating_top_k_softmax", {"x": vast(2**16, 2**15, 8)}, r"below 2\^31"),
    ("moe_token_permute_with_ep", {"tokens": vast(2**30, 1), "indices": vast(2**30, 2, dtype=torch.int8)}, r"2\^31"),
    ("moe_token_unpermute_with_ep", {"sorted_indices": vast(2**31, dtype=torch.int32), "probs": None}, r"2\^31"),
]


def refusal(function, changes, message):
    """The code of the error, which is the same whether or not a valid call has been prepared."""
    allocations, errors = [], []

    def empty(device, shape, strides, dtype):
        allocations.append(shape)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    with allocating_with(empty):
        for _ in range(2):
            allocations.clear()
            with pytest.raises(ArgumentError, match=message) as caught:
                getattr(moeroute, function)(**VALID[function] | changes)
            assert not allocations
            errors.append((str(caught.value), caught.value.code))
            getattr(moeroute, function)(**VALID[function])
    assert isinstance(caught.value, ValueError) and errors[0] == errors[1]
    return caught.value.code


@pytest.mark.parametrize("function", VALID)
def test_the_calls_that_the_other_tests_spoil_are_valid(function):
    with moeroute.use_backend("reference"):
        result = getattr(moeroute, function)(**VALID[function])
    assert (result is None) == (function == "update_selection_bias")


@pytest.mark.parametrize(("function", "name"), [(f, name) for f, values in BAD_VALUES.items() for name in values])
def test_a_bad_value(function, name):
    for value in BAD_VALUES[function][name]:
        assert refusal(function, {name: value}, rf"\b{name}\b.* must be .+, but was .+") == 161002, value


@pytest.mark.parametrize(("function", "changes", "message"), BAD_CALLS)
def test_a_bad_combination_or_size(function, changes, message):
    assert refusal(function, changes, message) == 161002


@pytest.mark.parametrize("function", VALID)
def test_a_missing_tensor(function):
    for name, value in VALID[function].items():
        if isinstance(value, torch.Tensor | Plan) and name != "probs":
            assert refusal(function, {name: None}, f"{name} must be .* None") == 161001


def test_range_has_no_default():
    with pytest.raises(TypeError, match="range"):
        moeroute.moe_token_unpermute_with_ep(**UNPERMUTE)


def test_out_may_touch_an_input_but_not_overlap_it(inputs):
    plan = moeroute.make_plan(inputs.integers(0, 4, 3, 2), 4)
    buffer = inputs.normal(9, 5)
    rows, before = buffer[:6], buffer.clone()
    for call in (
        lambda: moeroute.permute(buffer[5:8], plan, out=rows),
        lambda: moeroute.unpermute(rows, plan, out=buffer[5:8]),
        lambda: moeroute.unpermute(before[:6], plan, buffer[::4, :2], out=buffer[6:]),
        lambda: moeroute.prepare_unpermute_with_ep(rows, plan.row_to_slot, None, 2, (0, 6), out=buffer[:3]),
    ):
        with pytest.raises(ArgumentError, match=r"out must be .* overlapping"):
            call()
    assert torch.equal(buffer, before)
    assert torch.equal(moeroute.unpermute(rows, plan, out=buffer[6:]), moeroute.unpermute(rows, plan))


def test_an_executor_refuses_what_is_not_a_stream():
    with moeroute.use_backend("reference"), pytest.raises(ArgumentError, match="stream"):
        moeroute.prepare_unpermute_with_ep(**VALID["prepare_unpermute_with_ep"]).run(0)


def test_an_unknown_back_end_or_one_that_cannot_serve_the_device(monkeypatch):
    with pytest.raises(ArgumentError, match="'reference', 'cpu', 'triton'"), moeroute.use_backend("cuda"):
        pass
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    cache.forget()
    with pytest.raises(ArgumentError, match="TRITON_INTERPRET"), moeroute.use_backend("triton"):
        moeroute.gate(ones(3, 8), 2)
