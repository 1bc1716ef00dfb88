"""The gate and its gradient."""

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, GateBackwardLaunch, GateInputs, GateLaunch, GateSpec
from moeroute.backends.reference.indexing import add_at, locate
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.scores import all_scores, scores_backward, widest_float
from moeroute.runtime.metadata import Rows, Slots


def gate(spec: GateSpec, inputs: GateInputs) -> GateLaunch:
    return launch_of(_gate, spec)


def gate_backward(spec: GateSpec, grad_weights: Slots, logits: Rows) -> GateBackwardLaunch:
    return launch_of(_gate_backward, spec)


def _gate(
    spec: GateSpec,
    tokens: int,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    finished: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    row_idx: Tensor | None,
) -> None:
    experts, slots = logits.shape[-1], (tokens, spec.k)
    logits, weights, ids = logits.view(tokens, experts), weights.view(slots), ids.view(slots)
    scores = all_scores(logits.to(widest_float(logits)), spec.scoring)
    chosen, valid = locate(0, experts, _choose(spec, logits, scores, bias) if replay is None else replay.view(slots))
    if mask is not None:
        valid = valid & mask.view(tokens, 1)
    picked = _pick(scores, chosen, valid)
    if spec.renormalize:
        picked = picked / (picked.sum(-1, keepdim=True) + RENORMALIZE_EPSILON)
    weights.copy_((picked * spec.scale).where(valid, 0))
    ids.copy_(chosen.where(valid, -1))
    if finished is not None:
        ids.masked_fill_(finished.view(tokens, 1), experts)
    if row_idx is not None:
        row_idx.view(slots).copy_(torch.arange(spec.k * tokens, device=logits.device).view(spec.k, tokens).T)


def _gate_backward(
    spec: GateSpec, tokens: int, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor
) -> None:
    experts, ids, grad_weights = logits.shape[-1], ids.view(tokens, spec.k), grad_weights.view(tokens, spec.k)
    logits = logits.view(tokens, experts).to(widest_float(logits))
    scores = all_scores(logits, spec.scoring)
    chosen, valid = locate(0, experts, ids)
    grad_picked = (grad_weights.to(logits.dtype) * spec.scale).where(valid, 0)
    if spec.renormalize:
        picked = _pick(scores, chosen, valid)
        total = picked.sum(-1, keepdim=True) + RENORMALIZE_EPSILON
        grad_picked = (grad_picked - (grad_picked * picked).sum(-1, keepdim=True) / total) / total
    cells = chosen + torch.arange(tokens, device=logits.device)[:, None] * (experts + 1)
    grad_scores = add_at(logits.new_zeros(tokens * (experts + 1)), cells.flatten(), grad_picked.flatten())
    result = scores_backward(grad_scores.view(tokens, experts + 1)[:, :experts], logits, scores, spec.scoring)
    grad_logits.view(tokens, experts).copy_(result.where(valid.any(-1, keepdim=True), 0))


def _pick(scores: Tensor, chosen: Tensor, valid: Tensor) -> Tensor:
    return scores.gather(1, chosen.where(valid, 0)).where(valid, 0)


def _choose(spec: GateSpec, logits: Tensor, scores: Tensor, bias: Tensor | None) -> Tensor:
    ratings = scores.to(torch.float64 if torch.float64 in (logits.dtype, spec.dtype) else torch.float32)
    if bias is not None:
        ratings = ratings + bias
    keys = logits if bias is None else ratings
    if spec.groups == 1:
        return best(keys, spec.k)
    size = logits.shape[1] // spec.groups
    group_ratings = ratings.unflatten(1, (spec.groups, size)).topk(spec.group_top).values.sum(-1)
    kept = best(group_ratings, spec.kept_groups).sort().values
    candidates = (kept[:, :, None] * size + torch.arange(size, device=logits.device)).flatten(1)
    return candidates.gather(1, best(keys.gather(1, candidates), spec.k))


def best(keys: Tensor, count: int) -> Tensor:
    # CUDA's radix sort orders by bits, so give every NaN one sign and every zero one sign.
    canonical = (keys + 0.0).masked_fill(keys.isnan(), torch.nan)
    return canonical.argsort(dim=-1, descending=True, stable=True)[:, :count]
