"""Splitting a layer's experts over ranks, and keeping DDP away from them."""

import hashlib
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moeroute.nn.layer import EXPERT_PARAMETERS, MoE
from moeroute.runtime import private
from moeroute.runtime.checks import check_choice
from moeroute.runtime.errors import ArgumentError, invalid
from moeroute.runtime.loading import import_module

Model = TypeVar("Model", bound=nn.Module)


def shard_experts(layer: MoE, group: "distributed.ProcessGroup | None" = None, *, mode: str = "all_to_all") -> MoE:
    """Keep only this rank's experts of `layer`, in place, as DTensors split the way `torch.chunk` splits.

    Every rank of `group` (by default, all) must make this call, before it builds its optimiser.

    Args:
        mode: "all_to_all" where each rank has its own tokens and loss. Expert gradients are then those of the mean of
            the ranks' losses, and the router's is left to DDP. "all_reduce" where every rank has the same tokens and
            loss. Every gradient is then that of one process.
    """
    import_module("moeroute.nn.share")  # It needs DTensor, which takes most of a second to import.
    from moeroute.nn.share import MODES, Share

    if not isinstance(layer, MoE):
        raise invalid("layer", "a moeroute.MoE", type(layer).__name__)
    group = _check_group(group)
    # Compared first, so that a mistake on one rank raises on all of them and leaves none waiting.
    dtypes = {f"dtype of {name}": parameter.dtype for name, parameter in layer.named_parameters()}
    _check_agreement(layer.options() | dtypes | {"mode": repr(mode), "being sharded": layer.share is not None}, group)
    check_choice("mode", mode, MODES)
    if layer.share is not None:
        raise invalid("layer", "whole", "sharded already")
    if mode == "all_reduce":
        _check_same_router(layer, group)

    share = Share(group, mode, layer.num_experts, _device_type(layer.down_proj.device, group))
    wholes = {name: getattr(layer, name) for name in EXPERT_PARAMETERS}
    parts = {name: nn.Parameter(share.take(whole), whole.requires_grad) for name, whole in wholes.items()}
    for name, part in parts.items():
        setattr(layer, name, part)
    layer.share = share
    return layer


def exclude_experts_from_ddp(model: Model, group: "distributed.ProcessGroup | None" = None) -> Model:
    """Tell DDP to neither broadcast nor average the sharded experts in `model`. `group` is DDP's."""
    if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
        raise invalid("model", "a module that is not yet wrapped in DDP", type(model).__name__)
    ranks = sorted(distributed.get_process_group_ranks(_check_group(group)))
    ignored = set()
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, MoE) and layer.share is not None:
            holders = sorted(distributed.get_process_group_ranks(layer.share.group))
            if holders != ranks:  # Nothing would keep the several copies of an expert equal.
                raise invalid(path or "model", f"sharded over DDP's ranks, {ranks}", f"sharded over {holders}")
            for name in EXPERT_PARAMETERS:
                # DDP looks for a top-level parameter with and without a leading dot, and torch.compile adds a prefix.
                key = f"{path}.{name}".removeprefix(".")
                ignored |= {key, f"{path}.{name}", f"{private.COMPILED_MODULE}.{key}"}
    private.hide_from_ddp(model, ignored)
    return model


def _check_group(group: Any) -> "distributed.ProcessGroup":
    if not distributed.is_available() or not distributed.is_initialized():
        raise ArgumentError("there is no process group: call torch.distributed.init_process_group first")
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise invalid("group", "a process group that includes this rank", repr(group))
    return group


def _gather(value: Any, group: "distributed.ProcessGroup") -> list[Any]:
    everyone: list[Any] = [None] * group.size()
    distributed.all_gather_object(everyone, value, group)
    return everyone


def _check_agreement(settings: dict[str, Any], group: "distributed.ProcessGroup") -> None:
    everyone = _gather(settings, group)
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if theirs.get(name) != value:
                actual = f"{value} on rank 0 and {theirs.get(name)} on rank {rank}"
                raise invalid(name, "the same on every rank", actual)


def _check_same_router(layer: MoE, group: "distributed.ProcessGroup") -> None:
    """Ranks that route differently would add up unrelated partial outputs."""
    for name in ("router_weight", "selection_bias"):
        if len(set(_gather(_checksum(getattr(layer, name)), group)) - {None}) > 1:
            raise ArgumentError(
                f'{name} must be the same on every rank for mode="all_reduce": seed the ranks alike, or load it first'
            )


def _checksum(tensor: torch.Tensor | None) -> bytes | None:
    if tensor is None or tensor.is_meta:
        return None
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data).digest()


def _device_type(current: torch.device, group: "distributed.ProcessGroup") -> str:
    """Where the experts will live: where they are if the group can send from there, or else where it sends best."""
    backends = dict(pair.split(":") for pair in distributed.get_backend_config(group).split(","))
    if current.type in backends:
        return current.type
    return next((device for device, backend in backends.items() if backend != "gloo"), "cpu")
