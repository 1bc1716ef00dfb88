"""The gate and its gradient."""

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, GateSpec, Window
from moeroute.backends.reference.indexing import add_at, locate
from moeroute.backends.reference.scores import all_scores, scores_backward, widest_float


def gate(
    spec: GateSpec,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    finished: Tensor | None = None,
    row_idx: Tensor | None = None,
) -> None:
    tokens, experts = logits.shape
    scores = all_scores(logits.to(widest_float(logits)), spec.scoring)
    chosen, valid = locate(Window(0, experts), _choose(spec, logits, scores, bias) if replay is None else replay)
    if mask is not None:
        valid = valid & mask[:, None]
    picked = _pick(scores, chosen, valid)
    if spec.renormalize:
        picked = picked / (picked.sum(-1, keepdim=True) + RENORMALIZE_EPSILON)
    weights.copy_((picked * spec.scale).where(valid, 0))
    ids.copy_(chosen.where(valid, -1))
    if finished is not None:
        ids.masked_fill_(finished[:, None], experts)
    if row_idx is not None:
        row_idx.copy_(torch.arange(spec.k * tokens, device=logits.device).view(spec.k, tokens).T)


def gate_backward(spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
    tokens, experts = logits.shape
    logits = logits.to(widest_float(logits))
    scores = all_scores(logits, spec.scoring)
    chosen, valid = locate(Window(0, experts), ids)
    grad_picked = (grad_weights.to(logits.dtype) * spec.scale).where(valid, 0)
    if spec.renormalize:
        picked = _pick(scores, chosen, valid)
        total = picked.sum(-1, keepdim=True) + RENORMALIZE_EPSILON
        grad_picked = (grad_picked - (grad_picked * picked).sum(-1, keepdim=True) / total) / total
    cells = chosen + torch.arange(tokens, device=logits.device)[:, None] * (experts + 1)
    grad_scores = add_at(logits.new_zeros(tokens * (experts + 1)), cells.flatten(), grad_picked.flatten())
    result = scores_backward(grad_scores.view(tokens, experts + 1)[:, :experts], logits, scores, spec.scoring)
    grad_logits.copy_(result.where(valid.any(-1, keepdim=True), 0))


def _pick(scores: Tensor, chosen: Tensor, valid: Tensor) -> Tensor:
    return scores.gather(1, chosen.where(valid, 0)).where(valid, 0)


def _choose(spec: GateSpec, logits: Tensor, scores: Tensor, bias: Tensor | None) -> Tensor:
    ratings = scores.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        ratings = ratings + bias
    keys = logits if bias is None else ratings
    if spec.groups == 1:
        return _best(keys, spec.k)
    size = logits.shape[1] // spec.groups
    group_ratings = ratings.unflatten(1, (spec.groups, size)).topk(spec.group_top).values.sum(-1)
    kept = _best(group_ratings, spec.kept_groups).sort().values
    candidates = (kept[:, :, None] * size + torch.arange(size, device=logits.device)).flatten(1)
    return candidates.gather(1, _best(keys.gather(1, candidates), spec.k))


def _best(keys: Tensor, count: int) -> Tensor:
    # CUDA's radix sort orders by bits, so give every NaN one sign and every zero one sign.
    canonical = (keys + 0.0).masked_fill(keys.isnan(), torch.nan)
    return canonical.argsort(dim=-1, descending=True, stable=True)[:, :count]
