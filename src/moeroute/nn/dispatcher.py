"""What a way to bring tokens and experts together must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from moeroute.nn.agreement import Pass
from moeroute.runtime.checks import needs_gradient

OwnExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`apply_experts` with this rank's experts, on tokens, global ids and weights."""
Backward = Callable[[list[Tensor]], list[Tensor]]


class Dispatcher(ABC):
    """For a layer whose experts are split over the last axis of `mesh`, `per_rank` at a time."""

    mode: ClassVar[str]

    def __init__(self, mesh: DeviceMesh, per_rank: int) -> None:
        self.mesh, self.per_rank = mesh, per_rank

    @abstractmethod
    def run(self, call: Pass, own: OwnExperts, tokens: Tensor, ids: Tensor, weights: Tensor, learns: bool) -> Tensor:
        """Each token's weighted sum over the experts of all ranks. `learns` if this rank's need gradients."""

    @abstractmethod
    def count_losses(self) -> int:
        """How many different losses add to the gradients of an expert and its copies."""

    def averages_like(self, ranks: frozenset[int]) -> bool:
        """Whether a mean over `ranks`, as DDP and FSDP take it, is over the same losses as the experts' is."""
        return ranks == ranks_of(self.mesh)

    def check_replicated(self, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Raise on every rank if the rest of the layer does not suit."""


def ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def with_backward(backward: Backward, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Make each of `outputs` a function of its input. `backward` maps the gradients of those that need one.

    They share one node, so that every rank makes its collectives in one order.
    """
    return _WithBackward.apply(backward, outputs, *inputs) if needs_gradient(*inputs) else outputs


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.map_gradients, ctx.needs = backward, ctx.needs_input_grad[2:]
        aliases = tuple(output.detach() for output in outputs)
        ctx.mark_non_differentiable(*(alias for alias, needed in zip(aliases, ctx.needs, strict=True) if not needed))
        return aliases

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mapped = iter(ctx.map_gradients([grad for grad, needed in zip(grads, ctx.needs, strict=True) if needed]))
        return None, None, *(next(mapped) if needed else None for needed in ctx.needs)
