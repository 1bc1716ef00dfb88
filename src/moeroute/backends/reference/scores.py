"""The scoring functions and their slopes."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moeroute.backends.protocol import SOFTPLUS_TAIL

_SOFTPLUS_LINEAR = 40.0  # From here on softplus(x) equals x in float64.


def widest_float(like: Tensor) -> torch.dtype:
    return torch.float64 if like.device.type in ("cpu", "cuda") else torch.promote_types(like.dtype, torch.float32)


def all_scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return logits.softmax(-1)
    if scoring == "sigmoid":
        return logits.sigmoid()
    # Each branch is clamped to its own side, so that neither gives autograd an infinite slope.
    tail = (logits.clamp(max=SOFTPLUS_TAIL) / 2).exp()
    body = softplus(logits.clamp(min=SOFTPLUS_TAIL), threshold=_SOFTPLUS_LINEAR).sqrt()
    return torch.where(logits < SOFTPLUS_TAIL, tail, body)


def scores_backward(grad_scores: Tensor, logits: Tensor, scores: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return scores * (grad_scores - (grad_scores * scores).sum(-1, keepdim=True))
    if scoring == "sigmoid":
        slope = scores * (-logits).sigmoid()
    else:
        slope = torch.where(logits < SOFTPLUS_TAIL, scores / 2, logits.sigmoid() / (2 * scores))
    return torch.where(grad_scores == 0, 0, grad_scores * slope)
