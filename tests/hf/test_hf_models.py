"""Whole transformers models on moeroute, against their own eager code."""

import copy
import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from moeroute import ArgumentError, hf
from moeroute.hf.experts import activation_of
from moeroute.hf.routers import FusedRouter
from moeroute.verify import formulas
from support.experts import assert_by_row
from support.hf import FAMILIES, output_and_gradients, prompt, tiny_model, transformers
from support.layers import DEVICES, assert_matches


@pytest.fixture(params=DEVICES)
def device(request, set_threads):
    set_threads(1)  # On tensors this small a second thread only spins.
    return request.param


@pytest.mark.parametrize("family", FAMILIES)
def test_output_and_gradients_match_eager(device, family, monkeypatch):
    model = tiny_model(family, device)
    expected = output_and_gradients(model)
    report = hf.patch(model)
    if reason := FAMILIES[family][1]:
        assert not report.patched
        assert [reason in text for text in report.skipped.values()] == [True] * len(report.experts)
    else:
        assert (len(report.patched), report.skipped) == (len(report.experts), {})

    spies = [mock.Mock(wraps=function) for function in (hf.experts.apply_experts, hf.experts.run_experts)]
    monkeypatch.setattr(hf.experts, "apply_experts", spies[0])
    monkeypatch.setattr(hf.experts, "run_experts", spies[1])
    assert_matches(output_and_gradients(model), expected)
    assert sum(spy.call_count for spy in spies) == len(report.experts) > 0


def test_selected_by_name_when_loading(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moeroute")
    assert loaded.config._experts_implementation == "moeroute"
    assert_matches(output_and_gradients(loaded), output_and_gradients(model))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_generation(device, family):
    model = tiny_model(family, device)
    expected = model.generate(prompt(device), max_new_tokens=8, do_sample=False)
    with torch.inference_mode():
        assert hf.patch(model).patched
        assert torch.equal(model.generate(prompt(device), max_new_tokens=8, do_sample=False), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_fine_tuning_with_the_auxiliary_loss(device, family, checkpointing):
    def fine_tune(prepare):
        model = tiny_model(family, device, router_aux_loss_coef=1.0).train()
        prepare(model)
        if checkpointing:
            model.gradient_checkpointing_enable()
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


def test_weights_are_neither_copied_nor_added(device):
    model = tiny_model("gpt_oss", device)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    hf.patch(model)
    model(prompt(device))
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before
    assert not any(torch.is_tensor(value) for module in model.modules() for value in vars(module).values())


def test_a_saved_model_loads_without_moeroute(tmp_path):
    model = tiny_model("mixtral")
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


def test_patching_twice_and_unpatching():
    model = tiny_model("mixtral", implementation=None)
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


def test_unpatching_a_model_leaves_alone_another_with_its_config():
    first = tiny_model("mixtral")
    second = type(first)(first.config)
    hf.patch(first)
    hf.unpatch(second)
    assert first.config._experts_implementation == "moeroute"
    hf.patch(second)
    hf.unpatch(first)
    hf.unpatch(second)
    assert first.config._experts_implementation == "eager"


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


def test_the_report_reads_well():
    assert str(hf.patch(tiny_model("phimoe"))) == (
        "moeroute runs 2 experts modules and 0 of 2 routers.\n"
        "Skipped model.layers.0.mlp.router and 1 more: its choice is not a top-k."
    )


def test_a_patched_block_compiles_as_one_graph(device):
    torch.compiler.reset()
    model = tiny_model("deepseek_v3", device)
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 32, device=device)
    expected = block(x)
    hf.patch(model)
    assert_matches(torch.compile(block, fullgraph=True, backend="aot_eager")(x), expected)


@pytest.mark.parametrize(
    ("family", "message"), [("llama", "it has no experts"), ("llama4_text", "Llama4TextExperts does not use")]
)
def test_models_without_the_experts_interface_are_refused(family, message):
    model = tiny_model(family, **({"intermediate_size_mlp": 16} if "4" in family else {}))
    with pytest.raises(ArgumentError, match=message):
        hf.patch(model)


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
    ],
)
def test_an_activation_is_fused_only_if_it_is_the_same_function(device, hidden_act, name):
    experts, arguments = small_experts(device, hidden_act=hidden_act)
    assert activation_of(experts) == (name or experts._apply_gate)
    assert_serves(experts, arguments, experts._apply_gate)


def test_a_hooked_activation_or_a_replaced_gate_is_called():
    experts, arguments = small_experts()
    with experts.act_fn.register_forward_hook(lambda module, args, output: output + 1):
        assert_serves(experts, arguments, experts._apply_gate)
    experts._apply_gate = lambda rows: rows[..., :16].tanh()
    assert_serves(experts, arguments, experts._apply_gate)


def test_interleaved_weights_with_the_default_gate(device):
    experts, arguments = small_experts(device)
    experts.is_concatenated = False
    assert_serves(experts, arguments, lambda rows: experts.act_fn(rows[:, ::2]) * rows[:, 1::2])


def test_a_norm_after_the_experts_gets_each_rows_expert(device):
    experts, arguments = small_experts(device)
    gains = torch.randn(8, 32, device=device)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = norm = lambda rows, ids: nn.functional.rms_norm(rows, [32]) * gains[ids]
    assert_serves(experts, arguments, experts._apply_gate, norm)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_bfloat16_gives_the_same_bits_with_and_without_gradients(device, family):
    model = tiny_model(family, device).bfloat16()
    hf.patch(model)
    with torch.no_grad():
        inferred = model(prompt(device)).logits
    assert torch.equal(model(prompt(device)).logits, inferred)


def test_an_activation_whose_forward_was_replaced_is_called():
    model = tiny_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.act_fn.forward = torch.tanh
    expected = output_and_gradients(model)
    hf.patch(model)
    assert_matches(output_and_gradients(model), expected)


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
