"""Generate text before and after `moeroute.hf.patch`, and draw each layer's expert load.

python examples/generate.py --prompt "Why is the sky blue?"

The default checkpoint is a 2.5 GB download.
"""

import time
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.panel import Panel
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeroute.hf
from moeroute.cli.generate import draw_loads, printable

console = Console(markup=False, emoji=False, highlight=False)


def generate(model, inputs, tokens):
    """The prompt with its continuation, and new tokens per second."""
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # Reads the weights in and compiles the kernels.
    start = time.perf_counter()
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False).cpu()
    return ids, (ids.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - start)


def main(
    prompt: str = "Explain in three sentences how a mixture-of-experts model works.",
    checkpoint: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 64,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, clean_up_tokenization_spaces=False)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).to(device)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)

    def show(name):
        ids, rate = generate(model, inputs, tokens)
        answer = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        console.print(Panel(Text(printable(answer)), title=f"{name}: {rate:.1f} tokens/s"))
        return ids, rate

    _, before = show("transformers")
    report = moeroute.hf.patch(model)
    console.print(str(report))
    ids, after = show("moeroute")
    console.print(f"{after / before:.2f}x as fast, with the prompt's time included.\n")
    with moeroute.hf.record_routing(model) as recording, torch.inference_mode():
        model(ids.to(device), logits_to_keep=1)
    draw_loads(recording.load)


if __name__ == "__main__":
    typer.run(main)
