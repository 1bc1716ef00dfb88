"""PEFT's LoRA on a patched model, against the same on an unpatched one."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize

from moeroute import hf
from support.hf import assert_gradients_change_no_bit, compiled, output_and_gradients, prompt, tiny_model
from support.layers import assert_matches, each_device

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("one_thread")
EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


def config(parameters=EXPERTS, modules=(), r=3):
    torch.manual_seed(r)
    options = {"target_parameters": list(parameters), "target_modules": list(modules), "init_lora_weights": False}
    return peft.LoraConfig(r=r, lora_alpha=2, **options)


def pair(family="mixtral", device="cpu", patch_first=True, **options):
    """A patched model with an adapter, and an unpatched one with the same."""
    model, reference = tiny_model(family, device), tiny_model(family, device)
    if patch_first:
        hf.patch(model)
    model, reference = (peft.get_peft_model(base, config(**options)) for base in (model, reference))
    if not patch_first:
        hf.patch(model)
    return model, reference


def assert_alike(model, reference, rebuilt=0):
    """`rebuilt` is how many weights PEFT may form with their deltas."""
    with mock.patch.object(parametrize, "register_parametrization", wraps=parametrize.register_parametrization) as spy:
        actual = output_and_gradients(model)
    assert sum(type(call.args[0]).__name__ != "_Probe" for call in spy.call_args_list) == rebuilt
    assert_matches(actual, output_and_gradients(reference))
    return actual


@each_device
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "muse_spark_text"])
def test_output_and_gradients_match_peft(device, family, patch_first):
    results = assert_alike(*pair(family, device, patch_first, modules=["q_proj"]))
    assert sum("experts" in name for name in results) >= 4


def test_one_projection_without_a_gate():
    model, reference = tiny_model("nemotron_h", implementation="moeroute"), tiny_model("nemotron_h")
    for base in (model, reference):
        base.add_adapter(config(["experts.up_proj"]))
    assert len(assert_alike(model, reference)) == 3


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_patching_a_model_whose_adapter_has_already_run(family):
    model, reference = (peft.get_peft_model(tiny_model(family), config(EXPERTS[:1])) for _ in range(2))
    model(prompt())  # PEFT takes the parameter out and puts it back, last.
    hf.patch(model)
    assert_alike(model, reference)


def test_disabling_switching_combining_merging_and_unloading():
    models = pair("gpt_oss")
    steps = [
        lambda model: model.add_adapter("other", config(r=5)),
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        lambda model: model.merge_and_unload(),
    ]
    for model in models:
        model.enable_input_require_grads()
    outputs = []
    for step in steps:
        for model in models:
            step(model)
        outputs.append(assert_alike(*models)["output"])
    assert not any(torch.allclose(outputs[0], other, atol=1e-3) for other in outputs[1:])


def test_a_saved_adapter_loads_into_a_patched_model(tmp_path):
    trained, reference = pair()
    trained.save_pretrained(tmp_path)
    for load in (
        lambda model: model.load_adapter(tmp_path),
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path),
    ):
        model = tiny_model("mixtral")
        hf.patch(model)
        load(model)
        with mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError):
            actual = model(prompt()).logits
        assert_matches(actual, reference(prompt()).logits)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("family", "others"),
    [("gpt_oss", ["router.weight", "experts.down_proj_bias"]), ("llama4_text", ["router.weight"])],
)
def test_other_parameters_are_left_to_peft(family, others, patch_first):
    model, reference = pair(family, patch_first=patch_first, parameters=EXPERTS + others)
    assert_alike(model, reference, rebuilt=2 * len(others))
    assert len(hf.patch(model).patched) == (2 if family == "gpt_oss" else 0)


@pytest.mark.parametrize("leave", [hf.unpatch, lambda model: model.set_experts_implementation("batched_mm")])
def test_a_model_that_leaves_moeroute_keeps_its_adapter(leave):
    model, reference = pair()
    leave(model)
    assert_alike(model, reference, rebuilt=4)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
def test_bfloat16_with_float32_factors_gives_the_same_bits_with_and_without_gradients(family):
    model = peft.get_peft_model(tiny_model(family).bfloat16(), config())
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    hf.patch(model)
    assert_gradients_change_no_bit(model)


def test_a_block_with_an_adapter_compiles_as_one_graph_and_copies():
    block, reference = (model.get_base_model().model.layers[0].mlp for model in pair("gpt_oss"))
    x = torch.randn(2, 9, 32)
    for run in (compiled(block), copy.deepcopy(block)):
        assert_matches(run(x)[0], reference(x)[0])


def test_a_release_that_lays_its_factors_out_otherwise_keeps_its_own_code(monkeypatch):
    wrapper = peft.tuners.lora.ParamWrapper
    factors = wrapper.get_delta_factors
    monkeypatch.setattr(wrapper, "get_delta_factors", lambda *args: (factors(*args)[0].flip(0), *factors(*args)[1:]))
    monkeypatch.setattr(wrapper, "forward", wrapper.forward.__wrapped__)
    hf.lora.register()
    with pytest.warns(UserWarning, match="leaves LoRA on experts to peft"):
        assert_alike(*pair(), rebuilt=4)


@pytest.mark.slow
def test_peft_is_imported_only_by_the_user():
    script = "import sys, moeroute.hf; assert 'peft' not in sys.modules; import peft; "
    script += "peft.tuners.lora.ParamWrapper.forward.__wrapped__"
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0
