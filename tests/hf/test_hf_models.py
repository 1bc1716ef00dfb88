"""Whole transformers models on moeroute, against their own eager code."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from moeroute import ArgumentError, hf
from moeroute.hf.routers import FusedRouter
from support.hf import (
    FAMILIES,
    FUSED,
    WITH_A_NORM,
    assert_gradients_change_no_bit,
    compiled,
    enable_checkpointing,
    operators,
    output_and_gradients,
    prompt,
    tiny_model,
    transformers,
)
from support.layers import assert_matches, each_device

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("family", FAMILIES)
@each_device
def test_output_and_gradients_match_eager(device, family):
    model = tiny_model(family, device)
    expected = output_and_gradients(model)
    report = hf.patch(model)
    if reason := FAMILIES[family][1]:
        assert not report.patched
        assert [reason in text for text in report.skipped.values()] == [True] * len(report.experts)
    else:
        assert (len(report.patched), report.skipped) == (len(report.experts), {})
    assert_matches(output_and_gradients(model), expected)
    counts = operators(model)
    assert counts[FUSED] == (0 if family in WITH_A_NORM else len(report.experts))
    assert counts["moeroute.linear"] >= len(report.dense) > len(report.experts) > 0 or device != "cpu"


def test_selected_by_name_when_loading(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moeroute")
    assert loaded.config._experts_implementation == "moeroute"
    assert_matches(output_and_gradients(loaded), output_and_gradients(model))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
@each_device
def test_generation(device, family):
    model = tiny_model(family, device)
    expected = model.generate(prompt(device), max_new_tokens=8, do_sample=False)
    with torch.inference_mode():
        assert hf.patch(model).experts
        assert torch.equal(model.generate(prompt(device), max_new_tokens=8, do_sample=False), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@each_device
def test_fine_tuning_with_the_auxiliary_loss(device, family, checkpointing):
    def fine_tune(prepare):
        model = tiny_model(family, device, router_aux_loss_coef=1.0).train()
        prepare(model)
        if checkpointing:
            enable_checkpointing(model)
        optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05), []
        for _ in range(3):
            result = model(prompt(device), labels=prompt(device), output_router_logits=True, use_cache=False)
            optimizer.zero_grad()
            result.loss.backward()
            optimizer.step()
            history.append([result.loss.item(), result.aux_loss.item()])
        return {"history": torch.tensor(history)} | model.state_dict()

    results = fine_tune(hf.patch)
    assert results["history"][-1, 0] < results["history"][0, 0]
    assert_matches(results, fine_tune(lambda model: None))


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
@each_device
def test_bfloat16_keeps_every_modules_types(device, family, autocast):
    model = tiny_model(family, device)
    report, seen = hf.patch(model), []
    model.to(torch.float32 if autocast else torch.bfloat16)
    for name in report.experts + ([] if autocast else report.patched):
        model.get_submodule(name).register_forward_hook(lambda module, args, output: seen.append((args, output)))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        model(prompt(device))
        ours = list(seen)
        hf.unpatch(model)
        model.set_experts_implementation("eager")
        seen.clear()
        model(prompt(device))
        args, output = next((args, output) for args, output in ours if torch.is_tensor(output))
        assert_matches(output, model.get_submodule(report.experts[0]).forward(*args), torch.bfloat16)
    for (_, actual), (_, expected) in zip(ours, seen, strict=True):
        assert [(part.dtype, part.shape) for part in actual] == [(part.dtype, part.shape) for part in expected]


@each_device
def test_weights_are_neither_copied_nor_added(device):
    model = tiny_model("gpt_oss", device)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    hf.patch(model)
    model(prompt(device))
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before
    assert not any(torch.is_tensor(value) for module in model.modules() for value in vars(module).values())


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_a_saved_model_loads_without_moeroute(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "before")
    hf.patch(model)
    model.save_pretrained(tmp_path / "after")
    before, after = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("before", "after"))
    assert after == before


@pytest.mark.slow
def test_a_pickled_model_loads_in_a_fresh_process(tmp_path):
    model = tiny_model("mixtral")
    hf.patch(model)
    torch.save((model, prompt(), model(prompt()).logits), tmp_path / "model.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert m(x)[0].allclose(y)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], timeout=300).returncode == 0


def test_copies_stay_patched_and_use_their_own_weights():
    model = tiny_model("deepseek_v3")
    name = hf.patch(model).patched[0]
    expected, stream = model(prompt()).logits, io.BytesIO()
    torch.save(model, stream)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    nn.init.zeros_(model.get_submodule(name).weight)
    for other in copies:
        assert isinstance(other.get_submodule(name), FusedRouter)
        assert torch.equal(other(prompt()).logits, expected)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_patching_twice_and_unpatching(family):
    model = tiny_model(family, implementation=None)
    default, classes = model.config._experts_implementation, [type(module) for module in model.modules()]
    expected = model(prompt()).logits
    assert hf.patch(model) == hf.patch(model)
    hf.unpatch(model)
    assert (model.config._experts_implementation, [type(module) for module in model.modules()]) == (default, classes)
    assert torch.equal(model(prompt()).logits, expected)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "moeroute"])
def test_unpatch_restores_the_earlier_implementation(implementation):
    model = tiny_model("mixtral", implementation=implementation)
    for switch in (hf.unpatch, hf.patch, hf.patch, hf.unpatch):
        switch(model)
        assert model.config._experts_implementation == ("moeroute" if switch is hf.patch else implementation)


def test_switching_a_model_leaves_alone_another_with_its_config():
    first = tiny_model("mixtral")
    second = type(first)(first.config)
    hf.patch(first)
    third = type(first)(first.config)
    assert [operators(model)[FUSED] for model in (first, second, third)] == [2, 0, 2]
    hf.unpatch(first)
    assert [operators(model)[FUSED] for model in (first, second, third)] == [0, 0, 2]


def test_the_modules_of_a_patched_model_still_share_its_configs():
    text = tiny_model("qwen3_vl_moe_text").config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    before = config.text_config._experts_implementation
    hf.patch(model)
    assert model.config is model.model.config
    assert model.config.text_config is model.model.language_model.layers[0].mlp.experts.config
    assert model.config.text_config._experts_implementation == "moeroute"
    assert config.text_config._experts_implementation == before != "moeroute"


def test_a_choice_made_after_patching_takes_effect_and_stands():
    model = tiny_model("mixtral")
    hf.patch(model)
    for choice, calls in ("eager", 0), ("moeroute", 2), ("batched_mm", 0):
        model.set_experts_implementation(choice)
        assert operators(model)[FUSED] == calls
    hf.unpatch(model)
    assert model.config._experts_implementation == "batched_mm"


def keep_forward(router):
    """As accelerate's hooks do."""
    router.forward = router.forward


@pytest.mark.parametrize("wrap", [keep_forward, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("switches", [(hf.patch, hf.unpatch), (hf.unpatch, hf.patch)])
def test_switching_after_another_library_wrapped_a_router(wrap, switches):
    model = tiny_model("mixtral")
    expected = model(prompt()).logits
    wrap(model.get_submodule(hf.patch(model).patched[0]))
    for switch in switches:
        switch(model)
        assert_matches(model(prompt()).logits, expected)


def test_routers_are_found_beside_wrapped_experts():
    model = tiny_model("mixtral", num_hidden_layers=1)
    block = model.model.layers[0].mlp
    for _ in range(2):  # PEFT adds a wrapper for each parameter that it adapts.
        block.experts = nn.ModuleDict({"base_layer": block.experts})
    report = hf.patch(model)
    assert (report.patched, report.skipped) == (["model.layers.0.mlp.gate"], {})


def test_autocast_does_not_lower_a_replaced_routers_results():
    model, x = tiny_model("mixtral"), torch.randn(5, 32)
    router = model.model.layers[0].mlp.gate
    expected = router(x)
    hf.patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(router(x), expected)


def test_a_wrapped_model_on_the_meta_device():
    report = hf.patch(nn.ModuleDict({"inner": tiny_model("mixtral").to("meta")}))
    assert report.patched == [f"inner.model.layers.{layer}.mlp.gate" for layer in range(2)]


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize(
    ("family", "path"), [("mixtral", "mlp.gate"), ("mixtral", "self_attn.q_proj"), ("llama4_text", "feed_forward")]
)
def test_a_forward_that_is_replaced_for_a_whole_class_is_honoured(monkeypatch, family, path, is_patched_first):
    plain, model = tiny_model(family), tiny_model(family)
    kind = type(plain.model.layers[0].get_submodule(path))
    own = kind.forward
    if is_patched_first:
        hf.patch(model)
    monkeypatch.setattr(kind, "forward", lambda self, x: own(self, 2 * x))
    if not is_patched_first:
        hf.patch(model)
    torch.testing.assert_close(model(prompt()).logits, plain(prompt()).logits)


def test_a_backward_hook_on_an_activation_is_called():
    plain, model = tiny_model("mixtral"), tiny_model("mixtral")
    hf.patch(model)
    for each in plain, model:
        each.model.layers[0].mlp.experts.act_fn.register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    torch.testing.assert_close(output_and_gradients(model), output_and_gradients(plain), rtol=1e-3, atol=1e-3)


def test_the_report_reads_well():
    assert str(hf.patch(tiny_model("phimoe"))) == (
        "moeroute runs 2 experts modules, 9 dense layers and 0 of 2 routers.\n"
        "Skipped model.layers.0.mlp.router and 1 more: its choice is not a top-k."
    )


@each_device
def test_a_patched_block_compiles_as_one_graph(device):
    model = tiny_model("deepseek_v3", device)
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 32, device=device)
    expected = block(x)
    hf.patch(model)
    assert_matches(compiled(block)(x), expected)


def test_decoding_with_a_static_cache_compiles_as_one_graph():
    model = tiny_model("granitemoe", num_hidden_layers=1)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(prompt(), **options)
    hf.patch(model)
    model.forward = compiled(model.forward, backend="eager")
    assert torch.equal(model.generate(prompt(), **options), expected)


def test_a_model_without_experts_is_refused():
    with pytest.raises(ArgumentError, match="it has no experts"):
        hf.patch(tiny_model("llama"))


def test_quantised_experts_are_refused_before_anything_changes():
    model = tiny_model("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))
    with pytest.raises(ArgumentError, match=r"layers.1.mlp.experts.down_proj is quantised"):
        hf.patch(model)
    assert model.config._experts_implementation == "eager"
    assert not any(isinstance(module, FusedRouter) for module in model.modules())
    with pytest.raises(ArgumentError, match="FP8"):
        transformers.integrations.finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS["moeroute"](experts)


@pytest.mark.parametrize("function", [hf.patch, hf.unpatch])
def test_only_transformers_models_are_taken(function):
    with pytest.raises(ArgumentError, match="model must be a transformers model"):
        function(nn.Linear(2, 2))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4_text"])
@each_device
def test_bfloat16_gives_the_same_bits_with_and_without_gradients(device, family):
    model = tiny_model(family, device).bfloat16()
    hf.patch(model)
    assert_gradients_change_no_bit(model)


def test_experts_that_only_report_a_floating_type_are_refused():
    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError(func)

    model = tiny_model("mixtral")
    experts = model.model.layers[-1].mlp.experts
    shape = experts.down_proj.shape
    del experts.down_proj
    experts.down_proj = torch.Tensor._make_wrapper_subclass(Packed, shape)
    with pytest.raises(ArgumentError, match=r"down_proj is quantised \(Packed\)"):
        hf.patch(model)
    assert not any(isinstance(module, FusedRouter) for module in model.modules())
