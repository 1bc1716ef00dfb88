"""Splitting a layer's experts over ranks, and keeping DDP and FSDP away from them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moeroute.nn.layer import EXPERT_PARAMETERS, MoE, format_of, is_distributed
from moeroute.runtime import private
from moeroute.runtime.checks import check_choice
from moeroute.runtime.errors import ArgumentError, invalid
from moeroute.runtime.loading import import_module

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from moeroute.nn.share import Share

Model = TypeVar("Model", bound=nn.Module)
_next_number = 0


def shard_experts(layer: MoE, group: "ProcessGroup | DeviceMesh | None" = None, *, mode: str = "all_to_all") -> MoE:
    """Keep only this rank's experts of `layer`, in place, as DTensors split the way `torch.chunk` splits.

    Every rank of `group` must make this call, before it builds its optimiser.

    Args:
        group: by default, all ranks. A mesh splits the experts over its last axis and copies them over the others.
        mode: "all_to_all" where each rank has its own tokens and loss, or "all_reduce" where the ranks along the last
            axis have the same. Expert gradients are those of the mean of the losses. The rest is left to DDP or FSDP.
    """
    global _next_number
    import_module("moeroute.nn.share")  # It needs DTensor, which takes most of a second to import.
    from moeroute.nn.agreement import check_same, gather
    from moeroute.nn.optimizers import replacements
    from moeroute.nn.share import DISPATCHERS, Share

    if not isinstance(layer, MoE):
        raise invalid("layer", "a moeroute.MoE", type(layer).__name__)
    wholes = {name: getattr(layer, name) for name in EXPERT_PARAMETERS}
    mesh = _as_mesh(group, layer.down_proj.device)
    groups = mesh.get_all_groups()
    # Compared first, so that a mistake on one rank raises on all of them and leaves none waiting.
    check_same(_settings(layer) | {"mode": repr(mode)}, groups)
    check_choice("mode", mode, DISPATCHERS)
    if layer.share is not None:
        raise invalid("layer", "whole", "sharded already")
    if any(map(is_distributed, wholes.values())):
        raise invalid("layer", "whole", "distributed already: call shard_experts before fully_shard")
    if not all(isinstance(whole, nn.Parameter) for whole in wholes.values()):
        raise invalid("the experts' projections", "parameters", "computed, as by a parametrisation")
    is_sorted = mesh.get_local_rank(mesh.ndim - 1) == mesh.get_coordinate()[-1]  # type: ignore[index]
    numbers, are_meta, are_sorted = zip(
        *gather((_next_number, layer.down_proj.is_meta, is_sorted), groups), strict=True
    )
    if not all(are_sorted):
        raise invalid("the mesh", "in the order of its last axis's process groups", mesh.mesh.tolist())

    share = Share(mesh, mode, layer.num_experts, max(numbers))
    rest = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    share.dispatcher.check_replicated({name: tensor for name, tensor in rest if name not in wholes})
    parts = {name: share.take(name, whole) for name, whole in wholes.items()}
    for name, whole in wholes.items():
        if not any(are_meta):
            share.match_first_copy(parts[name])
        if whole not in replacements or replacements[whole].device_mesh != mesh:  # Tied experts stay tied.
            replacements[whole] = nn.Parameter(parts[name], whole.requires_grad)
    for name, whole in wholes.items():
        setattr(layer, name, replacements[whole])
    share.note_router(layer.router_weight)
    layer.share, _next_number = share, share.number + 1
    return layer


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters in `model` that `shard_experts` has split, for FSDP's `ignored_params` and optimiser groups."""
    return {getattr(layer, name) for _, layer, _ in _sharded_layers(model) for name in EXPERT_PARAMETERS}


def exclude_experts_from_ddp(model: Model, group: "ProcessGroup | None" = None) -> Model:
    """Tell DDP to neither broadcast nor average the sharded experts in `model`. `group` is DDP's."""
    if isinstance(model, DistributedDataParallel):
        raise invalid("model", "a module that is not yet wrapped in DDP", type(model).__name__)
    ranks = frozenset(distributed.get_process_group_ranks(_check_group(group)))
    ignored = set()
    for path, _, share in _sharded_layers(model):
        share.check_data_parallel(path or "model", "DDP", ranks)
        for name in EXPERT_PARAMETERS:
            # DDP looks for a top-level parameter with and without a leading dot, and torch.compile adds a prefix.
            key = f"{path}.{name}".removeprefix(".")
            ignored |= {key, f"{path}.{name}", f"{private.COMPILED_MODULE}.{key}"}
    private.hide_from_ddp(model, ignored)
    return model


def _sharded_layers(model: nn.Module) -> Iterator[tuple[str, MoE, "Share"]]:
    if not isinstance(model, nn.Module):
        raise invalid("model", "a module", type(model).__name__)
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, MoE) and layer.share is not None:
            yield path, layer, layer.share


def _settings(layer: MoE) -> dict[str, Any]:
    settings = layer.options() | {"being sharded": layer.share is not None}
    for name, parameter in layer.named_parameters():
        settings |= {f"dtype of {name}": parameter.dtype, f"format of {name}": format_of(parameter)}
    return settings


def _check_group(group: Any, kinds: str = "a process group") -> "ProcessGroup":
    if not distributed.is_available() or not distributed.is_initialized():
        raise ArgumentError("there is no process group: call torch.distributed.init_process_group first")
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise invalid("group", f"{kinds} that includes this rank", repr(group))
    return group


def _as_mesh(group: Any, device: torch.device) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(group, DeviceMesh) and group.get_coordinate() is not None:
        return group
    group = _check_group(group, "a process group or a DeviceMesh")
    # The experts will live where they are if the group can send from there, or else where it sends best.
    backends = dict(pair.split(":") for pair in distributed.get_backend_config(group).split(","))
    best = next((device_type for device_type, backend in backends.items() if backend != "gloo"), "cpu")
    return DeviceMesh.from_group(group, device.type if device.type in backends else best)
