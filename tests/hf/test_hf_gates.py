"""Which gates are fused, and that each gives what the module's own code does."""

import math

import pytest
import torch
from torch import nn
from torch.distributed._tools.mod_tracker import ModTracker
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from moeroute import ClampedSwiGLU, hf
from moeroute.hf.gates import fused_gate
from moeroute.verify import formulas
from support.experts import assert_by_row
from support.hf import FUSED, compiled, operators, output_and_gradients, tiny_model, transformers
from support.layers import assert_matches, each_device

pytestmark = pytest.mark.usefixtures("one_thread")
LIMIT = 0.5


def small_experts(device="cpu", **options):
    """An experts module, and arguments with repeated ids and the marker of another rank's expert."""
    experts = tiny_model("mixtral", device, **options).model.layers[0].mlp.experts
    ids = torch.tensor([[3, 3], [8, 1], [8, 8]], device=device)
    return experts, (torch.randn(3, 32, device=device), ids, torch.rand(3, 2, device=device))


def assert_serves(experts, arguments, gate, after=lambda rows, expert: rows):
    def run(expert, rows):
        return after(
            gate(rows @ experts.gate_up_proj[expert].double().T) @ experts.down_proj[expert].double().T, expert
        )

    assert_by_row(hf.experts_forward(experts, *arguments), formulas.mix_experts(*arguments, 8, run))


@pytest.mark.parametrize(
    ("hidden_act", "name"),
    [
        *[("silu", "silu"), ("swish", "silu"), ("gelu", "gelu"), ("gelu_python", "gelu"), ("relu", "relu")],
        *[("gelu_new", "gelu_tanh"), ("gelu_pytorch_tanh", "gelu_tanh"), ("quick_gelu", None), ("gelu_10", None)],
        ("relu2", "relu2"),
    ],
)
@each_device
def test_an_activation_is_fused_only_if_it_is_the_same_function(device, hidden_act, name):
    experts, arguments = small_experts(device, hidden_act=hidden_act)
    assert fused_gate(experts, 32) == (name and (name, False))
    assert_serves(experts, arguments, experts._apply_gate)


def test_a_hooked_activation_or_a_replaced_gate_is_called():
    experts, arguments = small_experts()
    with experts.act_fn.register_forward_hook(lambda module, args, output: output + 1):
        assert_serves(experts, arguments, experts._apply_gate)
    experts.act_fn.forward = torch.tanh
    assert_serves(experts, arguments, experts._apply_gate)
    del experts.act_fn.forward
    experts._apply_gate = lambda rows: rows[..., :16].tanh()
    assert_serves(experts, arguments, experts._apply_gate)


@pytest.mark.parametrize(
    ("family", "kind", "change"),
    [
        ("llama4_text", "forward", lambda args, output: output + 1),
        ("mixtral", "forward", lambda args, output: output + 1),
        ("mixtral", "forward_pre", lambda args: args[0] + 1),
        ("mixtral", "full_backward", lambda grads, _: (grads[0] * 2,)),
        ("mixtral", "full_backward_pre", lambda grads: (grads[0] * 2,)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_global_hook_reaches_the_activation(monkeypatch, family, kind, change):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # It outlasts the hook.
    model = tiny_model(family, num_hidden_layers=1)
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda module, *args: change(*args) if "SiLU" in type(module).__name__ else None):
        expected = output_and_gradients(model)
        hf.patch(model)
        assert_matches(output_and_gradients(model), expected)
    assert operators(model)[FUSED] == 1


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
@pytest.mark.filterwarnings("ignore:For backward hooks", "ignore:The module hierarchy")
def test_pytorchs_counters_see_the_model_as_it_runs_without_them(family):
    model = tiny_model(family, num_hidden_layers=1).requires_grad_(False)
    hf.patch(model)
    counters = [FlopCounterMode(display=False), ModTracker(), CommDebugMode()]
    for counter in counters[: 2 if family == "llama4_text" else 3]:  # torch 2.10's third fails on any Llama 4.
        with counter:
            counts = operators(model)
        assert (counts[FUSED], counts["aten.repeat"]) == (1, 0)


def test_an_activation_whose_class_was_changed_is_called(monkeypatch):
    experts, arguments = small_experts()
    monkeypatch.setattr(type(experts.act_fn), "forward", lambda self, x: x.tanh())
    assert_serves(experts, arguments, experts._apply_gate)


@pytest.mark.parametrize("hidden_act", ["silu", "tanh"])
@each_device
def test_interleaved_weights_with_the_default_gate(device, hidden_act):
    experts, arguments = small_experts(device, hidden_act=hidden_act)
    experts.is_concatenated = False
    assert_serves(experts, arguments, lambda rows: experts.act_fn(rows[:, ::2]) * rows[:, 1::2])


@each_device
def test_a_norm_after_the_experts_gets_each_rows_expert(device):
    experts, arguments = small_experts(device)
    gains = torch.randn(8, 32, device=device)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = norm = lambda rows, ids: nn.functional.rms_norm(rows, [32]) * gains[ids]
    assert_serves(experts, arguments, experts._apply_gate, norm)


def clamped(self, rows):
    gate, up = rows.chunk(2, -1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def sloped(self, rows):
    gate, up = torch.clamp_max(rows[:, ::2], self.limit), rows[:, 1::2].clip(-self.limit, self.limit)
    return torch.sigmoid(self.alpha * gate) * (2 + up) * gate


def clamped_after(self, rows):
    gate, up = rows.chunk(2, -1)
    if self.limit is None:
        return self.act_fn(gate) * up
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def limit_of(experts):
    return getattr(experts, "limit", 9)


def with_gate(gate, **attributes):
    experts, arguments = small_experts(implementation="moeroute")
    experts.__class__ = type("Experts", (type(experts),), {"_apply_gate": gate, "alpha": 1.5})
    vars(experts).update({"limit": 0.5} | attributes)
    return experts, arguments


GATES = {
    "clamped": (clamped, (ClampedSwiGLU(0.5), False)),
    "interleaved, with a slope and a shift": (sloped, (ClampedSwiGLU(0.5, 1.5, 2), True)),
    "in float32": (lambda self, r: (r[:, 16:] * self.act_fn(r[:, :16].float())).to(r.dtype), ("silu", False)),
    "spelt out": (lambda self, r: r[:, :16].sigmoid() * r[:, 16:] * r[:, :16], ("silu", False)),
    "only shifted": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + 1), (ClampedSwiGLU(math.inf, 1, 1), False)),
    "split": (lambda self, r: r.split([16, 16], 1)[0].relu() * r.split(16, 1)[1], ("relu", False)),
    "clamped after the activation": (clamped_after, None),
    "up first": (lambda self, r: self.act_fn(r[:, 16:]) * r[:, :16], None),
    "a clamped GELU": (lambda self, r: functional.gelu(r[:, :16].clamp(max=1)) * r[:, 16:].clamp(-1, 1), None),
    "only the gate clamped": (lambda self, r: self.act_fn(r[:, :16].clamp(max=1)) * r[:, 16:], None),
    "two limits": (lambda self, r: self.act_fn(r[:, :16].clamp(max=1)) * r[:, 16:].clamp(-2, 2), None),
    "a floor for the gate": (lambda self, r: self.act_fn(r[:, :16].clamp(-1, 1)) * r[:, 16:].clamp(-1, 1), None),
    "a raw sigmoid": (lambda self, r: r[:, :16].clamp(max=1) * r[:, :16].sigmoid() * r[:, 16:].clamp(-1, 1), None),
    "scaled": (lambda self, r: self.act_fn(r[:, :16]) * r[:, 16:] * 1.001, None),
    "detached": (lambda self, r: self.act_fn(r[:, :16]) * r[:, 16:].detach(), None),
    "by batch size": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + (len(r) > 999)), None),
    "by a global": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + LIMIT), None),
    "by a helper": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + limit_of(self)), None),
    "by getattr": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + getattr(self, "limit", 9)), None),
    "by the config": (lambda self, r: self.act_fn(r[:, :16]) * (r[:, 16:] + self.config.num_experts_per_tok), None),
}


@pytest.mark.parametrize(("gate", "fused"), GATES.values(), ids=GATES)
def test_a_gate_is_fused_by_what_it_computes(gate, fused):
    experts, arguments = with_gate(gate)
    assert fused_gate(experts, 32) == fused
    assert operators(experts, *arguments)[FUSED] == (fused is not None)
    assert_serves(experts, arguments, experts._apply_gate)


def test_later_changes_to_a_fused_gate_take_effect():
    experts, arguments = with_gate(clamped)
    changes = [
        ("limit", 0.25, ClampedSwiGLU(0.25)),
        ("limit", math.inf, "silu"),
        ("act_fn", transformers.activations.ACT2FN["gelu"], "gelu"),
        ("limit", 1, None),
        ("act_fn", nn.SiLU(), ClampedSwiGLU(1)),
        ("limit", torch.tensor(0.5), None),
        ("limit", -0.5, None),
        ("limit", 0.5, ClampedSwiGLU(0.5)),
    ]
    for name, value, activation in changes:
        setattr(experts, name, value)
        assert fused_gate(experts, 32) == (activation and (activation, False))
        assert_serves(experts, arguments, experts._apply_gate)
    with experts.act_fn.register_forward_hook(lambda module, args, output: output + 1):
        assert_serves(experts, arguments, experts._apply_gate)
    experts.act_fn.forward = torch.tanh
    assert_serves(experts, arguments, experts._apply_gate)


def test_a_clamp_after_the_activation_is_fused_without_a_limit():
    assert fused_gate(with_gate(clamped_after, limit=None)[0], 32) == ("silu", False)


def test_a_gate_first_met_while_compiling_is_fused_and_followed():
    (first, arguments), (second, _) = with_gate(sloped, limit=0.3), with_gate(sloped, limit=0.4)
    graphs = []

    def both(*arguments):
        return torch.stack([first(*arguments), second(*arguments)])

    run = compiled(both, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for alpha in (1.25, 1.75):
        first.alpha = alpha
        assert_matches(run(*arguments), both(*arguments))
    assert [code.count(FUSED) for code in graphs] == [2, 2]


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh"])
def test_a_gelu_is_fused_until_its_function_is_replaced(name):
    experts, arguments = small_experts(implementation="moeroute")
    experts.act_fn, graphs = transformers.activations.ACT2FN[name], []
    compiled(experts, backend=lambda graph, _: graphs.append(graph.code) or graph)(*arguments)
    assert FUSED in graphs[0]
    experts.act_fn.act = torch.tanh
    assert fused_gate(experts, 32) is None
    assert_serves(experts, arguments, experts._apply_gate)


def test_an_activation_is_fused_when_compiled_until_it_is_replaced():
    (experts, arguments), graphs = small_experts(implementation="moeroute"), []
    run = compiled(experts, backend=lambda graph, _: graphs.append(graph.code) or graph)
    run(*arguments)
    experts.act_fn.forward = torch.tanh
    assert_matches(run(*arguments), experts(*arguments))
    assert [code.count(FUSED) for code in graphs] == [1, 0]


def test_a_global_hook_reaches_a_compiled_activation():
    experts, arguments = small_experts(implementation="moeroute")
    run = compiled(lambda *given: experts(*given), backend="eager")
    usual = run(*arguments)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y + 1 if m is experts.act_fn else None):
        hooked = run(*arguments)
        assert_matches(hooked, experts(*arguments))
    assert not torch.allclose(hooked, usual)


def test_a_gate_first_met_under_a_transform_is_fused():
    experts, (x, *choice) = with_gate(sloped, limit=0.6)
    gradient = torch.func.grad(lambda x: experts(x, *choice).sum())(x)
    assert fused_gate(experts, 32) == (ClampedSwiGLU(0.6, 1.5, 2), True)
    assert_matches(gradient, torch.autograd.grad(experts(x.requires_grad_(), *choice).sum(), x)[0])
