"""A whole model before and after `moeroute.hf.patch`, in turns: decoding, prefill, loss and memory.

python benchmarks/model.py

The default checkpoint is a 2.5 GB download.
"""

import inspect
import resource
import statistics
import sys
import time
from collections import defaultdict
from pydoc_data.topics import topics
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeroute.hf
from moeroute.bench.report import machine_line
from moeroute.bench.results import describe_machine

SWITCHES = {"transformers": moeroute.hf.unpatch, "moeroute": moeroute.hf.patch}
DECODING_PROMPT = 32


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


def decoding_rate(model, ids):
    """The tokens are given, so that both contenders do the same work."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # By release.
    cache = {name: model(ids[:, :DECODING_PROMPT], logits_to_keep=1)[name]}
    start = clock(ids.device)
    for token in ids[:, DECODING_PROMPT:].split(1, 1):
        model(token, **cache).logits.argmax(-1).item()
    return (ids.shape[1] - DECODING_PROMPT) / (clock(ids.device) - start)


def peak_megabytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@torch.inference_mode()
def main(
    checkpoint: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    device: str = "cpu",
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = 512,
    decode: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 32,
):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).to(device)
    ids = prose(AutoTokenizer.from_pretrained(checkpoint), max(prefill, DECODING_PROMPT + decode), model.device)
    prompt, continued = ids[:, :prefill], ids[:, : DECODING_PROMPT + decode]
    for weight in model.parameters():
        weight.sum()  # Pages in a memory-mapped checkpoint, so that neither contender is charged for it.

    samples = defaultdict(lambda: defaultdict(list))
    for name, switch in SWITCHES.items():  # Also the warm-up. moeroute is second, so its peak includes Numba's.
        switch(model)
        samples["Loss"][name].append(model(prompt, labels=prompt).loss.item())
        decoding_rate(model, ids[:, : DECODING_PROMPT + 1])
        samples["Weights, MB"][name].append(model.get_memory_footprint() / 1e6)
        samples["Peak memory so far, MB"][name].append(peak_megabytes(model.device))
    for turn in track(range(rounds), "Timing", transient=True):
        for name in sorted(SWITCHES, reverse=turn % 2 == 1):
            SWITCHES[name](model)
            samples["Decoding, tokens/s"][name].append(decoding_rate(model, continued))
            samples[f"Prefill of {prefill}, tokens/s"][name].append(prefill_rate(model, prompt))

    table = Table("", *SWITCHES, "Ratio", title=f"{checkpoint}, {dtype}")
    table.caption = machine_line(describe_machine(model.device))
    for label, values in samples.items():
        before, after = (statistics.median(values[name]) for name in SWITCHES)
        table.add_row(label, f"{before:.4g}", f"{after:.4g}", f"{after / before:.3f}")
    Console(markup=False).print(table)


if __name__ == "__main__":
    typer.run(main)
