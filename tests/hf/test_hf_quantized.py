"""A model with packed weights: making it, using it, fine-tuning it and saving it."""

import copy
import io
import json
import weakref

import pytest
import torch

from moeroute import ArgumentError, hf, quantize, use_backend
from moeroute.hf.transposed import packed_matrices
from support.checkpoints import formats, int4_checkpoint, logits, small_model, values
from support.hf import compiled, prompt, transformers

pytestmark = pytest.mark.usefixtures("one_thread")

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(autouse=True)
def products(request):
    """The reference keeps activations as they are, so a packed model can be held to its floating twin."""
    with use_backend(getattr(request, "param", "reference")):
        yield


def quantised(family="qwen3_moe", experts_format="int4", dense_format="int8", **options):
    model = small_model(family, **options)
    hf.patch(model, quantize=experts_format, quantize_dense=dense_format)
    return model


def assert_near(actual, expected, bound=1e-4):
    assert (actual - expected).norm() < bound * expected.norm()


def assert_same_state(model, state):
    torch.testing.assert_close(values(model), state, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("family", "format", "router", "options"),
    [
        ("qwen2_moe", "int4", "mlp.gate", {}),
        ("gpt_oss", "mxfp4", "mlp.router", {}),
        ("llama4_text", "int8", "feed_forward.router", {}),
        ("hunyuan_v1_moe", "fp8", "mlp.gate.wg", {"experts": 16}),
    ],
)
def test_a_quantised_model_computes_what_its_rounded_weights_do(family, format, router, options):
    model, twin = small_model(family, **options), small_model(family, **options)
    freed = [weakref.ref(weight) for name, weight in model.named_parameters() if name.endswith("experts.down_proj")]
    report = hf.patch(model, quantize=format, quantize_dense="int8")
    found = formats(model)
    assert [reference() for reference in freed] == [None]
    assert [held for name, held in found.items() if ".experts." in name] == [format] * 2
    assert {"lm_head.weight", "model.layers.0.self_attn.o_proj.weight"} <= found.keys()
    assert {name.removesuffix(".weight") for name in found if ".experts." not in name} <= set(report.dense)
    assert type(model.get_parameter(f"model.layers.0.{router}.weight")) is torch.nn.Parameter
    for name, held in found.items():
        weight = twin.get_parameter(name).data
        weight = weight.mT if weight.ndim == 3 and family in ("gpt_oss", "llama4_text") else weight
        weight.copy_(quantize(weight, held).dequantize())
    assert_same_state(model, twin.state_dict())
    assert_near(logits(model), logits(twin))
    hf.unpatch(model)
    assert not formats(model) and torch.equal(logits(model), logits(twin))
    assert all(weight.requires_grad for weight in model.parameters()) and not hasattr(model, "hf_quantizer")


def test_a_layer_whose_weight_its_parent_uses_stays_floating():
    model = quantised("jamba", num_hidden_layers=2, attn_layer_period=2, attn_layer_offset=1, mamba_dt_rank=8)
    assert "model.layers.0.mamba.dt_proj.weight" not in formats(model)
    assert formats(model)["model.layers.1.self_attn.q_proj.weight"] == "int8" and logits(model).isfinite().all()


def test_a_tied_head_is_packed_beside_its_embedding():
    model = small_model(tie_word_embeddings=True)
    config, embedding = model.config, model.get_input_embeddings().weight
    hf.patch(model, quantize="int8")
    assert model.lm_head.weight is embedding
    hf.patch(model, quantize="int8", quantize_dense="int8")
    model.tie_weights()
    assert model.get_input_embeddings().weight is embedding and model.lm_head.weight.format == "int8"
    assert config.tie_word_embeddings and not model.config.tie_word_embeddings
    hf.unpatch(model)
    assert model.lm_head.weight is embedding and model.config.tie_word_embeddings


def test_a_failure_changes_nothing():
    model = small_model()
    model.lm_head.weight.data[3, 5] = torch.nan
    state, kinds = copy.deepcopy(model.state_dict()), [type(module) for module in model.modules()]
    for options, message in [
        ({"quantize": "int4", "quantize_dense": "int8"}, "lm_head.weight must be finite"),
        ({"quantize": "int4", "quantize_dense": "int2"}, "quantize_dense must be"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            hf.patch(model, **options)
        assert_same_state(model, state)
        assert [type(module) for module in model.modules()] == kinds
        assert model.get_experts_implementation()[""] == "eager"
    with pytest.raises(ArgumentError, match="gate_up_proj is int4 already"):
        hf.patch(quantised(), quantize="int8")
    with pytest.raises(ArgumentError, match="has no data"):
        hf.patch(model.to("meta"), quantize="int8")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_it_generates_copies_and_moves(family):
    model = quantised(family)
    expected, held = logits(model), formats(model)
    ids = model.generate(prompt(), max_new_tokens=3, do_sample=False)
    assert torch.equal(ids[:, 9], expected[:, -1].argmax(1))
    with torch.inference_mode():
        assert_same_state(model, values(model))
    torch.save(model, file := io.BytesIO())
    other = quantised(family, initializer_range=0.1)
    other.load_state_dict(model.state_dict())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), other:
        hf.patch(twin)
        assert formats(twin) == held and torch.equal(logits(twin), expected)
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16 and formats(model) == held
    assert_near(logits(model.float()), expected, 0.02)  # The floating weights have been rounded.
    assert model.to("meta").get_parameter(DOWN).dequantize().is_meta


@pytest.mark.parametrize("products", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("family", "compiler"), [("llama4_text", "aot_eager"), pytest.param("gpt_oss", "inductor", marks=pytest.mark.slow)]
)
def test_it_compiles_whole(family, compiler):
    model = quantised(family)
    assert_near(logits(compiled(model, compiler)), logits(model), 1e-4 if compiler == "aot_eager" else 0.025)


def torchao_model(family, kind, **options):
    torchao = pytest.importorskip("torchao.quantization")
    model, config = small_model(family), getattr(torchao, kind)(version=2, **options)
    names = [name for name, _ in model.named_parameters() if name.endswith(("_proj", "q_proj.weight"))]
    torchao.quantize_(model, torchao.FqnToConfig(dict.fromkeys(names, config)), filter_fn=None)
    return model, names


@pytest.mark.parametrize(("kind", "format"), [("Int8WeightOnlyConfig", "int8"), ("Float8WeightOnlyConfig", "fp8")])
def test_torchaos_weights_are_served_value_for_value(tmp_path, kind, format):
    model, names = torchao_model("qwen3_moe", kind)
    expected = {name: weight.dequantize() if name in names else weight for name, weight in model.state_dict().items()}
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import quant_api

    config = copy.deepcopy(model.config)
    config.quantization_config = transformers.TorchAoConfig(getattr(quant_api, kind)(version=2))
    config.save_pretrained(tmp_path)
    tensors, metadata = flatten_tensor_state_dict(model.state_dict())
    pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors", metadata)
    hf.patch(model)
    for served in model, hf.load(tmp_path):
        assert formats(served) == dict.fromkeys(names, format)
        assert_same_state(served, expected)


def test_torchaos_scales_must_go_by_output():
    with pytest.raises(ArgumentError, match=r"gate_up_proj is int8 .* must cover 32 inputs"):
        hf.patch(torchao_model("gpt_oss", "Int8WeightOnlyConfig")[0])
    by_output = pytest.importorskip("torchao.quantization").PerRow(1)
    model, _ = torchao_model("gpt_oss", "Int8WeightOnlyConfig", granularity=by_output)
    expected = model.get_parameter(DOWN).dequantize()
    hf.patch(model)
    assert torch.equal(model.get_parameter(DOWN).dequantize(), expected)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets, **options))


def gradients(model):
    model(prompt(), labels=prompt(), use_cache=False).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_lora_trains_through_packed_weights_whichever_comes_first(family):
    after, before, floating = adapted(quantised(family)), adapted(small_model(family)), quantised(family)
    hf.patch(before, quantize="int4", quantize_dense="int8")
    hf.unpatch(floating)
    found, expected = gradients(after), gradients(adapted(floating))
    assert len(found) == 6 and found.keys() == expected.keys()
    torch.testing.assert_close(gradients(before), found, rtol=0, atol=0)
    for name, gradient in found.items():
        assert_near(gradient, expected[name])


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_lora_trains_through_packed_weights_under_a_global_hook(family):
    model = adapted(quantised(family))
    expected = copy.deepcopy(gradients(model))
    model.zero_grad()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        for name, gradient in gradients(model).items():
            assert_near(gradient, expected[name])


def test_merging_is_refused_until_the_weights_are_floating(tmp_path):
    model = adapted(quantised(dense_format=None))
    state, expected = copy.deepcopy(values(model)), logits(model)
    for merge in model.merge_and_unload, model.merge_adapter:
        with pytest.raises(ArgumentError, match=r"cannot merge .*experts.*, which is int4"):
            merge()
        assert_same_state(model, state)
    with pytest.raises(ArgumentError, match="PEFT's adapters"):
        model.get_base_model().save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path)
    again = pytest.importorskip("peft").PeftModel.from_pretrained(quantised(dense_format=None), tmp_path)
    assert torch.equal(logits(again), expected)
    hf.unpatch(model)
    assert_near(logits(model.merge_and_unload()), expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_a_packed_head_is_saved_without_it(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(quantised(), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(quantised(), tmp_path)), logits(model))


def test_pefts_recipe_for_quantised_models():
    model = quantised("gpt_oss").bfloat16()
    model = adapted(pytest.importorskip("peft").prepare_model_for_kbit_training(model), modules_to_save=["lm_head"])
    found = gradients(model)
    assert len(found) == 7 and all(gradient.any() for gradient in found.values())
    assert logits(model).dtype == model.get_base_model().model.layers[0].mlp.experts.get_param().matrices.dtype


@pytest.mark.parametrize(
    ("family", "experts_format", "dense_format", "method", "options"),
    [
        ("qwen3_moe", "int4", "int8", "compressed-tensors", {"tie_word_embeddings": True}),
        ("mixtral", "int8", None, "compressed-tensors", {}),
        ("mixtral", "mxfp4", "fp8", "compressed-tensors", {"hidden": 256}),
        ("qwen3_moe", "fp8", "fp8", "fp8", {"hidden": 256, "width": 128}),
        ("mixtral", "fp8", "fp8", "fp8", {"hidden": 320, "width": 96}),
        ("qwen3_moe", "fp8", None, "fp8", {"width": 24}),
        ("gpt_oss", "mxfp4", None, "mxfp4", {}),
        ("llama4_text", "fp8", "int4", "compressed-tensors", {"hidden": 256}),
    ],
)
@pytest.mark.parametrize("products", ["reference", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True)
def test_it_saves_what_we_and_transformers_read(tmp_path, family, experts_format, dense_format, method, options):
    model = quantised(family, experts_format, dense_format, **options).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == method
    loaded = hf.load(tmp_path)
    assert formats(loaded) == formats(model)
    assert_same_state(loaded, values(model))
    for name, buffer in model.named_buffers():  # The cast rounded these, which are not saved.
        loaded.get_buffer(name).data = buffer
    assert torch.equal(logits(loaded), logits(model))

    pytest.importorskip("accelerate" if method == "fp8" else "compressed_tensors")
    expanding = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}.get(method)
    options = {"quantization_config": getattr(transformers, expanding)(dequantize=True)} if expanding else {}
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert not any(info.values())
    logits(theirs)  # compressed-tensors expands dense layers on the first call.
    state, expected = theirs.state_dict(), values(model)
    if family == "llama4_text":
        name = "model.layers.0.feed_forward.experts.down_proj"
        state[name] = torch.stack([expert.down_proj.weight.T for expert in theirs.model.layers[0].feed_forward.experts])
        del expected[name.replace("down", "gate_up")]
    torch.testing.assert_close(
        {name: state[name].float() for name in expected}, expected, rtol=2**-7, atol=0, check_dtype=False
    )


def test_zero_points_are_saved_and_a_folder_can_be_saved_over(tmp_path):
    model = hf.load(int4_checkpoint(symmetric=False).write(tmp_path))
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(hf.load(tmp_path)), expected) and torch.equal(logits(model), expected)
    hf.unpatch(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), values(model))


@pytest.mark.parametrize(
    ("family", "experts_format", "dense_format", "options", "reason"),
    [
        ("granitemoe", "int4", "int8", {"tie_word_embeddings": True}, "stores all experts as one tensor"),
        ("granitemoe", "int8", None, {"width": 24}, "stores all experts as one tensor"),
        ("granitemoe", "fp8", "fp8", {"hidden": 160, "width": 136}, "stores all experts as one tensor"),
        ("gpt_oss", "int4", None, {}, "mxfp4 experts and nothing else"),
        ("gpt_oss", "mxfp4", "int8", {}, "q_proj.weight is int8"),
        ("llama4_text", "mxfp4", None, {"width": 41}, "down_proj are not whole groups of 32"),
        ("mixtral", "fp8", "int8", {"hidden": 256}, "only if every quantised layer is fp8"),
        ("qwen3_moe", "int4", None, {"width": 41}, "down_proj are not whole groups of 32"),
        ("qwen3_moe", None, "int8", {}, "only if model.layers.0.mlp.experts is quantised too"),
    ],
)
def test_what_no_public_layout_holds_is_saved_for_us_alone(
    tmp_path, family, experts_format, dense_format, options, reason
):
    model = quantised(family, experts_format, dense_format, **options)
    with pytest.warns(UserWarning, match=f"only moeroute.hf.load will read .*{reason}"):
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded = hf.load(tmp_path)
    assert packings(loaded) == packings(model)
    assert_same_state(loaded, values(model))
    assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def packings(model):
    return {name: packed_matrices(model.get_parameter(name)).packing for name in formats(model)}


@pytest.mark.filterwarnings("ignore:only moeroute.hf.load")
def test_our_own_layout_keeps_zero_points_and_is_checked(tmp_path):
    model = hf.load(int4_checkpoint(symmetric=False).write(tmp_path / "public"))
    model.model.layers[0].mlp.experts.down_proj = quantised(experts_format="int8").get_parameter(DOWN)
    model.save_pretrained(tmp_path)
    assert_same_state(hf.load(tmp_path), values(model))
    config = json.loads((tmp_path / "config.json").read_text())
    stored = config["quantization_config"]
    for change, message in [
        ({"version": 2}, "version must be 1"),
        ({"schemes": {}}, "has no scheme"),
        ({"schemes": stored["schemes"] | {DOWN: ["int3", 1, 32, False]}}, "must be a scheme"),
        ({"schemes": stored["schemes"] | {DOWN: ["int8", 0, 32, False]}}, "must be a scheme"),
        ({"schemes": stored["schemes"] | {DOWN: ["int4", 1, 32, False]}}, "down_proj.weight must be of shape"),
        ({"schemes": {name: [*scheme[:3], False] for name, scheme in stored["schemes"].items()}}, "zero_point"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": stored | change}))
        with pytest.raises(ArgumentError, match=message):
            hf.load(tmp_path)


def test_where_no_layout_fits_no_file_is_written(tmp_path):
    model = quantised("inkling2_text", dense_format=None, unpadded_vocab_size=64, num_hidden_layers=3)
    with pytest.raises(ArgumentError, match=r"no layout .*in another arrangement"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir()) and not hasattr(model.config, "quantization_config")


def test_a_model_with_transposed_weights_can_be_put_in_shared_memory():
    model = quantised("gpt_oss")
    expected = logits(model)
    assert all(parameter.is_shared() for parameter in model.share_memory().parameters())
    assert torch.equal(logits(model), expected)
