"""Each rank has its own tokens: a token goes once to each rank that has experts of it, and one sum comes back.

A forward pass has three collectives: the meeting, which carries the counts; the rows; and the sums. A small batch
goes to every rank, unsorted, and as a rule along with the stamp, which leaves two.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from moeroute.nn.agreement import Pass, Stage, as_bits, bits_of, when_computed
from moeroute.nn.dispatcher import Dispatcher, OwnExperts, with_backward
from moeroute.ops.permute import permute
from moeroute.ops.plan import Plan, make_plan
from moeroute.ops.unpermute import unpermute
from moeroute.runtime.checks import needs_gradient
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.memory import allocator

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_allocator = functools.cache(allocator)  # Ours spares a large CPU buffer most of its page faults.


class AllToAll(Dispatcher):
    mode = "all_to_all"

    def run(self, call: Pass, own: OwnExperts, tokens: Tensor, ids: Tensor, weights: Tensor, learns: bool) -> Tensor:
        row, count = _row_layout(tokens.dtype, tokens.shape[1], ids.shape[1]), tokens.shape[0]
        packed = row.pack(tokens, weights, ids)
        is_small = packed.nbytes <= call.most_room
        plan = _everywhere(count, call.size, ids.device) if is_small else self._to_owners(ids, call.size)
        needs = as_bits(needs_gradient(tokens), needs_gradient(weights), learns)
        ours, theirs, arrived = call.meet_and_wait(packed, rows=count if is_small else plan.counts, needs=needs)

        out = _Traffic(call, [stamp.rows for stamp in ours], [stamp.rows for stamp in theirs])
        back = _Traffic(call, out.received, out.sent)
        if not is_small:
            plan = plan._replace(row_to_slot=plan.row_to_slot[: sum(out.sent)])  # `trim` would wait a second time.
        if arrived is None:
            (arrived,) = out.exchange([permute(packed, plan)])
        *rows, row_ids = row.unpack(arrived)

        def to_the_tokens(grads: list[Tensor]) -> list[Tensor]:
            call.meet(Stage.BACKWARD_TO_THE_TOKENS)
            return [unpermute(grad, plan) for grad in back.exchange(grads)]

        def to_the_experts(grads: list[Tensor]) -> list[Tensor]:
            call.meet(Stage.BACKWARD_TO_THE_EXPERTS)
            return out.exchange(grads)

        needs = functools.reduce(operator.or_, [stamp.needs for stamp in theirs])  # Those of any rank.
        sources = _joining(tokens, needs & 1), _joining(weights, needs & 2)
        row_tokens, row_weights = with_backward(to_the_tokens, sources, rows)
        try:
            sums = own(row_tokens, row_ids, row_weights)
        except Exception:  # Such as running out of memory. The others are past the meeting, and wait for their sums.
            back.exchange([_failure(row_tokens)])
            raise
        (returned,) = back.exchange([sums.detach()])
        _check_no_failure(returned)
        return unpermute(with_backward(to_the_experts, [_joining(sums, needs)], [returned])[0], plan)

    def count_losses(self) -> int:
        return self.mesh.size()

    def _to_owners(self, ids: Tensor, ranks: int) -> Plan:
        """Slot r of a token goes to rank r if it has an expert there, so sums are added in the order of the ranks."""
        owners = ids.long() // self.per_rank
        return make_plan(owners.new_full((len(ids), ranks + 1), -1).scatter_(1, owners + 1, owners)[:, 1:], ranks)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)  # A later pass may save it for its backward.
def _everywhere(tokens: int, ranks: int, device: torch.device) -> Plan:
    return make_plan(torch.arange(ranks, device=device).expand(tokens, ranks), ranks)


class _RowLayout(NamedTuple):
    """How a token travels: its values, weights and ids side by side. Rows are aligned for vector loads."""

    dtypes: tuple[torch.dtype, ...]
    sizes: list[int]
    """In bytes: the values, padding, the weights, the ids and padding."""

    def pack(self, tokens: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """As int64."""
        values, *choice = (bits_of(part, torch.uint8) for part in (tokens, weights.to(self.dtypes[1]), ids))
        gap, tail = ([values.new_zeros((len(ids), size))] if size else [] for size in self.sizes[1::3])
        packed = _allocator(tokens.device, torch.uint8, sum(self.sizes))(tokens.shape[0])
        return torch.cat([values, *gap, *choice, *tail], 1, out=packed).view(torch.int64)

    def unpack(self, packed: Tensor) -> list[Tensor]:
        tokens, _, weights, ids, _ = bits_of(packed, torch.uint8).split_with_sizes(self.sizes, 1)
        return [part.view(dtype) for part, dtype in zip((tokens, weights, ids), self.dtypes, strict=True)]


@functools.cache
def _row_layout(dtype: torch.dtype, hidden: int, k: int) -> _RowLayout:
    wide = torch.promote_types(dtype, torch.float32)
    values, weights, ids = hidden * dtype.itemsize, k * wide.itemsize, k * 4
    return _RowLayout((dtype, wide, torch.int32), [values, -values % 16, weights, ids, -(weights + ids) % 16])


class _Traffic(NamedTuple):
    """Rows that this rank sends to, and receives from, each rank."""

    call: Pass
    sent: list[int]
    received: list[int]

    def exchange(self, tensors: list[Tensor]) -> list[Tensor]:
        arrivals = [_allocator(rows.device, rows.dtype, rows.shape[1])(sum(self.received)) for rows in tensors]
        pending: list[Any] = [
            distributed.all_to_all_single(into, rows.contiguous(), self.received, self.sent, self.call.group, True)
            for into, rows in zip(arrivals, tensors, strict=True)
        ]
        for work in pending:
            work.wait()
        return arrivals


def _joining(rows: Tensor, needed: int) -> Tensor:
    """If one rank needs a gradient through an exchange, all must join its backward pass, or that rank would hang."""
    return rows.detach().requires_grad_() if needed and not rows.requires_grad else rows


def _failure_bits(itemsize: int) -> int:
    """In each floating type, a NaN that no arithmetic makes."""
    return (1 << 8 * itemsize - 1) - 3


def _failure(like: Tensor) -> Tensor:
    return like.new_full(like.shape, _failure_bits(like.itemsize), dtype=_INTEGERS[like.itemsize]).view(like.dtype)


def _check_no_failure(sums: Tensor) -> None:
    def check(first_values: list[int]) -> None:
        if _failure_bits(itemsize) in first_values:
            raise ArgumentError("another rank raised an error while it applied its experts to this rank's tokens")

    itemsize = sums.itemsize
    when_computed(sums.view(_INTEGERS[itemsize]).select(1, 0), check)
