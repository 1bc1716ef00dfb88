"""`load` reads each public layout value for value, and refuses whatever it cannot."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch

from moeroute import ArgumentError, hf, use_backend
from support.checkpoints import (
    ATTENTION,
    EXPERTS,
    Checkpoint,
    compress,
    formats,
    fp8_checkpoint,
    int4_checkpoint,
    logits,
    mxfp4_checkpoint,
    small_model,
    values,
)
from support.hf import transformers

pytestmark = pytest.mark.usefixtures("one_thread")

BOTH = f"{EXPERTS}|{ATTENTION}"
DOWN = "model.layers.0.mlp.experts.2.down_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
RAGGED = (("hidden", 160), ("width", 136))
WHOLE = 1 << 20


def assert_loads(checkpoint, folder, experts, dense=None, shards=1):
    model = hf.load(checkpoint.write(folder, shards))
    torch.testing.assert_close(values(model), checkpoint.expected(), rtol=0, atol=0)
    found = formats(model)
    assert [format for name, format in found.items() if "experts" in name] == ([experts] * 2 if experts else [])
    assert found.get(QUERY) == dense
    assert not any(model.get_parameter(name).requires_grad for name in found)
    return model


@pytest.mark.parametrize(
    "scheme",
    [
        {"sizes": RAGGED},
        {"sizes": (("hidden", 256), ("width", 144)), "scale_dtype": torch.bfloat16},
        {"scale_dtype": torch.float8_e8m0fnu},
        {"block": (1, WHOLE), "scale_dtype": torch.float16},
        {"block": (1, WHOLE), "scale_shape": (-1,), "suffix": "_scale", "scale_dtype": torch.float64},
        {"block": (WHOLE, WHOLE), "scale_shape": (), "suffix": "_scale", "sizes": RAGGED, "family": "mixtral"},
    ],
    ids=["ragged blocks", "bfloat16 scales", "exponents", "by row", "by row, flat", "by matrix"],
)
def test_fp8(tmp_path, scheme):
    assert_loads(fp8_checkpoint(**scheme), tmp_path, "fp8", "fp8", shards=3)


def test_fp8_experts_in_one_tensor(tmp_path):
    assert_loads(fp8_checkpoint("granitemoe", r".*put_linear\.weight", RAGGED), tmp_path, "fp8")


def test_deepseek_v4s_float4_experts(tmp_path):
    def encode(weight):
        n, k = weight.shape
        pairs, exponents = torch.randint(0, 256, (n, k // 2)), torch.randint(119, 123, (n, k // 32))
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([pairs % 16, pairs // 16], 2).flatten(1)
        value = sizes[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
        return {"": pairs.byte().view(torch.int8), "!": exponents.byte().view(torch.float8_e8m0fnu)}, value

    checkpoint = fp8_checkpoint(layers=ATTENTION).encode(EXPERTS, encode)
    checkpoint.tensors = {name.replace(".weight!", ".scale"): part for name, part in checkpoint.tensors.items()}
    assert_loads(checkpoint, tmp_path, "mxfp4", "fp8")


def test_mxfp4_runs_as_its_floating_values_do(tmp_path):
    checkpoint = mxfp4_checkpoint()
    model = assert_loads(checkpoint, tmp_path, "mxfp4", shards=2)
    floating = small_model("gpt_oss", hidden=64, width=64)
    floating.load_state_dict(checkpoint.expected())
    with use_backend("reference"):
        torch.testing.assert_close(logits(model), logits(floating))


@pytest.mark.parametrize(
    ("held", "format", "weights"),
    [
        ("int4", "pack-quantized", {"num_bits": 4, "group_size": 32, "scale_dtype": torch.bfloat16}),
        ("int4", "pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "weight"}),
        ("int4", "naive-quantized", {"num_bits": 4, "strategy": "channel", "scale_dtype": torch.float16}),
        ("int8", "pack-quantized", {"strategy": "channel", "symmetric": False}),
        ("int8", "int-quantized", {"group_size": 32, "symmetric": False}),
        ("int8", "int-quantized", {"strategy": "tensor"}),
        ("fp8", "float-quantized", {"type": "float", "strategy": "channel"}),
        ("fp8", "float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 32]}),
        ("mxfp4", "mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}),
    ],
)
def test_compressed_tensors(tmp_path, held, format, weights):
    assert_loads(compress(Checkpoint(), BOTH, format, **weights), tmp_path, held, held, shards=2)


def test_each_layer_has_its_own_groups_scheme_and_what_cannot_stay_packed_is_expanded(tmp_path):
    checkpoint = compress(Checkpoint(), ATTENTION, "int-quantized", strategy="channel")
    compress(checkpoint, EXPERTS, "naive-quantized", ["re:.*experts"], num_bits=4, strategy="channel")
    compress(checkpoint, "lm_head.weight", "pack-quantized", ["lm_head"], num_bits=4, group_size=16, symmetric=False)
    compress(checkpoint, r".*(embed_tokens|gate)\.weight", "pack-quantized", ["Embedding"], group_size=32)
    assert len(formats(assert_loads(checkpoint, tmp_path, "int4", "int8"))) == 6


def test_experts_that_the_family_rearranges_are_quantised_a_layer_at_a_time(tmp_path):
    model = small_model("inkling2_text", unpadded_vocab_size=64, num_hidden_layers=3)
    model.save_pretrained(tmp_path)
    assert b"experts.w13_weight" in (tmp_path / "model.safetensors").read_bytes()  # With gate and up interleaved.
    hf.patch(model, quantize="int4")
    loaded = hf.load(tmp_path, quantize="int4")
    assert formats(loaded) == formats(model) != {}
    torch.testing.assert_close(values(loaded), values(model), rtol=0, atol=0)


def test_a_dense_layer_that_the_family_splits_is_expanded(tmp_path):
    assert_loads(fp8_checkpoint("sarvam_moe", rf"{EXPERTS}|.*query_key_value\.weight"), tmp_path, "fp8")


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    checkpoint = compress(Checkpoint("deepseek_v3", n_group=1, topk_group=1), EXPERTS, "pack-quantized", num_bits=4)
    expected = checkpoint.expected()
    checkpoint.config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.Config"}}
    with torch.inference_mode():
        model = hf.load(checkpoint.write(tmp_path))
    torch.testing.assert_close(values(model), expected, rtol=0, atol=0)


def test_llama4s_experts_are_stored_one_by_one(tmp_path):
    checkpoint, block = Checkpoint("llama4_text"), "model.layers.0.feed_forward.experts"
    gates, ups = checkpoint.floating.pop(f"{block}.gate_up_proj").mT.chunk(2, 1)
    matrices = {"gate_proj": gates, "up_proj": ups, "down_proj": checkpoint.floating.pop(f"{block}.down_proj").mT}
    checkpoint.floating |= {f"{block}.{e}.{n}.weight": m[e].contiguous() for n, m in matrices.items() for e in range(4)}
    checkpoint.tensors = dict(checkpoint.floating)
    compress(checkpoint, EXPERTS, "float-quantized", type="float", strategy="channel")
    found = values(hf.load(checkpoint.write(tmp_path)))
    wanted = [checkpoint.floating[f"{block}.3.{name}.weight"] for name in matrices]
    assert torch.equal(found[f"{block}.gate_up_proj"][3].T, torch.cat(wanted[:2]))
    assert torch.equal(found[f"{block}.down_proj"][3].T, wanted[2])


@pytest.mark.parametrize(("family", "format"), [("mixtral", "fp8"), ("granitemoe", "int4"), ("gpt_oss", "mxfp4")])
def test_quantising_on_the_way_in_equals_patching(tmp_path, family, format):
    model = small_model(family, hidden=160, width=96, tie_word_embeddings=family == "granitemoe")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    options = {"quantize": format, "quantize_dense": "int8"}
    loaded = hf.load(tmp_path, dtype="bfloat16", device_map="auto", **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16", device_map=loaded.device)
    hf.patch(model, **options)
    assert formats(loaded) == formats(model) and formats(loaded)["lm_head.weight"] == "int8"
    with use_backend("reference"):
        assert torch.equal(logits(loaded), logits(model))
    assert (loaded.generation_config.max_new_tokens, loaded.name_or_path, loaded.training) == (7, str(tmp_path), False)


def test_a_floating_checkpoint_loads_as_it_does_without_us(tmp_path):
    model = assert_loads(Checkpoint(), tmp_path, None)
    assert all(weight.requires_grad for weight in model.parameters())
    assert model.get_experts_implementation()[""] == "moeroute"


def test_what_is_stored_quantised_is_not_rounded_again(tmp_path):
    checkpoint = fp8_checkpoint(layers=EXPERTS)
    with pytest.warns(UserWarning, match="stay fp8"):
        model = hf.load(checkpoint.write(tmp_path), quantize="int4", quantize_dense="int8")
    assert (formats(model)["model.layers.0.mlp.experts.down_proj"], formats(model)[QUERY]) == ("fp8", "int8")


def test_options_reach_the_files_the_config_and_the_model(tmp_path):
    checkpoint = fp8_checkpoint()
    folder = checkpoint.write(tmp_path / "inner")
    (folder / "model.safetensors").unlink()
    torch.save(checkpoint.tensors, folder / "pytorch_model.v2.bin")
    options = {"subfolder": "inner", "variant": "v2", "attn_implementation": "eager", "num_experts_per_tok": 3}
    options |= {"low_cpu_mem_usage": True, "weights_only": True, "trust_remote_code": False, "torch_dtype": "auto"}
    model, info = hf.load(str(tmp_path), output_loading_info=True, **options)
    torch.testing.assert_close(values(model), checkpoint.expected(), rtol=0, atol=0)
    assert (model.config._attn_implementation, model.config.num_experts_per_tok) == ("eager", 3)
    assert not any(info.values())


def test_a_repository_is_found_in_the_hubs_cache(tmp_path):
    checkpoint, repository, commit = fp8_checkpoint(), tmp_path / "models--someone--model", "0" * 40
    for folder in "snapshots", "refs":
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    checkpoint.write(repository / "snapshots" / commit, shards=2)
    model = hf.load("someone/model", cache_dir=tmp_path, local_files_only=True)
    torch.testing.assert_close(values(model), checkpoint.expected(), rtol=0, atol=0)


def quantization(checkpoint):
    return checkpoint.config["quantization_config"]


def weights_config(checkpoint):
    return quantization(checkpoint)["config_groups"]["group_0"]["weights"]


def adding(name, tensor):
    return lambda checkpoint: checkpoint.tensors.update({name: tensor})


def changing(name, change):
    return lambda checkpoint: checkpoint.tensors.update({name: change(checkpoint.tensors[name]).contiguous()})


def dropping(pattern):
    return lambda c: [c.tensors.pop(name) for name in list(c.tensors) if re.search(pattern, name)]


def as_older_writers_did(checkpoint):
    config = checkpoint.config["compression_config"] = checkpoint.config.pop("quantization_config")
    config["config_groups"]["group_0"]["weights"] = {"num_bits": 4, "group_size": 32, "type": "INT", "actorder": False}
    checkpoint.tensors[f"{DOWN}_zero_point"] = torch.zeros(64, 1, dtype=torch.int8)
    checkpoint.tensors[f"{QUERY}_g_idx"] = torch.arange(64, dtype=torch.int32) // 32
    checkpoint.tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    checkpoint.tensors["model.layers.0.mlp.experts.2.down_proj.input_scale"] = torch.ones(1)
    dropping("_shape")(checkpoint)


@pytest.mark.parametrize(
    "vary",
    [
        as_older_writers_did,
        lambda c: quantization(c).update(config_groups={"W4A16": ["Linear"], **quantization(c)["config_groups"]}),
        lambda c: c.config.pop("dtype"),
        adding("model.layers.1.mlp.experts.0.up_proj.weight_packed", torch.ones(2, dtype=torch.int32)),
    ],
    ids=["older writers", "a preset", "no dtype", "a layer that the model does not use"],
)
def test_ordinary_variations_read_the_same(tmp_path, vary):
    checkpoint = int4_checkpoint()
    vary(checkpoint)
    assert_loads(checkpoint, tmp_path, "int4", "int4")


def ragged_fp8():
    return fp8_checkpoint(sizes=RAGGED)


def with_zeros():
    return int4_checkpoint(symmetric=False)


def granite():
    return Checkpoint("granitemoe")


def rotating(**settings):
    return lambda checkpoint: checkpoint.config["rope_parameters"].update(settings)


def one_floating_expert(checkpoint):
    dropping(DOWN)(checkpoint)
    checkpoint.tensors[DOWN] = checkpoint.floating[DOWN]


FAULTS = [
    (ragged_fp8, dropping(f"{DOWN}_scale"), f"lacks {DOWN}_scale_inv"),
    (ragged_fp8, dropping(f"{QUERY}_scale"), f"lacks {QUERY}_scale_inv"),
    (ragged_fp8, dropping(f"{DOWN}$"), f"lacks {DOWN}"),
    (ragged_fp8, dropping(DOWN), f"lacks {DOWN}, for expert 2"),
    (ragged_fp8, dropping(r"experts\.3\."), r"lacks model.layers.0.mlp.experts.3.\w+.weight"),
    (ragged_fp8, dropping("up_proj"), "lacks a projection, for expert 0 of .*gate_up_proj"),
    (ragged_fp8, dropping("down_proj"), "lacks model.layers.0.mlp.experts.0.down_proj.weight"),
    (ragged_fp8, dropping("model.norm"), "lacks model.norm.weight"),
    (ragged_fp8, changing(f"{DOWN}_scale_inv", lambda s: s[:1, :1]), rf"{DOWN}_scale_inv must be of shape \[2, 2\]"),
    (ragged_fp8, changing(f"{DOWN}_scale_inv", lambda s: s / 0), f"scales of {DOWN} must be finite"),
    (ragged_fp8, changing(f"{DOWN}_scale_inv", lambda s: s.int()), f"{DOWN}_scale_inv must be floating"),
    (ragged_fp8, changing(f"{DOWN}_scale_inv", lambda s: s.half()), "float16 in expert 2"),
    (ragged_fp8, changing(DOWN, lambda w: w.T), f"{DOWN} must be of shape"),
    (ragged_fp8, changing(DOWN, lambda w: w.float().to(torch.float8_e5m2)), f"{DOWN} must be torch.float8_e4m3fn"),
    (ragged_fp8, changing("model.norm.weight", lambda w: w[1:]), "model.norm.weight must be of shape"),
    (ragged_fp8, adding(DOWN.replace("2", "4"), torch.ones(1)), r"experts\.4\.down_proj.weight is one too many"),
    (ragged_fp8, adding(f"{DOWN}_scale", torch.ones(())), f"has both {DOWN}_scale"),
    (ragged_fp8, lambda c: quantization(c).update(quant_method="torchao", quant_type={"_type": "Int4Config"}), "Int4"),
    (ragged_fp8, one_floating_expert, f"{DOWN} is floating, but"),
    (ragged_fp8, lambda c: c.config.pop("quantization_config"), "weight is .*no quantization_config"),
    (ragged_fp8, lambda c: quantization(c).update(quant_method="gptq"), "but was 'gptq'"),
    (ragged_fp8, lambda c: quantization(c).update(quant_method="awq"), "but was 'awq'"),
    (ragged_fp8, lambda c: quantization(c).update(weight_block_size=128), "weight_block_size"),
    (mxfp4_checkpoint, dropping("down_proj_scales"), "lacks model.layers.0.mlp.experts.down_proj_scales"),
    (mxfp4_checkpoint, changing("model.layers.0.mlp.experts.down_proj_blocks", lambda b: b[1:]), "_blocks must be of"),
    (mxfp4_checkpoint, changing("model.layers.0.mlp.experts.down_proj_scales", lambda s: s | 255), "must be finite"),
    (with_zeros, dropping(f"{DOWN}_zero"), f"lacks {DOWN}_zero_point"),
    (with_zeros, lambda c: weights_config(c).update(symmetric=True), "_zero_point is not zero"),
    (int4_checkpoint, dropping(f"{DOWN}_packed"), f"lacks {DOWN}_packed"),
    (int4_checkpoint, changing(f"{DOWN}_shape", lambda s: s + 1), f"{DOWN}_shape must be"),
    (int4_checkpoint, adding(f"{QUERY}_g_idx", torch.arange(64) % 2), f"{QUERY}_g_idx is an activation reordering"),
    (int4_checkpoint, lambda c: weights_config(c).update(actorder="group"), "weight has activation reordering"),
    (int4_checkpoint, lambda c: weights_config(c).update(num_bits=3), "weight is 3-bit int"),
    (int4_checkpoint, lambda c: weights_config(c).update(num_bits=8), "weight_packed must be of shape"),
    (int4_checkpoint, lambda c: weights_config(c).update(group_size=64), "weight_scale must be of shape"),
    (int4_checkpoint, lambda c: weights_config(c).update(type="float", strategy="tensor_group"), "by tensor_group"),
    (int4_checkpoint, lambda c: quantization(c).update(sparsity_config={"format": "sparse-bitmask"}), "sparse"),
    (int4_checkpoint, lambda c: quantization(c).update(transform_config={"config_groups": {"u": {}}}), "rotations"),
    (lambda: compress(Checkpoint(), EXPERTS, "pack-quantized", group_size=16), lambda c: None, "must cover 32 inputs"),
    (int4_checkpoint, lambda c: weights_config(c).update(group_size=32.0), "damaged scheme"),
    (int4_checkpoint, lambda c: quantization(c)["config_groups"]["group_0"].update(targets=["re:("]), "is not that of"),
    (Checkpoint, lambda c: c.config.update(hidden_size="64"), "config.json.*hidden_size"),
    (Checkpoint, lambda c: c.config.update(num_key_value_heads=0), "config.num_key_value_heads"),
    (Checkpoint, lambda c: c.config.update(num_hidden_layers=10**9), "num_hidden_layers in config.json"),
    (Checkpoint, lambda c: c.config.update(num_local_experts=10**9), "num_local_experts in config.json"),
    (Checkpoint, lambda c: c.config.update(num_experts_per_tok=0), "num_experts_per_tok must be from 1 to 4"),
    (Checkpoint, lambda c: c.config.update(rms_norm_eps=math.nan), "config's rms_norm_eps must be finite"),
    (Checkpoint, lambda c: c.config.update(rms_norm_eps=-1.0), "rms_norm_eps must be at least 0"),
    (Checkpoint, rotating(rope_theta=0), "rope_parameters.rope_theta must be positive"),
    (Checkpoint, lambda c: c.config.update(rope_parameters=None, rope_theta=-1.0), "theta must be positive, but"),
    (Checkpoint, rotating(rope_theta={"__float__": "Infinity"}), "rope_theta must be finite"),
    (Checkpoint, rotating(rope_type="linear", factor=0.0), "rope_parameters must be .*'factor': 0.0"),
    (granite, lambda c: c.config.update(logits_scaling=0), "logits_scaling must be positive"),
    (granite, lambda c: c.config.update(residual_multiplier=-math.inf), "residual_multiplier must be finite"),
    (mxfp4_checkpoint, lambda c: c.config.update(swiglu_limit=math.nan), "swiglu_limit must be a number"),
    (Checkpoint, adding(QUERY.replace("weight", "bias"), torch.ones(32)), "q_proj.bias, but the config"),
    (Checkpoint, changing(DOWN, lambda w: w / 0), r"experts.down_proj\[2\].*finite"),
]


@pytest.mark.parametrize(("make", "damage", "message"), FAULTS, ids=[fault[2][-30:] for fault in FAULTS])
def test_a_fault_is_named(tmp_path, make, damage, message):
    checkpoint = make()
    damage(checkpoint)
    with pytest.raises(ArgumentError, match=message):
        hf.load(checkpoint.write(tmp_path), quantize="int8" if make is Checkpoint else None)


def test_settings_that_are_given_are_checked_like_stored_ones(tmp_path):
    config = transformers.AutoConfig.from_pretrained(Checkpoint().write(tmp_path), rms_norm_eps=math.inf)
    for options in {"config": config}, {"rms_norm_eps": math.inf}:
        with pytest.raises(ArgumentError, match="rms_norm_eps must be finite"):
            hf.load(tmp_path, **options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nemotron_h", {"time_step_limit": [0.0, math.inf]}),
        ("gpt_oss", {"swiglu_limit": math.inf, "best_validation_loss": math.nan}),
        ("granitemoe_swa", {"layer_rope_theta": [0]}),
    ],
)
def test_infinite_bounds_unused_keys_and_layers_without_rotation_load(tmp_path, family, settings):
    checkpoint = Checkpoint(family, experts=8)
    checkpoint.config |= settings
    assert logits(hf.load(checkpoint.write(tmp_path))).isfinite().all()


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "model.safetensors.index.json", "config.json"])
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    path = fp8_checkpoint().write(tmp_path, shards=2) / name
    whole = path.read_bytes()
    for length in len(whole) - 1, 20, 0:
        path.write_bytes(whole[:length])
        with pytest.raises(ArgumentError, match=name):
            hf.load(tmp_path)
    path.unlink()
    with pytest.raises(ArgumentError, match=name.removesuffix(".index.json")):
        hf.load(tmp_path)


def test_a_cut_generation_config_is_not_passed_over(tmp_path):
    (Checkpoint().write(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [5, ')
    with pytest.raises(ArgumentError, match=r"generation_config\.json is cut short"):
        hf.load(tmp_path)


def test_a_block_far_larger_than_its_matrix_takes_no_memory(tmp_path):
    checkpoint = fp8_checkpoint()
    quantization(checkpoint)["weight_block_size"] = [10**12, 10**12]
    assert_loads(checkpoint, tmp_path, "fp8", "fp8")


def test_bad_arguments(tmp_path):
    folder = Checkpoint().write(tmp_path / "model")
    for options, message in [
        ({"quantize": "int3"}, "quantize must be"),
        ({"quantize_dense": 8}, "quantize_dense must be"),
        ({"quantise": "int8"}, "quantise is not an option"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"ignore_mismatched_sizes": True}, "does not take ignore_mismatched_sizes"),
        ({"quantize": "int8", "device_map": {"model": "cpu", "lm_head": "disk"}}, "one device"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            hf.load(folder, **options)
    with pytest.raises(ArgumentError, match="absent"):
        hf.load(tmp_path / "absent")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3"}))
    with pytest.raises(ArgumentError, match="no experts"):
        hf.load(folder)
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ArgumentError, match="holds an adapter"):
        hf.load(folder)


_PEAK = """
import re, sys
sys.modules["triton"] = sys.modules["kernels"] = sys.modules["compressed_tensors"] = None
from moeroute import hf

def mebibytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

small, *folders = sys.argv[1:]
models = [hf.load(small, quantize="int4")]
for folder in folders:
    open("/proc/self/clear_refs", "w").write("5")
    before = mebibytes("VmRSS")
    models.append(hf.load(folder, quantize="int4"))
    print(mebibytes("VmHWM") - before - sum(weight.nbytes for weight in models[-1].parameters()) / 2**20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_packed_model_and_under_a_layer_more(tmp_path):
    sizes = {"hidden": 1024, "width": 512, "experts": 16, "num_hidden_layers": 6}  # A layer is 48 MiB.
    folders = [Checkpoint().write(tmp_path / "small")]
    for family in "qwen3_moe", "granitemoe":
        folders.append(tmp_path / family)
        small_model(family, **sizes).bfloat16().save_pretrained(folders[-1])
    run = subprocess.run([sys.executable, "-c", _PEAK, *folders], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    excesses = [float(line) for line in run.stdout.split()]
    assert len(excesses) == 2 and max(excesses) < 48, excesses
