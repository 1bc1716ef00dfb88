"""Every rank has the same tokens: each applies its own experts, and the partial outputs are added."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup


def run(
    own_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    group: ProcessGroup,
) -> Tensor:
    tokens, weights = _SumGradients.apply(group, tokens, weights)
    return _Sum.apply(group, own_experts(tokens, expert_ids, weights))


def _sums(group: ProcessGroup, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    totals = [None if tensor is None else tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    for work in [distributed.all_reduce(total, group=group, async_op=True) for total in totals if total is not None]:
        work.wait()
    return totals


class _Sum(torch.autograd.Function):
    """There is one loss, of which every rank has a copy, so its gradient needs no sum."""

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, partial: Tensor) -> Tensor | None:
        return _sums(group, [partial])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _SumGradients(torch.autograd.Function):
    """Passes on tensors that every rank has, and adds up the gradients that the ranks' experts give them."""

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        aliases = tuple(tensor.view_as(tensor) for tensor in tensors)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(alias for alias, needed in zip(aliases, needs, strict=True) if not needed))
        return aliases

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *_sums(ctx.group, [grad if needed else None for grad, needed in zip(grads, needs, strict=True)])
