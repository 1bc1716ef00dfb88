"""Load balancing. Every function is stateless, so that a recomputed or evaluated batch counts nothing twice."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.backends.protocol import SCORINGS, Backend, LossInputs
from moeroute.backends.reference.scores import widest_float
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.plan import count_ids
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    Dtypes,
    check_choice,
    check_int,
    check_number,
    check_shape,
    check_tensor,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.shortcut import shortcut

_REAL = Dtypes(FLOATING.members | INTEGER.members, "of an integer or floating type")


@shortcut
def expert_load(expert_ids: Tensor, num_experts: int) -> Tensor:
    """The number of slots that name each expert, int32 [E], before any capacity. Other ids count nowhere."""
    return count_ids("expert_ids", expert_ids, check_int("num_experts", num_experts, 1, MAX_EXPERTS), running=False)


@shortcut
def load_balancing_loss(logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax") -> Tensor:
    """E * the sum over experts of (share of slots) * (mean normalised score): 1 when balanced.

    `logits` is [..., E] and `expert_ids` [..., k]. A token whose ids are all -1 is padding and counts nowhere.
    """
    shape = _check_logits(logits)
    check_choice("scoring", scoring, SCORINGS)
    ids_shape = check_tensor("expert_ids", expert_ids, INTEGER, logits)
    if len(ids_shape) != len(shape) or ids_shape[:-1] != shape[:-1]:
        raise invalid("expert_ids", f"of shape {[*shape[:-1], 'k']}", list(ids_shape))
    ids = expert_ids.reshape(math.prod(shape[:-1]), ids_shape[-1])
    load = expert_load(ids, shape[-1])
    return _router_loss(_Scoring(scoring), logits.reshape(-1, shape[-1]), ids, None, load)[0].view(())


@shortcut
def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean squared logsumexp of `logits` [..., E], over the tokens where `mask` is true."""
    shape = _check_logits(logits)
    if mask is not None:
        check_shape("mask", mask, BOOL, shape[:-1], logits)
        mask = mask.reshape(-1)
    return _router_loss(_Scoring("softmax"), logits.reshape(-1, shape[-1]), None, mask, None)[0].view(())


def update_selection_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """Move `bias` [E] in place by `rate`: up for the experts below the mean `load`, down for those above it."""
    shape = check_tensor("bias", bias, FLOATING)
    if len(shape) != 1:
        raise invalid("bias", "of shape [E]", list(shape))
    check_shape("load", load, _REAL, shape, bias)
    rate = check_number("rate", rate)
    # Comparing totals keeps integer loads exact, where a float32 mean would not be.
    load = load.detach().to(widest_float(load)) if load.is_floating_point() else load.long()
    direction = torch.sub(load.sum(), load, alpha=shape[0]).sign_()
    target = bias.detach() if bias.requires_grad else bias
    target.add_(direction if bias.itemsize > 2 else direction.float(), alpha=rate)


def _check_logits(logits: Tensor) -> torch.Size:
    shape = check_tensor("logits", logits, FLOATING)
    if not shape:
        raise invalid("logits", "of shape [..., E]", [])
    check_int("the number of experts", shape[-1], 1, MAX_EXPERTS)
    return shape


class _Scoring(NamedTuple):
    scoring: str


def _save_loss(ctx: Any, spec: _Scoring, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*tensors, outputs[1])


@operator(
    "router_loss", Derivative(_save_loss, lambda ctx, grad, _: (_loss_backward(ctx.spec, *ctx.saved_tensors, grad),))
)
def _router_loss(
    backend: Backend, spec: _Scoring, logits: Tensor, ids: Tensor | None, mask: Tensor | None, load: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if logits.dtype is torch.float64 else torch.float32
    loss, factor = backend.empty(logits, (1,), dtype), backend.empty(logits, (1,), dtype)
    backend.router_loss(LossInputs(spec.scoring, logits, ids, mask, load), loss, factor)
    return loss, factor


@operator("router_loss_backward")
def _loss_backward(
    backend: Backend,
    spec: _Scoring,
    logits: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    load: Tensor | None,
    factor: Tensor,
    grad: Tensor,
) -> Tensor:
    grad_logits = backend.empty(logits, logits.shape, logits.dtype)
    backend.router_loss_backward(LossInputs(spec.scoring, logits, ids, mask, load), factor, grad, grad_logits)
    return grad_logits
