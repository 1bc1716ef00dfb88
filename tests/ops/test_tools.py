"""PyTorch's profiler, counters and modes see each operator, prepared or not. Other tracers are shown the way out."""

import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import moeroute
from moeroute import ArgumentError
from support import assert_same_bits
from support.everything import everything, training_step

FORWARD = {"route", "permute", "gate_with_rows", "sort_and_permute", "gate", "make_plan", "count_slots", "unpermute"}
FORWARD |= {"unpermute_into", "router_loss", "router_logits", "experts", "unpermute_with_addends"}
FORWARD |= {"read_map", "make_plan_by_priority", "sort_and_permute_sources"}
BACKWARD = {"gate_backward", "router_loss_backward", "outer", "gemm", "activation_backward"}


def test_the_profiler_has_an_event_for_each_call():
    expected = everything(0), training_step(0)
    with torch.profiler.profile(record_shapes=True) as recording:
        results = [(everything(0), training_step(0)) for _ in range(3)]
    events = [event for event in recording.events() if event.name.startswith("moeroute::")]
    seen = Counter(event.name.removeprefix("moeroute::") for event in events)
    assert set(seen) == FORWARD | BACKWARD and seen["route"] == 3
    assert next(event for event in events if event.name == "moeroute::route").input_shapes[0] == [6, 8]
    assert_same_bits(results[-1], expected)


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_each_call(kind):
    def watch(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "moeroute":
            seen[function.name().removeprefix("moeroute::")] += 1
        return function(*args, **(kwargs or {}))

    hook = "__torch_dispatch__" if kind is TorchDispatchMode else "__torch_function__"
    expected, seen = (everything(0), training_step(0)), Counter()
    with type("Watch", (kind,), {hook: watch})():
        results = [(everything(0), training_step(0)) for _ in range(3)]
    assert set(seen) >= FORWARD and seen["route"] == 3
    assert_same_bits(results[-1], expected)


@pytest.mark.parametrize(
    "tool", [torch.profiler.profile, lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False)]
)
def test_out_means_the_same_under_a_tool(tool):
    plan, tokens = (
        moeroute.make_plan(torch.tensor([[0, 1], [2, 3], [3, 2]]), 4, local_experts=range(2)),
        torch.ones(3, 4),
    )
    out, freed = torch.full((6, 4), 7.0), torch.ones(3, 4)
    freed.untyped_storage().resize_(0)
    with tool():
        assert moeroute.permute(tokens, plan, zero_tail=False, out=out) is out
        with pytest.raises(ArgumentError, match="overlapping"):
            moeroute.unpermute(out, plan, out=out[:3])
        with pytest.raises(ArgumentError, match="freed"):
            moeroute.unpermute(out, plan, out=freed)
    assert out[:, 0].tolist() == [1, 1, 7, 7, 7, 7]


def test_a_compiled_call_leaves_the_tail_of_out_alone():
    plan, out = moeroute.make_plan(torch.tensor([[0], [1]]), 2, local_experts=range(1)), torch.full((2, 1), 7.0)
    torch.compile(moeroute.permute, fullgraph=True, backend="aot_eager")(
        torch.ones(2, 1), plan, zero_tail=False, out=out
    )
    assert out.tolist() == [[1], [7]]


def test_a_tensor_subclass_sees_each_call_and_keeps_its_type():
    class Marked(torch.Tensor):
        pass

    logits = torch.randn(4, 8)
    for _ in range(3):
        weights = moeroute.gate(logits.as_subclass(Marked), 2).weights
        assert type(weights) is Marked and torch.equal(weights, moeroute.gate(logits, 2).weights)


@pytest.mark.parametrize("learns", [False, True])
def test_the_flop_counter_counts_the_products(learns):
    tokens, hidden, width, experts, k = 9, 16, 12, 8, 2
    layer, x = (
        moeroute.MoE(hidden, width, experts, k, renormalize=True),
        torch.randn(tokens, hidden, requires_grad=True),
    )
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(learns):
        output = layer(x)
        if learns:
            output.sum().backward()
    assert counter.get_total_flops() == (3 if learns else 1) * 2 * tokens * hidden * (experts + 3 * k * width)


@pytest.mark.parametrize("order", ["moeroute, torch.utils.flop_counter", "torch.utils.flop_counter, moeroute"])
def test_the_flop_counter_may_be_imported_first_or_last(order):
    script = f"import {order}; assert torch.ops.moeroute.experts in torch.utils.flop_counter.flop_registry"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "module",
    [
        lambda x: moeroute.gate(x, 2).weights,
        lambda x: moeroute.moe_token_permute_with_ep(x, x[:, :2].int(), (0, x.shape[0]))[0],
        lambda x: moeroute.ascend.npu_moe_gating_top_k(x, 2)[0],
        moeroute.MoE(16, 8, 4, 2, renormalize=True),
    ],
)
def test_tracers_that_cannot_follow_name_those_that_can(module):
    x = torch.randn(5, 16)
    module(x)
    with pytest.raises(ArgumentError, match=r"jit.trace .* torch.export"):
        torch.jit.trace(module, x)
    with pytest.raises(ArgumentError, match=r"symbolic_trace .* torch.export"):
        torch.fx.symbolic_trace(torch.nn.Sequential(module) if isinstance(module, torch.nn.Module) else module)


def test_onnx_export_names_the_way_out():
    """Its first step is torch.export, with this flag up."""
    layer = moeroute.MoE(16, 8, 4, 2, renormalize=True)
    with mock.patch("torch.onnx.is_in_onnx_export", lambda: True), pytest.raises(ArgumentError, match="no ONNX form"):
        torch.export.export(layer, (torch.randn(5, 16),))
