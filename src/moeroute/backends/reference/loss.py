"""The router's losses and their gradient."""

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, LossInputs
from moeroute.backends.reference.scores import all_scores, scores_backward, widest_float


def router_loss(inputs: LossInputs, loss: Tensor, factor: Tensor) -> None:
    logits = inputs.logits.to(widest_float(inputs.logits))
    if inputs.load is None:
        terms = logits.logsumexp(-1).square()
    else:
        scores = all_scores(logits, inputs.scoring)
        terms = (scores * inputs.load).sum(-1) / (scores.sum(-1) + RENORMALIZE_EPSILON)
    real = _real_tokens(inputs)
    share = real.sum(dtype=terms.dtype).clamp_(min=1).reciprocal_()
    if inputs.load is not None:
        share *= inputs.load.shape[0] / inputs.load.sum(dtype=terms.dtype).clamp_(min=1)
    factor.copy_(share)
    loss.copy_(terms.where(real, 0).sum() * share)


def router_loss_backward(inputs: LossInputs, factor: Tensor, grad: Tensor, grad_logits: Tensor) -> None:
    logits = inputs.logits.to(widest_float(inputs.logits))
    scores = all_scores(logits, inputs.scoring)
    if inputs.load is None:
        result = 2 * logits.logsumexp(-1, keepdim=True) * scores
    else:
        mass = scores.sum(-1, keepdim=True) + RENORMALIZE_EPSILON
        centre = (scores * inputs.load).sum(-1, keepdim=True) / mass
        result = scores_backward((inputs.load - centre) / mass, logits, scores, inputs.scoring)
    grad_logits.copy_((result * factor * grad).where(_real_tokens(inputs)[:, None], 0))


def _real_tokens(inputs: LossInputs) -> Tensor:
    if inputs.ids is not None:
        return (inputs.ids.long() != -1).any(-1)
    return inputs.logits.new_ones(inputs.logits.shape[0], dtype=torch.bool) if inputs.mask is None else inputs.mask
