"""Load and run a model of gpt-oss-20b's shape, with random MXFP4 experts, from a checkpoint that this writes.

python benchmarks/real_size.py [--layers 24] [--quantize-dense int8]

The whole checkpoint takes 14 GB of disk until the script ends, and the model as much memory.
"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file
from transformers import GptOssConfig, GptOssForCausalLM

import moeroute.hf
from moeroute.cli.generate import peak_bytes, timed_generation, weight_bytes
from whole_runs import Runs, in_a_fresh_process, publish_medians

SHAPE = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}
EXPONENT = 119  # With it the weights have a deviation of about 0.02.


def random_tensors(name, shape):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        tensor = torch.empty(shape, dtype=torch.bfloat16)
        return {name: tensor.fill_(1) if "norm" in name else tensor.normal_(std=0.02)}
    experts, k, n = shape
    words = torch.empty(experts, n, k // 32, 2, dtype=torch.int64).random_(-(2**63), None)
    scales = torch.randint(EXPONENT, EXPONENT + 2, words.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": words.view(torch.uint8), f"{name}_scales": scales}


def write(folder, layers):
    """A shard for each layer and for each other tensor, so that writing needs little memory."""
    torch.manual_seed(0)
    config = GptOssConfig(**SHAPE, num_hidden_layers=layers, dtype="bfloat16", eos_token_id=None)
    with torch.device("meta"):
        state = GptOssForCausalLM(config).state_dict()
    shards, homes = {}, {}
    for name, tensor in state.items():
        shards.setdefault(".".join(name.split(".")[:3]), {})[name] = tensor.shape
    for index, shapes in enumerate(shards.values(), 1):
        tensors = {key: part for name, shape in shapes.items() for key, part in random_tensors(name, shape).items()}
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file)
        homes |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)


def measure(folder, quantize_dense, prompt_tokens, tokens):
    start = time.perf_counter()
    model = moeroute.hf.load(folder, quantize_dense=quantize_dense)
    figures = {"Loading, s": time.perf_counter() - start, "Weights, GB": weight_bytes(model) / 1e9}
    figures["Peak when loaded, GB"] = peak_bytes(model.device) / 1e9
    ids = torch.randint(model.config.vocab_size, (1, prompt_tokens), generator=torch.Generator().manual_seed(0))
    _, speeds = timed_generation(model, ids, tokens)
    figures["Peak in all, GB"] = peak_bytes(model.device) / 1e9
    figures |= {f"Prefill of {prompt_tokens}, tokens/s": speeds.prompt_rate, "Decoding, tokens/s": speeds.answer_rate}
    return {label: {"moeroute": figure} for label, figure in figures.items()}


def main(
    layers: Annotated[int, typer.Option(min=1)] = 24,
    quantize_dense: Annotated[str | None, typer.Option(help="A format for the attention and the head.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    tokens: Annotated[int, typer.Option(min=2, help="The tokens to generate.")] = 32,
    scratch: Annotated[Path | None, typer.Option(exists=True, help="A folder on disk for the checkpoint.")] = None,
    runs: Runs = 1,
):
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        in_a_fresh_process(write, folder, layers)
        title = f"gpt-oss-20b's shape, {layers} layers: mxfp4+{quantize_dense or 'bfloat16'}"
        publish_medians("model", title, partial(measure, folder, quantize_dense, prompt_tokens, tokens), runs)


if __name__ == "__main__":
    typer.run(main)
