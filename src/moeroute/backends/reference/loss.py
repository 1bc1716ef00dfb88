"""Load balancing: the router's losses, their gradient, and the experts' imbalance."""

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, ImbalanceLaunch, LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.backends.reference.indexing import locate
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.scores import all_scores, scores_backward, widest_float
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    return launch_of(_loss, spec)


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    return launch_of(_loss_backward, spec)


def imbalance(load: Fixed) -> ImbalanceLaunch:
    return launch_of(_imbalance, None)


def signs_of_imbalance(load: Tensor) -> Tensor:
    """Comparing totals keeps integer loads exact, where a float32 mean would not be."""
    load = load.to(widest_float(load)) if load.is_floating_point() else load.long()
    return torch.sub(load.sum(), load, alpha=load.shape[0]).sign_()


def _imbalance(_: None, load: Tensor, signs: Tensor) -> None:
    signs.copy_(signs_of_imbalance(load))


def _loss(
    spec: LossSpec,
    length: int,
    logits: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    load: Tensor | None,
    loss: Tensor,
    factor: Tensor,
) -> None:
    logits, real = _by_sequence(factor.shape[0], length, logits, ids, mask)
    counts = real.sum(1, dtype=logits.dtype)
    share = 1 / (counts.clamp(min=1) * counts.count_nonzero().clamp(min=1))
    if ids is None or load is None:
        terms = logits.logsumexp(-1).square()
    else:
        sequences, experts = load.shape
        buckets, _ = locate(0, experts, ids.view(sequences, length * spec.k))
        load.copy_(buckets.new_zeros(sequences, experts + 1).scatter_add_(1, buckets, torch.ones_like(buckets))[:, :-1])
        scores = all_scores(logits, spec.scoring)
        terms = (scores * load[:, None]).sum(-1) / (scores.sum(-1) + RENORMALIZE_EPSILON)
        share *= experts / load.sum(1, dtype=terms.dtype).clamp_(min=1)
    factor.copy_(share)
    loss.copy_((terms.where(real, 0).sum(1) * share).sum())


def _loss_backward(
    spec: LossSpec,
    length: int,
    logits: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    load: Tensor | None,
    factor: Tensor,
    grad: Tensor,
    grad_logits: Tensor,
) -> None:
    logits, real = _by_sequence(factor.shape[0], length, logits, ids, mask)
    scores = all_scores(logits, spec.scoring)
    if load is None:
        result = 2 * logits.logsumexp(-1, keepdim=True) * scores
    else:
        total = scores.sum(-1, keepdim=True) + RENORMALIZE_EPSILON
        centre = (scores * load[:, None]).sum(-1, keepdim=True) / total
        result = scores_backward((load[:, None] - centre) / total, logits, scores, spec.scoring)
    grad_logits.view_as(logits).copy_((result * factor[:, None, None] * grad).where(real[..., None], 0))


def _by_sequence(
    sequences: int, length: int, logits: Tensor, ids: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The widened logits [B, S, E], and which tokens are real."""
    if ids is not None:
        mask = (ids != -1).any(-1)
    real = logits.new_ones(logits.shape[:-1], dtype=torch.bool) if mask is None else mask
    return logits.to(widest_float(logits)).reshape(sequences, length, logits.shape[-1]), real.view(sequences, length)
