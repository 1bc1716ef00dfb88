"""Train with the experts split over ranks, DDP for the rest, and a selection bias to balance the load.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/train_parallel.py

With `--checkpoint FOLDER` it saves at the end, and a later run resumes from there on any number of ranks.
"""

import datetime
import os
import time
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed.checkpoint as dcp
import typer
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from train import EXPERTS, HIDDEN, make_task

import moeroute


def clip_gradients(experts, others, max_norm):
    """`clip_grad_norm_` over both lists, which it cannot take together."""
    of_experts, of_others = (get_total_norm([p.grad for p in part if p.grad is not None]) for part in (experts, others))
    norm = torch.hypot(of_experts.full_tensor(), of_others)
    for part in (experts, others):
        clip_grads_with_norm_(part, max_norm, norm)
    return norm


def train(steps, device, checkpoint):
    torch.manual_seed(0)
    sample = make_task(device)
    layer = moeroute.MoE(HIDDEN, 64, EXPERTS, k=2, renormalize=True, selection_bias=True, device="meta")
    moeroute.shard_experts(layer).to_empty(device=device).reset_parameters()  # No rank ever holds all the experts.
    model = DistributedDataParallel(moeroute.exclude_experts_from_ddp(layer))
    # On a GPU an optimiser updates a group in one call, which cannot mix DTensors with plain tensors.
    experts, others = [layer.gate_up_proj, layer.down_proj], [layer.router_weight]
    optimizer = torch.optim.AdamW([{"params": experts}, {"params": others}], lr=1e-2)

    def state():
        return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(layer, optimizer), strict=True))

    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(saved := state(), checkpoint_id=checkpoint)
        set_state_dict(layer, optimizer, **saved)

    torch.manual_seed(1 + distributed.get_rank())  # From here each rank has its own tokens.
    for step in range(steps + 1):
        x, target = sample(256)
        output, routing = model(x, return_routing=True)
        loss = functional.mse_loss(output, target)
        optimizer.zero_grad()
        loss.backward()
        clip_gradients(experts, others, max_norm=1.0)
        optimizer.step()
        load = moeroute.expert_load(routing.expert_ids, EXPERTS)
        distributed.all_reduce(load)
        moeroute.update_selection_bias(layer.selection_bias, load, rate=0.005)
        if distributed.get_rank() == 0 and (step % 50 == 0 or step == steps):
            print(f"step {step:4}  loss on rank 0 {loss.item():6.3f}  slots per expert {load.tolist()}")

    if checkpoint:
        dcp.save(state(), checkpoint_id=checkpoint)
    return loss.item()


def main(
    steps: Annotated[int, typer.Option(min=0)] = 300,
    gpu: Annotated[bool, typer.Option(help="One GPU for each rank, with NCCL.")] = False,
    checkpoint: Path | None = None,
):
    if "LOCAL_RANK" not in os.environ:
        raise typer.BadParameter("start this with torchrun")
    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if gpu else "gloo", timeout=datetime.timedelta(minutes=2))
    train(steps, "cuda" if gpu else "cpu", checkpoint)
    distributed.destroy_process_group()
    # DTensor keeps its mesh, and so gloo's threads, alive. They abort if Python exits while one is tidying up.
    time.sleep(0.2)


if __name__ == "__main__":
    typer.run(main)
