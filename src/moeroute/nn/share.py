"""One rank's share of a layer's experts."""

from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moeroute.nn import all_reduce, all_to_all
from moeroute.ops.experts import apply_experts
from moeroute.ops.projection import autocast_dtype
from moeroute.runtime.errors import ArgumentError

MODES = ("all_to_all", "all_reduce")


class Share:
    """Which experts this rank holds (`experts`, a range of ids), and how tokens reach them."""

    def __init__(self, group: ProcessGroup, mode: str, num_experts: int, device_type: str) -> None:
        self.group, self.mode = group, mode
        self.mesh = DeviceMesh.from_group(group, device_type)
        self.per_rank = -(-num_experts // group.size())
        self.experts = _chunk(range(num_experts), group.size(), group.rank())

    def __repr__(self) -> str:
        return f"<{self.mode}: {self.experts} on rank {self.group.rank()} of {self.group.size()}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group cannot be copied, and nothing here changes.

    def take(self, whole: Tensor) -> Tensor:
        """A DTensor of this rank's experts of `whole`, which it does not keep alive."""
        return self.wrap(whole[self.experts.start : self.experts.stop], whole.shape)

    def wrap(self, part: Tensor, shape: torch.Size) -> Tensor:
        """A DTensor of `shape` whose share on this rank is a copy of `part`."""
        part = part.detach().clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(part, self.mesh, [Shard(0)], shape=shape, stride=part.stride())

    def local(self, weight: Tensor) -> Tensor:
        return cast(DTensor, weight).to_local()

    def generator(self, device: torch.device) -> torch.Generator:
        """Ranks are seeded alike so that their routers agree, but their experts must still differ."""
        seed = int(torch.randint(2**31, (), device="cpu"))
        return torch.Generator(device).manual_seed(seed + self.group.rank())

    @torch.compiler.disable
    def apply_experts(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, *projections: Tensor, **options: Any
    ) -> Tensor:
        """`moeroute.apply_experts` over the experts of all ranks."""
        gate_up, down = map(self.local, projections)

        def own_experts(tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
            return apply_experts(tokens, expert_ids - self.experts.start, weights, gate_up, down, **options)

        if self.mode == "all_reduce":
            return all_reduce.run(own_experts, tokens, expert_ids, weights, self.group)

        learning = [weight for weight in (gate_up, down) if weight.requires_grad and torch.is_grad_enabled()]
        if self.group.size() > 1:
            for weight in learning:  # Every rank's loss adds to these, where DDP would take the mean.
                weight.register_hook(lambda grad: grad / self.group.size())
        if dtype := autocast_dtype(tokens):
            tokens = tokens.to(dtype)  # Before they travel, to halve the bytes.
        return all_to_all.run(own_experts, tokens, expert_ids, weights, self.group, self.per_rank, bool(learning))


def local_experts(key: str, stored: DTensor, wanted: range) -> Tensor:
    """The `wanted` experts of `stored`, whose mesh keeps the coordinate of the rank that pickled it."""
    mesh, local, held = stored.device_mesh, stored.to_local(), range(len(stored))
    for dim, (placement, rank) in enumerate(zip(stored.placements, mesh.get_coordinate() or (), strict=True)):
        if placement == Shard(0):
            held = _chunk(held, mesh.size(dim), rank)
        elif not placement.is_replicate():
            raise ArgumentError(f"{key} must be split by expert, but was placed as {stored.placements}")
    if any(expert not in held for expert in wanted):
        raise ArgumentError(
            f"{key} is one rank's shard, with the experts in {held}, but this layer needs those in {wanted}: "
            "save with torch.distributed.checkpoint, or gather with get_model_state_dict and full_state_dict=True"
        )
    return local[wanted.start - held.start :][: len(wanted)]


def _chunk(experts: range, ranks: int, rank: int) -> range:
    size = -(-len(experts) // ranks)
    return experts[rank * size : (rank + 1) * size]
