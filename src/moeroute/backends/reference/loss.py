"""The router's losses and their gradient."""

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.scores import all_scores, scores_backward, widest_float
from moeroute.runtime.metadata import Flat, Rows, Slots


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    return launch_of(_loss, spec)


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    return launch_of(_loss_backward, spec)


def _loss(
    spec: LossSpec,
    tokens: int,
    logits: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    load: Tensor | None,
    loss: Tensor,
    factor: Tensor,
) -> None:
    logits = logits.to(widest_float(logits))
    if load is None:
        terms = logits.logsumexp(-1).square()
    else:
        scores = all_scores(logits, spec.scoring)
        terms = (scores * load).sum(-1) / (scores.sum(-1) + RENORMALIZE_EPSILON)
    real = _real_tokens(logits, ids, mask)
    share = real.sum(dtype=terms.dtype).clamp_(min=1).reciprocal_()
    if load is not None:
        share *= load.shape[0] / load.sum(dtype=terms.dtype).clamp_(min=1)
    factor.copy_(share)
    loss.copy_(terms.where(real, 0).sum() * share)


def _loss_backward(
    spec: LossSpec,
    tokens: int,
    logits: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    load: Tensor | None,
    factor: Tensor,
    grad: Tensor,
    grad_logits: Tensor,
) -> None:
    logits = logits.to(widest_float(logits))
    scores = all_scores(logits, spec.scoring)
    if load is None:
        result = 2 * logits.logsumexp(-1, keepdim=True) * scores
    else:
        total = scores.sum(-1, keepdim=True) + RENORMALIZE_EPSILON
        centre = (scores * load).sum(-1, keepdim=True) / total
        result = scores_backward((load - centre) / total, logits, scores, spec.scoring)
    grad_logits.copy_((result * factor * grad).where(_real_tokens(logits, ids, mask)[..., None], 0))


def _real_tokens(logits: Tensor, ids: Tensor | None, mask: Tensor | None) -> Tensor:
    if ids is not None:
        return (ids != -1).any(-1)
    return logits.new_ones(logits.shape[:-1], dtype=torch.bool) if mask is None else mask
