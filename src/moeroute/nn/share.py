"""One rank's share of a layer's experts."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from moeroute.nn import drawing, guards
from moeroute.nn.agreement import DTYPES, Pass, Stage, Stamp, as_bits, checksum, gather
from moeroute.nn.all_reduce import AllReduce
from moeroute.nn.all_to_all import AllToAll
from moeroute.nn.dispatcher import Dispatcher, ranks_of, with_backward
from moeroute.nn.fsdp import FsdpWatch
from moeroute.nn.optimizers import StepWatch, check_not_replaced
from moeroute.ops.experts import apply_experts
from moeroute.ops.projection import autocast_dtype
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime import private
from moeroute.runtime.checks import needs_gradient
from moeroute.runtime.errors import ArgumentError, invalid

DISPATCHERS: dict[str, type[Dispatcher]] = {way.mode: way for way in (AllToAll, AllReduce)}
_SAMPLED = 1024  # Values of each projection by which copies are compared. An optimiser step moves them all.


class Share:
    """Which experts this rank holds (`experts`, a range of ids), and how tokens reach them.

    `mesh`'s last axis, `group`, splits the experts. `number` tells this layer from the others.
    """

    def __init__(self, mesh: DeviceMesh, mode: str, num_experts: int, number: int) -> None:
        self.mesh, self.mode, self.num_experts, self.number = mesh, mode, num_experts, number
        *others, self.group = mesh.get_all_groups()
        self.experts = _chunk(range(num_experts), self.group.size(), self.group.rank())
        self._copies = [group for group in others if group.size() > 1]
        self.dispatcher = DISPATCHERS[mode](mesh, -(-num_experts // self.group.size()))
        self._formats: dict[str, QuantizedWeight] = {}
        """For each quantised projection, one of no experts. The parameter holds only the bytes."""
        self._fsdp, self._steps, self._deep_copies = FsdpWatch(), StepWatch(), 0
        drawing.install()

    def __repr__(self) -> str:
        return f"<{self.mode}: {self.experts} at {self.mesh.get_coordinate()} of a mesh {list(self.mesh.shape)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Share":
        """A mesh is not copied. The copy is another layer, with a number that every rank works out alike."""
        self._deep_copies += 1
        other = Share(self.mesh, self.mode, self.num_experts, abs(hash((self.number, self._deep_copies))))
        other._formats = dict(self._formats)
        return other

    def __reduce__(self) -> NoReturn:
        guards.refuse_to_save()

    def take(self, name: str, whole: Tensor) -> DTensor:
        """This rank's experts of `whole`, which is not kept alive."""
        if isinstance(whole, QuantizedWeight):
            self._formats[name], whole = whole.like(whole.packed[:0].clone()), whole.packed
        return self._wrap(whole[self.experts.start : self.experts.stop])

    def _wrap(self, part: Tensor) -> DTensor:
        part = part.detach().clone(memory_format=torch.contiguous_format)
        placements = [*[Replicate()] * (self.mesh.ndim - 1), Shard(0)]
        shape = torch.Size((self.num_experts, *part.shape[1:]))
        experts = DTensor.from_local(part, self.mesh, placements, shape=shape, stride=part.stride())
        guards.guard(experts)
        return experts

    def local(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's experts of a projection, as `apply_experts` takes them."""
        with torch.set_grad_enabled(needs_gradient(parameter)):  # Or a frozen one would pay for an autograd node too.
            part = cast(DTensor, parameter).to_local()
        return self._formats[name].like(part) if name in self._formats else part

    def match_first_copy(self, experts: DTensor) -> None:
        """As DDP does for the other parameters."""
        for group in self._copies:
            distributed.broadcast(experts.to_local(), group=group, group_src=0)

    def for_loading(self, key: str, name: str, stored: Tensor, parameter: Tensor) -> Tensor:
        """What this rank keeps of `stored`, or itself if it has the wrong shape, which PyTorch will report."""
        if stored.shape != (self.num_experts, *self.local(name, parameter).shape[1:]):
            return stored
        if isinstance(stored, DTensor):
            return self._wrap(local_experts(key, stored, self.experts))
        return self.take(name, stored)

    def for_saving(self, name: str, entry: Tensor) -> None:
        if name in self._formats:  # Only a whole QuantizedWeight says what its bytes mean.
            raise ArgumentError(
                "sharded quantised experts have no state_dict: save the whole layer's, which a sharded one can load"
            )
        guards.guard_entry(entry)

    def draw(self, fill: Callable[[Tensor, torch.Generator], None], experts: list[Tensor], rest: list[Tensor]) -> None:
        """Fill parameters from the first rank's seed, with values that do not depend on the mesh."""
        seed = gather(int(torch.randint(2**31, (), device="cpu")), self.mesh.get_all_groups())[0]
        if experts[0].is_meta:
            return
        generator = torch.Generator(experts[0].device).manual_seed(seed)
        for weight in rest:
            fill(whole := torch.empty(weight.shape, dtype=weight.dtype, device=generator.device), generator)
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.copy_(whole)
        for expert, *matrices in zip(self.experts, *(cast(DTensor, w).to_local() for w in experts), strict=True):
            generator.manual_seed(seed + 1 + expert)
            for matrix in matrices:
                fill(matrix, generator)

    def check_experts(self, name: str, parameter: Tensor) -> None:
        """Called when something replaces a projection."""
        if not isinstance(parameter, DTensor) or parameter.device_mesh != self.mesh:
            raise ArgumentError(f"{name} is sharded, and cannot be replaced: set or quantise it before shard_experts")

    def note_router(self, parameter: Tensor) -> None:
        """Called when something replaces the router, as FSDP does. During a pass it is a plain tensor again."""
        if self._fsdp.ranks is None and isinstance(parameter, DTensor):
            self._fsdp.ranks = ranks_of(parameter.device_mesh)

    def check_data_parallel(self, name: str, wrapper: str, ranks: frozenset[int]) -> None:
        """Otherwise nothing would keep the several copies of an expert equal, or their gradients to scale."""
        if not self.dispatcher.averages_like(ranks):
            requirement = f"sharded over {wrapper}'s ranks, {sorted(ranks)}"
            advice = "give shard_experts a DeviceMesh of them all, whose last axis splits the experts"
            raise invalid(name, requirement, f"sharded over {sorted(ranks_of(self.mesh))}: {advice}")

    @torch.compiler.disable
    def apply_experts(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        parameters: dict[str, Tensor],
        bias: Tensor | None,
        **options: Any,
    ) -> Tensor:
        """`moeroute.apply_experts` over the experts of all ranks. `bias` is only compared."""
        self._fsdp.search(parameters["down_proj"])
        projections = [self.local(name, parameter) for name, parameter in parameters.items()]
        if dtype := autocast_dtype(tokens):
            tokens = tokens.to(dtype)  # Before they travel, to halve the bytes.
        stamp = Stamp(self.number, DTYPES.index(tokens.dtype), ids.shape[1])
        if bias is not None and torch.is_grad_enabled():
            stamp = stamp._replace(selection_bias=checksum(bias.unsqueeze(1)))
        if learns := needs_gradient(*projections):
            call = self._training_pass(stamp._replace(stepped=self._steps.restart(parameters.values())), projections)
            projections = [*with_backward(functools.partial(self._average, call), projections, projections)]
        else:  # Copies that only serve need not keep in step.
            call = Pass(self.group, (), stamp, tokens.device)

        def own(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            with self._mixed_precision(tokens):
                return apply_experts(tokens, ids - self.experts.start, weights, *projections, **options)

        return self.dispatcher.run(call, own, tokens, ids, weights, learns)

    def _training_pass(self, stamp: Stamp, projections: Sequence[Tensor]) -> Pass:
        if self._fsdp.ranks is not None:
            self.check_data_parallel("the experts", "FSDP", self._fsdp.ranks)
        if (ddp := private.running_ddp()) is not None:
            check_not_replaced("DDP", private.parameters_of_ddp(ddp))
            ranks = frozenset(distributed.get_process_group_ranks(ddp.process_group))
            self.check_data_parallel("the experts", "DDP", ranks)
        if self._copies:
            learning = [weight.detach().reshape(-1) for weight in projections if weight.requires_grad]
            sample = torch.cat([values[:: len(values) // _SAMPLED | 1] for values in learning]).view(-1, 1)
            stamp = stamp._replace(learning=as_bits(*(w.requires_grad for w in projections)), experts=checksum(sample))
        return Pass(self.group, self._copies, stamp, projections[0].device)

    def _average(self, call: Pass, grads: list[Tensor]) -> list[Tensor]:
        """Turn the sum of the losses that reached this copy into the mean of all, as DDP has it for the rest."""
        grads = [grad.contiguous() for grad in grads]  # They are fresh from our own operator, so ours to change.
        if (losses := self.dispatcher.count_losses()) > 1:
            for grad in grads:
                grad.div_(losses)
        if self._copies:
            call.meet(Stage.AVERAGING_GRADIENTS)
        for group in self._copies:
            for work in [distributed.all_reduce(grad, group=group, async_op=True) for grad in grads]:
                work.wait()
        return grads

    def _mixed_precision(self, tokens: Tensor) -> contextlib.AbstractContextManager[Any]:
        """FSDP's policy casts the tokens but not what it ignores. Autocast rounds the experts as they are read."""
        if self._fsdp.ranks is None or tokens.itemsize != 2:
            return contextlib.nullcontext()
        return torch.autocast(tokens.device.type, tokens.dtype)


def local_experts(key: str, stored: DTensor, wanted: range) -> Tensor:
    """The `wanted` experts of `stored`, whose mesh keeps the coordinate of the rank that made it."""
    mesh, local, held = stored.device_mesh, stored.to_local(), range(len(stored))
    for dim, (placement, rank) in enumerate(zip(stored.placements, mesh.get_coordinate() or (), strict=True)):
        if placement == Shard(0):
            held = _chunk(held, mesh.size(dim), rank)
        elif not placement.is_replicate():
            raise ArgumentError(f"{key} must be split by expert, but was placed as {stored.placements}")
    if any(expert not in held for expert in wanted):
        raise ArgumentError(
            f"{key} is one rank's shard, with the experts in {held}, but this layer needs those in {wanted}: "
            + guards.WAYS_TO_SAVE
        )
    return local[wanted.start - held.start :][: len(wanted)]


def _chunk(experts: range, ranks: int, rank: int) -> range:
    size = -(-len(experts) // ranks)
    return experts[rank * size : (rank + 1) * size]
