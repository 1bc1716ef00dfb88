"""Small checkpoints in the public layouts, and the weights that they stand for."""

import functools
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch

from support.hf import prompt, tiny_model, transformers

safetensors = pytest.importorskip("safetensors.torch")

EXPERTS = r".*experts\.\d+\.\w+\.weight"
ATTENTION = r".*self_attn\.[qkvo]_proj\.weight"


def small_model(family="qwen3_moe", hidden=64, width=32, experts=4, **options):
    sizes = dict.fromkeys(["intermediate_size", "moe_intermediate_size"], width)
    sizes |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], experts)
    known = transformers.CONFIG_MAPPING[family].__dataclass_fields__ if family in transformers.CONFIG_MAPPING else ()
    sizes = {name: size for name, size in sizes.items() if name in known}
    return tiny_model(family, **{"hidden_size": hidden, "num_hidden_layers": 1} | sizes | options)


@torch.no_grad()
def logits(model):
    return model(prompt(model.device), use_cache=False).logits


def formats(model):
    return {name: weight.format for name, weight in model.named_parameters() if hasattr(weight, "format")}


def values(model):
    state = model.state_dict().items()
    return {name: weight.dequantize() if hasattr(weight, "format") else weight for name, weight in state}


@functools.cache
def _floating_files(family, options):
    with tempfile.TemporaryDirectory() as folder:
        small_model(family, **dict(options)).save_pretrained(folder)
        config, weights = (Path(folder, name).read_bytes() for name in ("config.json", "model.safetensors"))
    return config, weights


class Checkpoint:
    """`tensors` and `config` are what is written, and `floating` is what those stand for."""

    def __init__(self, family="qwen3_moe", **options):
        config, weights = _floating_files(family, tuple(options.items()))
        self.config, self.floating = json.loads(config), safetensors.load(weights)
        self.tensors = dict(self.floating)

    def encode(self, pattern, encoder):
        """`encoder` gives a weight's parts by suffix, and their value."""
        for name in [name for name in self.floating if re.fullmatch(pattern, name)]:
            parts, self.floating[name] = encoder(self.tensors.pop(name))
            self.tensors |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
        return self

    def write(self, folder, shards=1):
        """Shards take the tensors in turn, so that a weight and its scales are in different files."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        homes = {name: files[index % shards] for index, name in enumerate(sorted(self.tensors))}
        for file in files:
            safetensors.save_file({k: v for k, v in self.tensors.items() if homes[k] == file}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        return folder

    def expected(self):
        """The state of the model that transformers makes of the floating values."""
        config = transformers.AutoConfig.for_model(**{k: v for k, v in self.config.items() if "ion_config" not in k})
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return kind.from_pretrained(None, config=config, state_dict=self.floating, dtype=torch.float32).state_dict()


def fp8(block=(128, 128), scale_dtype=torch.float32, scale_shape=None, suffix="_scale_inv"):
    """Every block has a scale of its own size, so that a misplaced one shows."""

    def encode(weight):
        (n, k), (rows, columns) = weight.shape[-2:], block
        exponents = torch.randint(-11, -7, (*weight.shape[:-2], -(-n // rows), -(-k // columns)))
        scales = (2.0**exponents * (1 + torch.rand(exponents.shape))).to(scale_dtype)
        each = scales.float().repeat_interleave(min(rows, n), -2).repeat_interleave(min(columns, k), -1)[..., :n, :k]
        codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"": codes, suffix: scales if scale_shape is None else scales.reshape(scale_shape)}, codes.float() * each

    return encode


def fp8_checkpoint(family="qwen3_moe", layers=f"{EXPERTS}|{ATTENTION}", sizes=(), **scheme):
    checkpoint = Checkpoint(family, **dict(sizes)).encode(layers, fp8(**scheme))
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    return checkpoint


def mxfp4_checkpoint():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def encode(weight):
        experts, k, n = weight.shape
        blocks = torch.randint(0, 256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    checkpoint = Checkpoint("gpt_oss", hidden=64, width=64).encode(r".*experts\.\w+_proj", encode)
    checkpoint.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return checkpoint


def compress(checkpoint, pattern, format, targets=("Linear",), scale_dtype=torch.float32, **weights):
    """By compressed-tensors' own compressor, whose decompressor then gives the value."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.QuantizationScheme(targets=list(targets), weights=weights, format=format)
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def encode(weight):
        n, k = weight.shape
        rows, columns = args.block_structure or (n if args.strategy == "tensor" else 1, args.group_size or k)
        blocks = weight.view(n // rows, rows, -1, min(columns, k))
        extremes = [blocks.amin((1, 3)), blocks.amax((1, 3))]
        scales, zeros = calculate_qparams(*(e.flatten() if args.strategy == "tensor" else e for e in extremes), args)
        given = {"weight": weight, "weight_scale": scales.to(scale_dtype).float(), "weight_zero_point": zeros}
        parts = compressor.compress(given, scheme)
        value = compressor.decompress(parts, scheme)["weight"].float()
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = parts["weight_scale"].to(scale_dtype)
        return {name.removeprefix("weight"): part for name, part in parts.items()}, value

    config = checkpoint.config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
    groups = config.setdefault("config_groups", {})
    groups[f"group_{len(groups)}"] = json.loads(scheme.model_dump_json())
    config |= {"format": format, "quantization_status": "compressed", "sparsity_config": {}, "transform_config": {}}
    return checkpoint.encode(pattern, encode)


def int4_checkpoint(**weights):
    return compress(Checkpoint(), f"{EXPERTS}|{ATTENTION}", "pack-quantized", num_bits=4, group_size=32, **weights)
