"""A whole model with and without moeroute, in turns.

python benchmarks/model.py                   decoding, prefill, loss and memory, before and after `patch`
python benchmarks/model.py lora-decoding     patched: a LoRA on the experts, merged and unmerged
python benchmarks/model.py lora-step         a training step of that LoRA, before and after `patch`
python benchmarks/model.py full-step         a training step of every weight, before and after `patch`
python benchmarks/model.py compiled          patched: eager decoding, and compiled with a static cache
python benchmarks/model.py replay            patched: plain decoding, and with its routing recorded or replayed

The default checkpoint is a 2.5 GB download. The LoRA measurements need peft.
"""

import contextlib
import copy
import inspect
import statistics
import time
from collections import defaultdict
from functools import partial
from pydoc_data.topics import topics
from typing import Annotated, Literal

import torch
import typer
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import moeroute.hf
from moeroute.cli.generate import peak_bytes, weight_bytes
from whole_runs import Runs, publish_medians

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SWITCHES = {"transformers": moeroute.hf.unpatch, "moeroute": moeroute.hf.patch}
DECODING_PROMPT = 32
DECODING = "Decoding, tokens/s"


def prose(tokenizer, length, device):
    """Token ids of English that every Python has: its reference manual's topics."""
    ids = tokenizer(topics["execmodel"] + topics["objects"] + topics["types"], return_tensors="pt").input_ids
    if ids.shape[1] < length:
        raise typer.BadParameter(f"the text has only {ids.shape[1]} tokens")
    return ids[:, :length].to(device)


def clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def prefill_rate(model, ids):
    start = clock(ids.device)
    model(ids, logits_to_keep=1)
    return ids.shape[1] / (clock(ids.device) - start)


def decoding_steps(model, ids, step=None, static_cache=None):
    """Yields each step's seconds. The tokens are given, so that both contenders do the same work."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # By release.
    step = model if step is None else step
    if static_cache is not None:
        static_cache.reset()
    cache = {name: model(ids[:, :DECODING_PROMPT], logits_to_keep=1, **{name: static_cache})[name]}
    for token in ids[:, DECODING_PROMPT:].split(1, 1):
        start = clock(ids.device)
        step(token.clone(memory_format=torch.contiguous_format), **cache).logits.argmax(-1).item()
        yield clock(ids.device) - start


def decoding_rate(*arguments):
    return 1 / statistics.fmean(decoding_steps(*arguments))


def step_seconds(model, ids):
    """With plain SGD, whose state takes no memory. Its rate is 0, so that every round sees the same weights."""
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    start = clock(ids.device)
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return clock(ids.device) - start


def with_lora(model, rank):
    """Both factors are random, as after training."""
    from peft import LoraConfig, get_peft_model

    experts = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    return get_peft_model(
        model, LoraConfig(r=rank, target_modules=[], target_parameters=experts, init_lora_weights=False)
    )


def in_turns(contenders, rounds, warm_up=True):
    """Each contender is a function that gives figures by their labels. The result is by label, and then by name."""
    samples = defaultdict(lambda: defaultdict(list))
    for turn in track(range(-warm_up, rounds), "Timing", transient=True):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            for label, figure in contenders[name]().items():
                samples[label][name] += [figure] if turn >= 0 else []
    return {label: {name: figures[name] for name in contenders} for label, figures in samples.items()}


def before_and_after(model, measure):
    def contend(switch):
        switch(model)
        return measure()

    return {name: partial(contend, switch) for name, switch in SWITCHES.items()}


@torch.inference_mode()
def inference(model, prompt, continued, rounds):
    def costs():  # Also the warm-up. moeroute is second, so its peak includes Numba's.
        loss = model(prompt, labels=prompt).loss.item()
        decoding_rate(model, continued[:, : DECODING_PROMPT + 1])
        weights = weight_bytes(model) / 1e6
        return {"Loss": loss, "Weights, MB": weights, "Peak memory so far, MB": peak_bytes(model.device) / 1e6}

    def speeds():
        prefill = f"Prefill of {prompt.shape[1]}, tokens/s"
        return {DECODING: decoding_rate(model, continued), prefill: prefill_rate(model, prompt)}

    once = in_turns(before_and_after(model, costs), 1, warm_up=False)
    return once | in_turns(before_and_after(model, speeds), rounds, warm_up=False)


def lora_decoding(model, continued, rank, rounds):
    moeroute.hf.patch(model)
    adapted = with_lora(model, rank)
    merged = copy.deepcopy(adapted).merge_and_unload()
    contenders = {
        "merged": lambda: {DECODING: decoding_rate(merged, continued)},
        f"unmerged, rank {rank}": lambda: {DECODING: decoding_rate(adapted.get_base_model(), continued)},
    }
    with torch.inference_mode():
        return in_turns(contenders, rounds)


def training(model, ids, rounds):
    def speed():
        return {f"Steps of {ids.shape[1]} tokens, tokens/s": ids.shape[1] / step_seconds(model, ids)}

    return in_turns(before_and_after(model.train(), speed), rounds)


@torch.no_grad()
def compiled_decoding(model, continued, rounds):
    moeroute.hf.patch(model)
    step, cache = torch.compile(model, fullgraph=True), StaticCache(model.config, max_cache_len=continued.shape[1])
    contenders = {
        "eager": lambda: {DECODING: decoding_rate(model, continued)},
        "compiled": lambda: {DECODING: decoding_rate(model, continued, step, cache)},
    }
    return in_turns(contenders, rounds)


@torch.inference_mode()
def replayed_decoding(model, continued, rounds):
    """The ids are the model's own, so the same experts run. The median step shows a small cost through the noise."""
    moeroute.hf.patch(model)
    with moeroute.hf.record_routing(model) as recording:
        decoding_rate(model, continued)
    blocks = {
        "Recording": partial(moeroute.hf.record_routing, model),
        "Replaying": partial(moeroute.hf.replay_routing, model, recording.expert_ids),
    }

    def speed(label, block):
        with block():
            return {f"{label}, tokens/s": 1 / statistics.median(decoding_steps(model, continued))}

    samples = {}
    for label, block in blocks.items():
        contenders = {"without": contextlib.nullcontext, "with": block}
        samples |= in_turns({name: partial(speed, label, block) for name, block in contenders.items()}, rounds, False)
    return samples


def measure(what, checkpoint, device, dtype, rounds, prefill, decode, train, rank, layers):
    torch.manual_seed(0)
    depth = {} if layers is None else {"num_hidden_layers": layers}
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, dtype), **depth).to(device)
    text = partial(prose, AutoTokenizer.from_pretrained(checkpoint), device=model.device)
    continued = text(DECODING_PROMPT + decode)
    for weight in model.parameters():
        weight.detach().sum()  # Pages in a memory-mapped checkpoint, so that neither contender is charged for it.

    match what:
        case "inference":
            samples = inference(model, text(prefill), continued, rounds)
        case "lora-decoding":
            samples = lora_decoding(model, continued, rank, rounds)
        case "lora-step" | "full-step":
            samples = training(with_lora(model, rank) if what == "lora-step" else model, text(train), rounds)
        case "compiled":
            samples = compiled_decoding(model, continued, rounds)
        case "replay":
            samples = replayed_decoding(model, continued, rounds)

    def with_ratio(figures):
        before, after = medians = [*map(statistics.median, figures.values())]
        return dict(zip(figures, medians, strict=True)) | {"Ratio": after / before}

    return {label: with_ratio(figures) for label, figures in samples.items()}


def main(
    what: Annotated[
        Literal["inference", "lora-decoding", "lora-step", "full-step", "compiled", "replay"], typer.Argument()
    ] = "inference",
    checkpoint: str = GRANITE,
    device: str = "cpu",
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = 512,
    decode: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 32,
    train: Annotated[int, typer.Option(min=2, help="Tokens in a training step.")] = 512,
    rank: Annotated[int, typer.Option(min=1, help="The LoRA's rank.")] = 8,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    runs: Runs = 1,
):
    settings = what, checkpoint, device, dtype, rounds, prefill, decode, train, rank, layers
    publish_medians("model", f"{checkpoint} in {dtype} on {device}: {what}", partial(measure, *settings), runs, device)


if __name__ == "__main__":
    typer.run(main)
