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
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeroute.hf
from model import DECODING_PROMPT, GRANITE, decoding_rate, in_turns, prefill_rate, prose
from moeroute.cli.generate import weight_bytes
from whole_runs import Runs, publish_medians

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
def measure(choices, checkpoint, rounds, prefill, decode):
    text = partial(prose, AutoTokenizer.from_pretrained(checkpoint), device="cpu")
    judged, prompt, continued = text(JUDGED_TOKENS), text(prefill), text(DECODING_PROMPT + decode)
    exact = log_probabilities(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), judged)
    original = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    models = {"transformers": (original, None)} | {name: patched_copy(original, name) for name in choices}
    divergences = {}
    for name, (model, _) in models.items():  # Also the warm-up.
        divergences[name] = (exact.exp() * (exact - log_probabilities(model, judged))).sum(-1).mean()
        decoding_rate(model, continued[:, : DECODING_PROMPT + 1])

    def speeds(model):
        return {"Decoding": decoding_rate(model, continued), "Prefill": prefill_rate(model, prompt)}

    samples = in_turns({name: partial(speeds, model) for name, (model, _) in models.items()}, rounds, warm_up=False)
    figures = {}
    for name, (model, seconds) in models.items():
        figures[name] = {"MB": weight_bytes(model) / 1e6}
        for label, rates in samples.items():
            ours, theirs = (statistics.median(rates[key]) for key in (name, "transformers"))
            figures[name] |= {f"{label}, tokens/s": ours, f"{label} ratio": ours / theirs}
        figures[name] |= {"KL": divergences[name].item()} | ({} if seconds is None else {"Patching, s": seconds})
    return figures


def main(
    choices: Annotated[list[str] | None, typer.Argument(help=f"By default {', '.join(CHOICES)}.")] = None,
    checkpoint: str = GRANITE,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = 512,
    decode: Annotated[int, typer.Option(min=1, help="Tokens decoded in each round.")] = 32,
    runs: Runs = 1,
):
    work = partial(measure, choices or CHOICES, checkpoint, rounds, prefill, decode)
    publish_medians("model", f"{checkpoint} in each format: experts+dense", work, runs)


if __name__ == "__main__":
    typer.run(main)
