"""The MoE layer."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import moeroute
from moeroute import ArgumentError, ClampedSwiGLU, Groups, MoE
from support.experts import assert_by_row
from support.layers import DEVICES, assert_accurate, assert_matches, batch, exact_moe, make_layer, run_layer

ROUTERS = {
    "mixtral": {},
    "unnormalised": {"renormalize": False, "activation": "gelu"},
    "deepseek": {"scoring": "sigmoid", "selection_bias": True, "groups": Groups(4, 2, 2), "scale": 2.5},
    "softplus": {"scoring": "sqrt_softplus", "activation": "gelu_tanh"},
    "ungated": {"gated": False, "activation": "relu2", "shared_intermediate_size": 5},
    "clamped": {"activation": ClampedSwiGLU(0.5, 1.702, 1.0), "shared_intermediate_size": 24},
}


@pytest.fixture(params=DEVICES)
def device(request, set_threads):
    set_threads(1)  # On tensors this small a second thread only spins.
    return request.param


@pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)
def test_output_and_gradients_match_float64(device, options):
    layer, data = make_layer(device=device, **options), batch(37, device=device)
    assert_accurate(run_layer(layer, *data), exact_moe(layer, *data))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(device, dtype):
    layer, data = make_layer(device=device, dtype=dtype), batch(37, device=device, dtype=dtype)
    results = run_layer(layer, *data)
    assert {value.dtype for value in results.values()} == {dtype}
    assert_accurate(results, exact_moe(layer, *data))


@settings(max_examples=15)
@given(tokens=st.integers(0, 70), experts=st.integers(2, 13), hidden=st.integers(2, 40), width=st.integers(1, 21))
def test_any_shape(tokens, experts, hidden, width):
    layer, data = make_layer(experts, 2, hidden, width, DEVICES[-1]), batch(tokens, hidden, device=DEVICES[-1])
    assert_accurate(run_layer(layer, *data), exact_moe(layer, *data))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0), (1, 2, 3)])
def test_leading_axes_are_kept(device, leading):
    layer, (x, _) = make_layer(device=device), batch(math.prod(leading), device=device)
    mask = torch.ones(leading, dtype=torch.bool, device=device)
    output, routing = layer(x.view(*leading, 16), mask, return_routing=True)
    assert [part.shape for part in (output, *routing)] == [(*leading, size) for size in (16, 8, 2, 2)]
    assert_matches(output.view(-1, 16), layer(x))


def test_router_stays_float32_under_autocast(device):
    layer, (x, grad) = make_layer(device=device, shared_intermediate_size=8), batch(37, device=device)
    with torch.autocast(device, torch.bfloat16):
        output, routing = layer(x, return_routing=True)
        assert layer(x.bfloat16()).dtype == output.dtype == torch.bfloat16
    assert routing.logits.dtype == routing.weights.dtype == torch.float32
    assert_by_row(routing.logits, x.double() @ layer.router_weight.double().T)
    output.backward(grad.bfloat16())
    expected = exact_moe(layer, x, grad)
    for name, parameter in layer.named_parameters():
        assert_by_row(parameter.grad.cpu(), *expected[name], torch.bfloat16, name)


def test_padding_counts_nowhere_even_if_it_holds_nan(device):
    def train(x, mask):
        layer, x = make_layer(device=device, **ROUTERS["clamped"]), x.clone().requires_grad_()
        output, (logits, _, ids) = layer(x, mask, return_routing=True)
        loss = output.square().sum() + moeroute.load_balancing_loss(logits, ids) + moeroute.z_loss(logits, mask)
        loss.backward()
        totals = {name: parameter.grad for name, parameter in layer.named_parameters()}
        return totals | {"loss": loss, "load": moeroute.expert_load(ids, 8)}, torch.stack([output, x.grad], 1)

    real, _ = batch(2, device=device)
    mask = torch.tensor([False, True, False, False, True], device=device)
    totals, per_token = train(real.new_full((5, 16), torch.nan).masked_scatter(mask[:, None], real), mask)
    expected_totals, expected_per_token = train(real, None)
    assert_matches(totals, expected_totals)
    assert_matches(per_token[mask], expected_per_token)
    assert not per_token[~mask].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_chooses_the_same_experts_among_ties(device, reentrant):
    layer, (x, grad) = make_layer(device=device), batch(37, device=device)
    with torch.no_grad():
        layer.router_weight.copy_(layer.router_weight[:2].repeat(4, 1))
    expected = run_layer(layer, x, grad)
    layer.zero_grad()
    checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).backward(grad)
    for name, leaf in [("x", x), *layer.named_parameters()]:
        assert torch.equal(leaf.grad, expected[name]), name


def test_a_recorded_choice_is_replayed(device):
    layer, data = make_layer(device=device), batch(3, device=device)
    ids = torch.tensor([[7, 0], [3, 3], [1, 2]], device=device)
    results = run_layer(layer, *data, expert_ids=ids)
    assert_accurate(results, exact_moe(layer, *data, ids))
    assert not results["down_proj"][4:7].any()


@pytest.mark.parametrize(("factor", "capacity"), [(1e-12, 1), (0.25, 13), (1.0, 50), (1.1, 55), (1e30, 400)])
def test_capacity_keeps_each_experts_earliest_slots(device, factor, capacity):
    layer, data = make_layer(device=device, capacity_factor=factor), batch(200, device=device)
    ids = torch.stack([torch.zeros(200, dtype=torch.long), torch.arange(200) % 7 + 1], 1)
    place = torch.stack([torch.arange(200), torch.arange(200) // 7], 1)
    assert_accurate(run_layer(layer, *data, expert_ids=ids.to(device)), exact_moe(layer, *data, ids, place < capacity))


def test_routing_is_reported_before_capacity_which_can_be_lifted(device):
    layer, (x, _) = make_layer(device=device, capacity_factor=0.1), batch(37, device=device)
    assert layer(x, return_routing=True)[1].expert_ids.min() >= 0
    layer.capacity_factor = None
    assert torch.equal(layer(x), make_layer(device=device)(x))


def test_selection_bias_stays_float32(device):
    layer, bias = make_layer(4, selection_bias=True), torch.tensor([8, 8.01, 8.02, 8.03])
    layer.selection_bias.copy_(bias)
    model = torch.nn.Sequential(layer)
    for cast in (model.bfloat16, model.double, lambda: model.to(device, torch.float16)):
        cast()
        assert layer.selection_bias.dtype == torch.float32
        assert torch.equal(layer.selection_bias.cpu(), bias)
    assert layer.selection_bias.device == layer.down_proj.device
    layer.load_state_dict({name: value.bfloat16() for name, value in layer.state_dict().items()}, assign=True)
    assert layer.selection_bias.dtype == torch.float32


def test_built_on_the_meta_device():
    layer = MoE(16, 8, 8, 2, renormalize=True, selection_bias=True, device="meta")
    assert layer(torch.empty(5, 16, device="meta")).shape == (5, 16)
    layer.to_empty(device="cpu").reset_parameters()
    assert not layer.selection_bias.any()
    assert all(0.9 < weight.abs().max() * weight.shape[-1] ** 0.5 <= 1 for weight in layer.parameters())


def test_a_saved_layer_still_loads_and_gives_its_output(device):
    saved = json.loads((Path(__file__).parent / "fixtures" / "moe_layer.json").read_text())
    state = {name: torch.tensor(values) for name, values in saved["state_dict"].items()}
    layer = MoE(**saved["options"], device=device)
    layer.load_state_dict(state)
    assert list(layer.state_dict()) == ["router_weight", "gate_up_proj", "down_proj", "selection_bias"]
    assert_by_row(layer(torch.tensor(saved["x"], device=device)).cpu(), torch.tensor(saved["output"]))
    assert "selection_bias" not in make_layer().state_dict()


@pytest.mark.parametrize("options", [ROUTERS["ungated"], ROUTERS["clamped"], {"activation": ClampedSwiGLU(math.inf)}])
def test_options_are_strict_json_and_give_the_same_layer(options):
    layer, (x, _) = make_layer(**options), batch(9)
    rebuilt = MoE(**json.loads(json.dumps(layer.options(), allow_nan=False)))
    rebuilt.load_state_dict(layer.state_dict())
    assert repr(rebuilt) == repr(layer) and torch.equal(rebuilt(x), layer(x))


def test_the_shapes_of_ungated_and_shared_experts():
    for gated, halves in (True, 2), (False, 1):
        state = make_layer(gated=gated, shared_intermediate_size=5).state_dict()
        assert {name: value.shape for name, value in state.items() if name != "router_weight"} == {
            "gate_up_proj": (8, halves * 8, 16),
            "down_proj": (8, 16, 8),
            "shared_gate_up_proj": (halves * 5, 16),
            "shared_down_proj": (16, 5),
        }


def test_copies_are_independent_and_equal():
    layer, (x, _) = make_layer(capacity_factor=1.0, **ROUTERS["deepseek"]), batch(9)
    expected, rebuilt = layer(x), MoE(**layer.options())
    rebuilt.load_state_dict(layer.state_dict())
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), rebuilt]
    layer.reset_parameters()
    assert all(torch.equal(other(x), expected) for other in copies)


EVERYTHING = {"capacity_factor": 1.1, **ROUTERS["deepseek"], **ROUTERS["clamped"]}


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_compiles_once_as_one_graph_for_any_batch(device, options):
    torch.compiler.reset()
    layer = make_layer(device=device, **options)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (37, 5, 300):
        data = [part.clone() for part in batch(tokens, device=device)]
        mask = torch.arange(tokens, device=device) % 3 > 0
        with torch.compiler.set_stance("default" if tokens == 37 else "fail_on_recompile"):
            assert_matches(run_layer(compiled, *data, mask), run_layer(layer, *data, mask))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_torchscript_is_refused_with_the_way_out():
    for model in make_layer(), torch.nn.Sequential(make_layer()):
        with pytest.raises(NotImplementedError, match=r"use torch\.compile or torch\.export"):
            torch.jit.script(model)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_never_waits_for_the_gpu():
    layer = make_layer(device="cuda", dtype=torch.bfloat16, capacity_factor=1.25)
    data, mask = batch(37, device="cuda", dtype=torch.bfloat16), torch.arange(37, device="cuda") > 3
    expected = run_layer(layer, *data, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_layer(layer, *data, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(results, expected, torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 0}, "hidden_size"),
        ({"intermediate_size": 2.5}, "intermediate_size"),
        ({"num_experts": 70_000}, "number of experts"),
        ({"k": 9}, "k must be"),
        ({"scoring": "tanh"}, "scoring"),
        ({"groups": Groups(3, 1, 1)}, "groups.count"),
        ({"groups": [4, 2]}, "groups must be"),
        ({"groups": [4, 2, 1.5]}, "groups.top"),
        ({"selection_bias": torch.zeros(8)}, "selection_bias"),
        ({"capacity_factor": 0}, "capacity_factor"),
        ({"capacity_factor": math.nan}, "capacity_factor"),
        ({"activation": "swish"}, "activation"),
        ({"activation": [7.0, 1.0]}, "activation must be"),
        ({"activation": [-1, 1, 0]}, "activation.limit"),
        ({"gated": "no"}, "gated"),
        ({"shared_intermediate_size": -1}, "shared_intermediate_size"),
        ({"dtype": torch.int8}, "dtype"),
    ],
)
def test_bad_options(change, message):
    with pytest.raises(ArgumentError, match=message):
        MoE(**make_layer().options() | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "x must be a tensor"),
        ({"x": torch.zeros(4, 8)}, r"x must be of shape \[..., 16\]"),
        ({"x": torch.zeros(())}, "x must be of shape"),
        ({"x": torch.zeros(2, 3, 16).half()}, "x must be torch.float32"),
        ({"mask": torch.ones(2, 3)}, "mask must be bool"),
        ({"mask": torch.ones(3, 2).bool()}, "mask must be of shape"),
        ({"expert_ids": torch.zeros(6, 2).long()}, "expert_ids must be of shape"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(ArgumentError, match=message):
        make_layer()(**{"x": torch.zeros(2, 3, 16)} | change)


def test_a_router_weight_of_the_wrong_shape():
    layer = make_layer()
    layer.router_weight.data = torch.zeros(8, 4)
    with pytest.raises(ArgumentError, match="router_weight must be of shape"):
        layer(torch.zeros(2, 16))


def test_reentrant_checkpointing_changes_no_bit_in_bfloat16(device):
    model = torch.nn.Sequential(*(make_layer(device=device, dtype=torch.bfloat16) for _ in range(2)))
    x, grad = batch(300, device=device, dtype=torch.bfloat16)

    def step(forward):
        model.zero_grad()
        output = forward(x.detach().requires_grad_())
        output.backward(grad)
        return output, *(weight.grad for weight in model.parameters())

    assert all(map(torch.equal, step(lambda x: checkpoint(model, x, use_reentrant=True)), step(model)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_per_sample_gradients_match_a_loop(device):
    layer, x = make_layer(device=device), batch(12, device=device)[0].view(3, 4, 16)
    assert_matches(torch.vmap(layer)(x), torch.stack([layer(sample) for sample in x]))
    gradient = torch.func.grad(
        lambda weights, sample: torch.func.functional_call(layer, weights, sample).square().sum()
    )
    per_sample = torch.vmap(gradient, (None, 0))(dict(layer.named_parameters()), x)
    for position, sample in enumerate(x):
        expected = torch.autograd.grad(layer(sample).square().sum(), list(layer.parameters()))
        assert_matches(
            {name: value[position] for name, value in per_sample.items()}, dict(zip(per_sample, expected, strict=True))
        )


def test_a_layer_exported_without_gradients_can_still_learn(device):
    layer, data = make_layer(device=device), batch(9, device=device)
    with torch.no_grad():
        exported = torch.export.export(copy.deepcopy(layer), (data[0].clone(),)).module()
    assert_matches(run_layer(exported, *data), run_layer(layer, *data))
