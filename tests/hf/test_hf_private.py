"""A model gives its usual result when any one private name of transformers or PyTorch is gone."""

import importlib
import sys

import pytest

from moeroute import hf
from moeroute.hf.gates import fused_gate
from moeroute.runtime.loading import when_imported
from support.hf import output_and_gradients, tiny_model, transformers
from support.layers import assert_matches

pytestmark = pytest.mark.usefixtures("one_thread")


def patch_and_compare(model):
    expected = output_and_gradients(model)
    report = hf.patch(model)
    assert_matches(output_and_gradients(model), expected)
    return report


@pytest.mark.parametrize(
    "name", ["torch._subclasses.fake_tensor.FakeTensorMode", "torch.utils._python_dispatch.TorchDispatchMode"]
)
def test_routers_that_cannot_be_traced_are_skipped_with_that_reason(monkeypatch, name):
    model = tiny_model("mixtral")
    monkeypatch.delattr(name)
    report = patch_and_compare(model)
    assert (len(report.experts), report.patched) == (2, [])
    assert [reason.endswith(f"has no {name}") for reason in report.skipped.values()] == [True, True]


@pytest.mark.parametrize("name", ["_forward_hooks", "_forward_pre_hooks"])
def test_an_activation_whose_hooks_cannot_be_seen_is_called(name):
    experts = tiny_model("mixtral").model.layers[0].mlp.experts
    assert fused_gate(experts, 32) == ("silu", False)
    delattr(experts.act_fn, name)
    assert fused_gate(experts, 32) is None


@pytest.fixture
def without_the_default_gate(monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.delattr("transformers.integrations.moe._default_apply_gate")
    importlib.reload(hf.private)
    yield model
    monkeypatch.undo()
    importlib.reload(hf.private)


def test_a_gate_that_is_not_known_to_be_the_default_is_traced(without_the_default_gate):
    experts = without_the_default_gate.model.layers[0].mlp.experts
    assert fused_gate(experts, 32) == ("silu", False)
    assert len(patch_and_compare(without_the_default_gate).experts) == 2
    experts.is_concatenated = False
    assert hf.patch(without_the_default_gate).experts == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("step", ["_apply_gate", "_apply_post_expert_norm"])
def test_experts_that_hide_a_step_run_their_own_forward(monkeypatch, step):
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.has_post_expert_norm = step == "_apply_post_expert_norm"
    monkeypatch.delattr(type(layer.mlp.experts), step, raising=False)
    report = patch_and_compare(model)
    assert (report.experts, len(report.patched)) == ([], 2)


@pytest.fixture
def without_the_configs_choice(monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.delattr(transformers.PreTrainedConfig, "_experts_implementation")
    return model


def test_the_models_public_getter_and_setter_stand_in_for_the_config(without_the_configs_choice, monkeypatch):
    choice = {"": "batched_mm"}  # Where a release that has renamed the attribute keeps it.
    monkeypatch.setattr(transformers.PreTrainedModel, "get_experts_implementation", choice.copy, raising=False)
    monkeypatch.setattr(transformers.PreTrainedModel, "set_experts_implementation", choice.update)
    hf.patch(without_the_configs_choice)
    assert choice == {"": "moeroute"}
    hf.unpatch(without_the_configs_choice)
    assert choice == {"": "batched_mm"}


def test_patch_names_the_way_out_where_it_cannot_switch(without_the_configs_choice, monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "get_experts_implementation", raising=False)
    with pytest.raises(NotImplementedError, match='load it with experts_implementation="moeroute"'):
        hf.patch(without_the_configs_choice)


def test_a_library_that_is_awaited_but_not_installed_stays_missing(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    when_imported("no_such_peft", pytest.fail)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_peft")
