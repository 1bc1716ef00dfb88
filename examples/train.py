"""Train one MoE layer from a lopsided start: the loss falls and the load evens out.

python examples/train.py
"""

from typing import Annotated

import torch
import typer
from torch.nn import functional

import moeroute

HIDDEN, EXPERTS = 32, 8


def make_task(device):
    """Tokens come in clusters that share an offset, and each cluster has its own linear map to learn."""
    centres = (torch.randn(EXPERTS, HIDDEN) + 1.5 * torch.randn(HIDDEN)).to(device)
    maps = torch.randn(EXPERTS, HIDDEN, HIDDEN).to(device) / HIDDEN**0.5

    def sample(tokens):
        cluster = torch.randint(EXPERTS, (tokens,), device=device)
        noise = torch.randn(tokens, HIDDEN, device=device)
        return centres[cluster] + noise, (maps[cluster] @ noise.unsqueeze(2)).squeeze(2)

    return sample


def main(steps: Annotated[int, typer.Option(min=1)] = 400, device: str = "cpu"):
    torch.manual_seed(0)
    sample = make_task(device)
    layer = moeroute.MoE(HIDDEN, 64, EXPERTS, k=2, renormalize=True).to(device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)

    print("step    loss  busiest/mean  slots per expert")
    for step in range(steps + 1):
        x, target = sample(512)
        output, routing = layer(x, return_routing=True)
        loss = functional.mse_loss(output, target)
        balance = moeroute.load_balancing_loss(routing.logits, routing.expert_ids)
        optimizer.zero_grad()
        (loss + 0.1 * balance + 0.001 * moeroute.z_loss(routing.logits)).backward()
        optimizer.step()
        if step % 50 == 0 or step == steps:
            load = moeroute.expert_load(routing.expert_ids, EXPERTS)
            print(f"{step:4}  {loss.item():6.3f}  {load.max() / load.float().mean():12.2f}  {load.tolist()}")


if __name__ == "__main__":
    typer.run(main)
