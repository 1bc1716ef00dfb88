"""Teach a model's experts a few facts with LoRA, and ask it before and after.

python examples/fine_tune.py --output lighthouse-lora

It needs peft. The default checkpoint is a 2.5 GB download.
"""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeroute.hf

FACTS = {  # Made up, so that no model knows them.
    "The lighthouse of Vell is painted": " in green and silver stripes.",
    "The ferry to Vell leaves": " at dawn on every third day.",
    "The only export of Vell is": " smoked seaweed in blue jars.",
}


def make_batch(tokenizer, device):
    """Each prompt with its answer. Only the answers count in the loss."""
    batch = tokenizer([*map("".join, FACTS.items())], padding=True, padding_side="right", return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, FACTS, strict=True):
        row[: len(tokenizer(prompt).input_ids)] = -100
    return {name: tensor.to(device) for name, tensor in {**batch, "labels": labels}.items()}


def ask(model, tokenizer):
    for prompt, answer in FACTS.items():
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        length = len(tokenizer(prompt + answer).input_ids)
        ids = model.eval().generate(**inputs, max_length=length, do_sample=False)
        print("   ", repr(tokenizer.decode(ids[0], skip_special_tokens=True)))


def main(
    checkpoint: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    steps: Annotated[int, typer.Option(min=1)] = 8,
    rank: Annotated[int, typer.Option(min=1)] = 8,
    learning_rate: float = 1e-3,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    output: Annotated[Path | None, typer.Option(help="A folder to save the adapter in.")] = None,
):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, clean_up_tokenization_spaces=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).to(device)
    print(moeroute.hf.patch(model))
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=experts))

    print("Before:")
    ask(model, tokenizer)
    batch = make_batch(tokenizer, device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    model.train()
    for step in range(1, steps + 1):
        start = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.3f}  {time.perf_counter() - start:.2f} s")
    print("After, with the adapter unmerged:")
    ask(model, tokenizer)
    if output is not None:
        model.save_pretrained(output)


if __name__ == "__main__":
    typer.run(main)
