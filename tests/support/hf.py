"""Tiny random transformers models."""

import collections
import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

transformers = pytest.importorskip("transformers")

_SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    "intermediate_size_mlp": 16,
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers"], 0),
    "n_group": 4,
    "topk_group": 2,
    "initializer_range": 0.15,
}

# Each family's further options, and for a router that `patch` must leave alone, part of the reason.
FAMILIES = {
    "mixtral": ({}, None),
    "qwen2_moe": ({}, None),
    "qwen3_moe": ({"norm_topk_prob": True, "hidden_act": "gelu"}, None),
    "olmoe": ({"hidden_act": "relu2"}, None),
    "granitemoe": ({}, None),
    "gpt_oss": ({"swiglu_limit": 0.5}, None),
    "openai_privacy_filter": ({}, None),
    "deepseek_v2": ({"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}, None),
    "deepseek_v3": ({}, None),
    "deepseek_v4": ({"mlp_layer_types": ["moe"] * 2, "o_lora_rank": 16, "o_groups": 2, "swiglu_limit": 0.5}, None),
    "glm4_moe": ({"n_group": 1, "topk_group": 1, "hidden_act": "gelu_pytorch_tanh"}, None),
    "minimax_m2": ({}, None),
    "cohere2_moe": ({"expert_selection_fn": "sigmoid"}, None),
    "nemotron_h": ({"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 16}, None),
    "phimoe": ({}, "not a top-k"),
    "ernie4_5_moe": ({}, "layers of its own"),
    "hunyuan_v1_moe": ({}, "layers of its own"),
    "lfm2_moe": ({"layer_types": ["full_attention"] * 2}, "epsilon of 1e-06"),
    "ergo": ({}, "layers of its own"),
    "muse_spark_text": ({"moe_hidden_size": 16}, "not a linear map"),
    "llama4_text": ({}, "does not return just"),
}
FUSED = "moeroute.experts"
WITH_A_NORM = {"ergo", "muse_spark_text"}


def tiny_model(family, device="cpu", implementation="eager", **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config_class = transformers.CONFIG_MAPPING[family]
    known = {field.name for field in dataclasses.fields(config_class)}
    small = {name: value for name, value in _SMALL.items() if name in known}
    config = config_class(**small | FAMILIES.get(family, [{}])[0] | options)
    causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    model = auto_class.from_config(config, experts_implementation=implementation)
    for name, tensor in model.state_dict().items():  # Many start constant, which would hide a missing term.
        if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor.add_(torch.randn_like(tensor), alpha=0.05 if "bias" in name else 0.15)
    return model.to(device).eval()


def save_checkpoint(folder, family, vocabulary):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(vocabulary)}, vocabulary[0])
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    tokenizer.pad_token = vocabulary[0]
    tokenizer.save_pretrained(folder)
    tiny_model(family).save_pretrained(folder)


def prompt(device="cpu"):
    return torch.randint(2, 64, (2, 9), generator=torch.Generator().manual_seed(1)).to(device)


def output_and_gradients(model):
    model.zero_grad()
    output = model(prompt(model.device), use_cache=False)[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output))
    return {"output": output} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


class Operators(TorchDispatchMode):
    """Counts the operators that run inside it, by names such as "aten.mm"."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func.overloadpacket)] += 1
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def operators(module, *arguments):
    with Operators() as mode:
        module(*(arguments or [prompt(module.device)]))
    return mode.counts


def compiled(module, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend=backend)


def assert_gradients_change_no_bit(model):
    """Neither wanting them, nor recomputing for them."""
    with torch.no_grad():
        inferred = model(prompt(model.device), use_cache=False)[0]
    expected = output_and_gradients(model.train())
    assert torch.equal(expected["output"], inferred)
    for reentrant in (True, False):
        enable_checkpointing(model, use_reentrant=reentrant)
        torch.testing.assert_close(output_and_gradients(model), expected, rtol=0, atol=0)


def enable_checkpointing(model, **options):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options or None)
