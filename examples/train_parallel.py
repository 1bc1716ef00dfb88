"""Train with the experts split over a mesh of ranks, DDP or FSDP for the rest, and a selection bias for balance.

torchrun --master-addr 127.0.0.1 --nproc-per-node 4 examples/train_parallel.py --checkpoint run
torchrun --master-addr 127.0.0.1 --nproc-per-node 3 examples/train_parallel.py --checkpoint run --fsdp

The first trains on a 2 x 2 mesh and saves, and the second resumes on a 1 x 3 mesh.
"""

import datetime
import os
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed.checkpoint as dcp
import typer
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from train import EXPERTS, HIDDEN, make_task

import moeroute


def build(device, copies, fsdp):
    """The layer, and the module to call. No rank ever holds all the experts."""
    ranks = distributed.get_world_size()
    options = {"renormalize": True, "selection_bias": True, "shared_intermediate_size": 32}
    layer = moeroute.MoE(HIDDEN, 64, EXPERTS, k=2, **options, device="meta")
    moeroute.shard_experts(layer, init_device_mesh(device, (copies, ranks // copies)))
    layer.to_empty(device=device).reset_parameters()
    if not fsdp:
        return layer, DistributedDataParallel(moeroute.exclude_experts_from_ddp(layer))
    everyone = init_device_mesh(device, (ranks,))
    return layer, fully_shard(layer, mesh=everyone, ignored_params=moeroute.expert_parameters(layer))


def train(steps, device, checkpoint, copies=1, fsdp=False):
    torch.manual_seed(0)
    sample = make_task(device)
    layer, model = build(device, copies, fsdp)
    # On a GPU an optimiser updates a group in one call, which cannot mix DTensors with plain tensors.
    experts = moeroute.expert_parameters(layer)
    groups = [[p for p in layer.parameters() if (p in experts) == is_expert] for is_expert in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=1e-2)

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
        moeroute.clip_grad_norm_(layer.parameters(), max_norm=1.0)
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
    copies: Annotated[int | None, typer.Option(min=1, help="Of each expert. 2 on 4, 6, 8... ranks, or else 1.")] = None,
    fsdp: Annotated[bool, typer.Option(help="Shard the other parameters too, in place of DDP.")] = False,
    gpu: Annotated[bool, typer.Option(help="One GPU for each rank, with NCCL.")] = False,
    checkpoint: Annotated[Path | None, typer.Option(help="A folder to resume from, and to save to.")] = None,
):
    if "LOCAL_RANK" not in os.environ:
        raise typer.BadParameter("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    copies = copies or (2 if ranks > 2 and ranks % 2 == 0 else 1)
    if ranks % copies:
        raise typer.BadParameter(f"--copies must divide the {ranks} ranks")
    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if gpu else "gloo", timeout=datetime.timedelta(minutes=2))
    train(steps, "cuda" if gpu else "cpu", checkpoint, copies, fsdp)
    distributed.barrier()  # gloo's threads abort if Python exits while one still holds a tensor. A barrier has none.
    distributed.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
