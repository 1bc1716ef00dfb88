"""A whole model in each format, in turns with transformers in bfloat16: size, speed and distance from float32.

python benchmarks/formats.py [EXPERTS[+DENSE]]...
"""

import copy
import statistics
import time
from functools import partial
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeroute.hf
from model import DECODING_PROMPT, decoding_rate, in_turns, prefill_rate, prose
from moeroute.bench.report import machine_line
from moeroute.bench.results import describe_machine

CHOICES = ["bfloat16", "int8+int8", "int4+int8", "int4", "mxfp4+int8", "fp8+fp8"]
JUDGED_TOKENS = 896


def log_probabilities(model, ids):
    return model(ids).logits[0].float().log_softmax(-1)


def patched_copy(model, choice):
    """The copy, and the seconds that patching it took. It shares the weights that stay as they are."""
    experts, _, dense = choice.partition("+")
    shared = {id(weight): torch.nn.Parameter(weight, requires_grad=False) for weight in model.parameters()}
    twin, start = copy.deepcopy(model, shared), time.perf_counter()
    moeroute.hf.patch(twin, quantize=None if experts == "bfloat16" else experts, quantize_dense=dense or None)
    return twin, time.perf_counter() - start


@torch.no_grad()
def main(
    choices: Annotated[list[str] | None, typer.Argument(help=f"By default {', '.join(CHOICES)}.")] = None,
    checkpoint: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = 512,
    decode: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 32,
):
    text = partial(prose, AutoTokenizer.from_pretrained(checkpoint), device="cpu")
    judged, prompt, continued = text(JUDGED_TOKENS), text(prefill), text(DECODING_PROMPT + decode)
    exact = log_probabilities(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), judged)
    original = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    models = {"transformers": (original, None)} | {name: patched_copy(original, name) for name in choices or CHOICES}
    divergences = {}
    for name, (model, _) in models.items():  # Also the warm-up.
        divergences[name] = (exact.exp() * (exact - log_probabilities(model, judged))).sum(-1).mean()
        decoding_rate(model, continued[:, : DECODING_PROMPT + 1])

    def speeds(model):
        return {"Decoding": decoding_rate(model, continued), "Prefill": prefill_rate(model, prompt)}

    samples = in_turns({name: partial(speeds, model) for name, (model, _) in models.items()}, rounds, warm_up=False)
    table = Table(
        "Experts+dense", "MB", *(f"{label}, tokens/s" for label in samples), "KL", "Patching, s", title=checkpoint
    )
    table.caption = machine_line(describe_machine(torch.device("cpu")))
    for name, (model, seconds) in models.items():
        rates = ([statistics.median(figures[key]) for key in (name, "transformers")] for figures in samples.values())
        table.add_row(
            name,
            f"{sum(weight.nbytes for weight in model.parameters()) / 1e6:.0f}",
            *(f"{ours:.4g} ({ours / theirs:.2f}x)" for ours, theirs in rates),
            f"{divergences[name]:.4f}",
            "" if seconds is None else f"{seconds:.1f}",
        )
    Console(markup=False).print(table)


if __name__ == "__main__":
    typer.run(main)
