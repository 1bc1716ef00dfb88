"""The fastest ways we know to do moeroute's work in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32
from torch.nn import functional

from moeroute import Groups

Pair = tuple[Tensor, Tensor]


def _top(values: Tensor, k: int) -> Pair:
    return values.max(-1, keepdim=True) if k == 1 else values.topk(k)


def _normalized(weights: Tensor, renormalize: bool) -> Tensor:
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights


def softmax_topk(logits: Tensor, k: int, renormalize: bool) -> Pair:
    weights, ids = _top(logits.softmax(-1, dtype=float32), k)
    return _normalized(weights, renormalize), ids


def topk_softmax(logits: Tensor, k: int, renormalize: bool) -> Pair:
    best, ids = _top(logits, k)
    return best.softmax(-1, dtype=float32) if renormalize else logits.softmax(-1, dtype=float32).gather(-1, ids), ids


def softmax_sort(logits: Tensor, k: int, renormalize: bool) -> Pair:
    weights, ids = logits.softmax(-1, dtype=float32).sort(descending=True)
    return _normalized(weights[..., :k], renormalize), ids[..., :k]


def biased_topk(logits: Tensor, k: int, bias: Tensor, scale: float, **fixed: Any) -> Pair:
    scores = logits.float().sigmoid()
    _, ids = _top(scores.detach() + bias, k)
    return _normalized(scores.gather(1, ids), True) * scale, ids


def masked_groups(logits: Tensor, k: int, bias: Tensor, groups: Groups, scale: float, **fixed: Any) -> Pair:
    """The usual form: rate groups by `topk`, and mask the experts of those that lose."""
    scores = logits.float().sigmoid()
    ratings = (scores.detach() + bias).unflatten(1, (groups.count, -1))
    worth = _top(ratings, groups.top)[0].sum(-1)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter(1, worth.topk(groups.keep, sorted=False).indices, False)
    _, ids = _top(ratings.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    return _normalized(scores.gather(1, ids), True) * scale, ids


def gathered_groups(logits: Tensor, k: int, bias: Tensor, groups: Groups, scale: float, **fixed: Any) -> Pair:
    """Rate groups by vectorised maxima, and search only the groups that win."""
    scores = logits.float().sigmoid()
    ratings = (scores.detach() + bias).unflatten(1, (groups.count, -1))
    size = ratings.shape[-1]
    worth, best = ratings.max(-1)
    if groups.top == 2:
        worth = worth + ratings.scatter(-1, best[..., None], -torch.inf).amax(-1)
    kept = worth.topk(groups.keep, sorted=False).indices
    _, places = _top(ratings.gather(1, kept[..., None].expand(-1, -1, size)).flatten(1), k)
    ids = kept.gather(1, places // size) * size + places % size
    return _normalized(scores.gather(1, ids), True) * scale, ids


def cann_gate(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    y, ids = _top(x.softmax(-1), k)
    ids = ids.int() if finished is None else ids.int().masked_fill_(finished[..., None], x.shape[-1])
    return y, ids, torch.arange(y.numel(), dtype=torch.int32, device=x.device).view(k, -1).T.contiguous().view(y.shape)


def count(ids: Tensor, experts: int) -> Tensor:
    if ids.is_cpu and not torch.compiler.is_compiling():
        return ids.bincount(minlength=experts)
    return ids.new_zeros(experts).index_add_(0, ids, torch.ones_like(ids))  # bincount's size depends on the ids.


def sort_and_select(tokens: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, the slot in each and the count per expert."""
    slots = ids.flatten()
    order = slots.argsort(stable=True)
    return tokens.index_select(0, order // ids.shape[1]), order, count(slots, experts)


def invert(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def embedding_bag(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(index, rows, per_sample_weights=weights.to(rows.dtype), mode="sum")


def gather_bmm(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights.to(rows.dtype)[:, None], functional.embedding(index, rows)).squeeze(1)


def gather_sum(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """For the compiler, which makes one loop of it. Unrolling is faster forward, but makes k scatters backward."""
    if rows.requires_grad:
        return (rows[index] * weights[..., None].float()).sum(1).to(rows.dtype)
    terms = [rows[index[:, j]] * weights[:, j, None].float() for j in range(index.shape[1])]
    return sum(terms[1:], terms[0]).to(rows.dtype)


def ranged_embedding_bag(rows: Tensor, index: Tensor, weights: Tensor, k: int, bounds: tuple[int, int]) -> Tensor:
    slots = ((index >= bounds[0]) & (index < bounds[1])).nonzero().view(-1)
    offsets = torch.searchsorted(slots, torch.arange(0, index.shape[0], k, device=index.device), out_int32=True)
    chosen, factors = index.index_select(0, slots) - bounds[0], weights.view(-1).index_select(0, slots)
    return functional.embedding_bag(chosen, rows, offsets, per_sample_weights=factors.to(rows.dtype), mode="sum")


def ranged(
    rows: Tensor, index: Tensor, weights: Tensor, k: int, bounds: tuple[int, int], combine: Callable[..., Tensor]
) -> Tensor:
    """Slots outside the range read row 0, which stays in the cache, with weight 0."""
    index = index.view(weights.shape) - bounds[0]
    inside = (index >= 0) & (index < rows.shape[0])
    return combine(rows, index * inside, weights * inside)


def path(
    logits: Tensor, tokens: Tensor, k: int, options: Any, gate: Callable[..., Pair], combine: Callable[..., Tensor]
) -> Pair:
    weights, ids = gate(logits, k, **options)
    rows, order, counts = sort_and_select(tokens, ids, logits.shape[1])
    if torch.compiler.is_compiling():
        return combine(rows, invert(order).view(ids.shape), weights), rows  # Or it would never write the rows.
    return combine(rows, invert(order).view(ids.shape), weights), counts


class _Select(torch.autograd.Function):
    """index_select, with a gather for its gradient where autograd would scatter."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        return tokens.index_select(0, order // index.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return functional.embedding_bag(ctx.saved_tensors[0], grad, mode="sum"), None, None


class _Combine(torch.autograd.Function):
    """embedding_bag, with a gradient that knows that no row repeats."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, order, index)
        return embedding_bag(rows.detach(), index, weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, weights, order, index = ctx.saved_tensors
        spread = grad.index_select(0, order // index.shape[1])
        grad_weights = torch.linalg.vecdot(spread, rows)[index].float()
        return spread.mul_(weights.flatten()[order, None].to(grad.dtype)), grad_weights, None, None


def path_with_own_backward(logits: Tensor, tokens: Tensor, k: int, options: Any, gate: Callable[..., Pair]) -> Pair:
    weights, ids = gate(logits, k, **options)
    order = ids.flatten().argsort(stable=True)
    index = invert(order).view(ids.shape)
    result = _Combine.apply(_Select.apply(tokens, order, index), weights, order, index)
    return result, count(ids.flatten(), logits.shape[1])


def _gated(rows: Tensor) -> Tensor:
    gates, values = rows.chunk(2, -1)
    return functional.silu(gates) * values


def grouped_experts(tokens: Tensor, ids: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> Tensor:
    rows, order, counts = sort_and_select(tokens, ids, gate_up_proj.shape[0])
    offsets = counts.cumsum(0, dtype=torch.int32)
    rows = _gated(functional.grouped_mm(rows, gate_up_proj.mT, offs=offsets))
    rows = functional.grouped_mm(rows, down_proj.mT, offs=offsets)
    return embedding_bag(rows, invert(order).view(ids.shape), weights)


def looped_experts(tokens: Tensor, ids: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor) -> Tensor:
    rows, order, counts = sort_and_select(tokens, ids, gate_up_proj.shape[0])
    sizes = {expert: size for expert, size in enumerate(counts.tolist()) if size}
    # Indexing a weight that learns would make a full-size gradient for each expert.
    ups, downs = (x.unbind() if x.requires_grad else x for x in (gate_up_proj, down_proj))
    parts = zip(sizes, rows.split(list(sizes.values())), strict=True)
    rows = torch.cat([functional.linear(_gated(functional.linear(part, ups[e])), downs[e]) for e, part in parts])
    return embedding_bag(rows, invert(order).view(ids.shape), weights)
