"""Load balancing. Every function is stateless, so that a recomputed or evaluated batch counts nothing twice."""

from typing import NamedTuple

import torch
from torch import Tensor

from moeroute.backends.protocol import RENORMALIZE_EPSILON, SCORINGS, Backend
from moeroute.backends.reference.scores import all_scores, widest_float
from moeroute.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    Dtypes,
    check_choice,
    check_count,
    check_int,
    check_number,
    check_shape,
    check_tensor,
)
from moeroute.dispatch import operator
from moeroute.errors import invalid
from moeroute.shortcut import shortcut

_REAL = Dtypes(FLOATING.members | INTEGER.members, "of an integer or floating type")


@shortcut
def expert_load(expert_ids: Tensor, num_experts: int) -> Tensor:
    """The number of slots that name each expert, int32 [E], before any capacity. Other ids count nowhere."""
    check_tensor("expert_ids", expert_ids, INTEGER)
    check_count("the number of expert_ids", expert_ids.numel())
    experts = _Experts(check_int("num_experts", num_experts, 1, MAX_EXPERTS))
    return _count_slots(experts, expert_ids if expert_ids.dim() == 2 else expert_ids.reshape(-1, 1))


def load_balancing_loss(logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax") -> Tensor:
    """E * the sum over experts of (share of slots) * (mean normalised score): 1 when balanced.

    `logits` is [..., E] and `expert_ids` [..., k]. A token whose ids are all -1 is padding and counts nowhere.
    """
    shape = _check_logits(logits)
    check_choice("scoring", scoring, SCORINGS)
    ids_shape = check_tensor("expert_ids", expert_ids, INTEGER, logits)
    if len(ids_shape) != len(shape) or ids_shape[:-1] != shape[:-1]:
        raise invalid("expert_ids", f"of shape {[*shape[:-1], 'k']}", list(ids_shape))
    load = expert_load(expert_ids, shape[-1])
    real = (expert_ids.long() != -1).any(-1)
    scores = all_scores(_real_logits(logits, real), scoring)
    share = load.to(scores.dtype) / load.sum().clamp(min=1)
    per_token = (scores * share).sum(-1)
    if scoring != "softmax":
        per_token = per_token / (scores.sum(-1) + RENORMALIZE_EPSILON)
    return _mean(per_token, real) * shape[-1]


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean squared logsumexp of `logits` [..., E], over the tokens where `mask` is true."""
    shape = _check_logits(logits)
    if mask is not None:
        check_shape("mask", mask, BOOL, shape[:-1], logits)
    return _mean(_real_logits(logits, mask).logsumexp(-1).square(), mask)


def update_selection_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """Move `bias` [E] in place by `rate`: up for the experts below the mean `load`, down for those above it."""
    shape = check_tensor("bias", bias, FLOATING)
    if len(shape) != 1:
        raise invalid("bias", "of shape [E]", list(shape))
    check_shape("load", load, _REAL, shape, bias)
    rate = check_number("rate", rate)
    with torch.no_grad():
        # Comparing totals keeps integer loads exact, where a float32 mean would not be.
        load = load.to(widest_float(load) if load.is_floating_point() else torch.int64)
        bias.add_((load.sum() - load * shape[0]).sign().to(torch.promote_types(bias.dtype, torch.float32)), alpha=rate)


def _check_logits(logits: Tensor) -> torch.Size:
    shape = check_tensor("logits", logits, FLOATING)
    if not shape:
        raise invalid("logits", "of shape [..., E]", [])
    check_int("the number of experts", shape[-1], 1, MAX_EXPERTS)
    return shape


def _real_logits(logits: Tensor, real: Tensor | None) -> Tensor:
    """In float32 or wider, with padding zeroed so that a NaN there reaches neither the loss nor a gradient."""
    if real is not None:
        logits = logits.where(real.unsqueeze(-1), 0)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _mean(per_token: Tensor, real: Tensor | None) -> Tensor:
    """Summed in float64, so that the way threads split the sum does not show. It is 0 where no token is real."""
    if real is None:
        return (per_token.sum(dtype=widest_float(per_token)) / max(per_token.numel(), 1)).to(per_token.dtype)
    return (per_token.where(real, 0).sum(dtype=widest_float(per_token)) / real.sum().clamp(min=1)).to(per_token.dtype)


class _Experts(NamedTuple):
    experts: int


@operator("count_slots")
def _count_slots(backend: Backend, spec: _Experts, ids: Tensor) -> Tensor:
    counts = backend.empty(ids, (spec.experts,), torch.int32)
    backend.count_slots(ids, counts)
    return counts
