"""Each rank has its own tokens: a token goes once to each rank that has experts of it, and one sum comes back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from moeroute.ops.permute import permute
from moeroute.ops.plan import make_plan
from moeroute.ops.unpermute import unpermute
from moeroute.runtime.checks import needs_gradient
from moeroute.runtime.errors import invalid
from moeroute.runtime.memory import allocator

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class _Traffic(NamedTuple):
    """Rows that this rank sends to, and receives from, each rank."""

    group: ProcessGroup
    sent: list[int]
    received: list[int]

    def reversed(self) -> "_Traffic":
        return _Traffic(self.group, self.received, self.sent)

    def _landing(self, rows: Tensor) -> Tensor:
        """From our allocator, which spares a large CPU buffer most of its page faults."""
        return allocator(rows.device, rows.dtype, rows.shape[1])(sum(self.received))

    def exchange(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        arrivals = [None if rows is None else self._landing(rows) for rows in tensors]
        pending: list[Any] = [
            distributed.all_to_all_single(into, rows.contiguous(), self.received, self.sent, self.group, async_op=True)
            for into, rows in zip(arrivals, tensors, strict=True)
            if into is not None and rows is not None
        ]
        for work in pending:
            work.wait()
        return arrivals


def run(
    own_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    group: ProcessGroup,
    per_rank: int,
    experts_learn: bool,
) -> Tensor:
    """`expert_ids` are global, or -1. Rank r has the `per_rank` experts from r * per_rank on."""
    plan = make_plan(_destinations(expert_ids, per_rank, group.size()), group.size())
    needs = (needs_gradient(tokens), needs_gradient(weights), experts_learn)
    traffic, needs = _exchange_counts(plan.counts, needs, tokens.dtype, group)
    plan = plan._replace(row_to_slot=plan.row_to_slot[: sum(traffic.sent)])  # `trim` would wait a second time.

    # Ids are exact in float32, so they can travel with the weights.
    choices = torch.cat([weights, expert_ids.to(weights.dtype)], 1)
    rows, choices = _Exchange.apply(
        traffic, _joining(permute(tokens, plan), needs[0]), _joining(permute(choices, plan), needs[1])
    )
    weights, expert_ids = choices.chunk(2, 1)
    sums = own_experts(rows, expert_ids.int(), weights)
    (sums,) = _Exchange.apply(traffic.reversed(), _joining(sums, any(needs)))
    return unpermute(sums, plan)


def _destinations(expert_ids: Tensor, per_rank: int, ranks: int) -> Tensor:
    """Each slot's rank, or -1 where an earlier slot of the token goes there already."""
    owners = expert_ids // per_rank
    columns = owners.long() + 1
    slots = torch.arange(owners.shape[1], dtype=owners.dtype, device=owners.device).expand_as(owners)
    first_slot = owners.new_full((owners.shape[0], ranks + 1), owners.shape[1])
    first_slot.scatter_reduce_(1, columns, slots, "amin")
    return owners.where(first_slot.gather(1, columns) == slots, -1)


def _exchange_counts(
    counts: Tensor, needs: tuple[bool, bool, bool], dtype: torch.dtype, group: ProcessGroup
) -> tuple[_Traffic, tuple[bool, bool, bool]]:
    """The traffic, and whether *any* rank has each need. This is the layer's one wait for the device.

    A message is one integer:  | count | dtype: 2 bits | needs: 3 bits |
    """
    messages = counts.new_empty((2, group.size()), dtype=torch.int64)
    header = _DTYPES.index(dtype) << 3 | sum(need << bit for bit, need in enumerate(needs))
    messages[0].copy_(counts).mul_(1 << 5).add_(header)
    distributed.all_to_all_single(messages[1], messages[0], group=group)
    outgoing, incoming = messages.tolist()
    dtypes = [_DTYPES[message >> 3 & 3] for message in incoming]
    if len(set(dtypes)) > 1:
        raise invalid("the dtype of x", "the same on every rank", dtypes)
    tokens, weights, experts = (any(message >> bit & 1 for message in incoming) for bit in range(3))
    traffic = _Traffic(group, [message >> 5 for message in outgoing], [message >> 5 for message in incoming])
    return traffic, (tokens, weights, experts)


def _joining(rows: Tensor, needed: bool) -> Tensor:
    """If one rank needs a gradient through an exchange, all must join its backward pass, or that rank would hang."""
    return rows.detach().requires_grad_() if needed and not rows.requires_grad else rows


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that every rank makes the backward collectives in one order."""

    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        ctx.traffic = traffic
        arrivals = traffic.exchange(tensors)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(rows for rows, needed in zip(arrivals, needs, strict=True) if not needed))
        return tuple(arrivals)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[1:], strict=True)]
        return None, *ctx.traffic.reversed().exchange(wanted)
