"""The gate: each token's experts and their weights."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32
from torch.compiler import is_dynamo_compiling

from moeroute.backends.protocol import SCORINGS, Backend, GateSpec
from moeroute.ops.dispatch import Derivative, operator
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    MAX_INDEX,
    check_choice,
    check_count,
    check_flag,
    check_int,
    check_number,
    check_shape,
    check_tensor,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.shortcut import shortcut


class Groups(NamedTuple):
    """Limit a token to the best `keep` of `count` equal runs of experts, each rated by its `top` (1 or 2) scores."""

    count: int  # type: ignore[assignment]
    keep: int
    top: int


class Choice(NamedTuple):
    weights: Tensor
    expert_ids: Tensor


@shortcut
def gate(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    mask: Tensor | None = None,
    expert_ids: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Choice:
    """Choose `k` experts for each row of `logits` [..., E]; return their weights and int32 ids, both [..., k].

    Experts are ranked by logit, or by score + bias where there is a bias, in the order of a stable descending sort:
    ties go to the lower id and NaN ranks highest.

    Args:
        scoring: "softmax" over all experts, "sigmoid" or "sqrt_softplus".
        renormalize: divide the chosen scores by their sum + 1e-20.
        scale: multiplies the weights last.
        bias: [E]. Changes the choice but not the weights, and gets no gradient.
        groups: choose only among the best groups of experts.
        mask: bool [...], true for a real token. Other tokens get ids -1, weights 0 and gradient 0.
        expert_ids: [..., k], a recorded choice to replay. An id outside 0..E-1 becomes -1 with weight 0.
        dtype: of the weights; float32 by default, float64 for float64 logits.
    """
    shape = check_tensor("logits", logits, FLOATING)
    spec, logits, bias, mask, expert_ids = gate_arguments(
        shape, logits, k, scoring, renormalize, scale, bias, groups, mask, expert_ids, dtype
    )
    if len(shape) == 2:
        return Choice._make(_gate(spec, logits, bias, mask, expert_ids))
    weights, ids = _gate(
        spec,
        logits.reshape(-1, shape[-1]),
        bias,
        None if mask is None else mask.reshape(-1),
        None if expert_ids is None else expert_ids.reshape(-1, spec.k),
    )
    return Choice(weights.view(*shape[:-1], spec.k), ids.view(*shape[:-1], spec.k))


def gate_arguments(
    shape: torch.Size,
    logits: Tensor,
    k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    bias: Tensor | None,
    groups: Groups | None,
    mask: Tensor | None,
    replay: Tensor | None,
    dtype: torch.dtype | None,
) -> tuple[GateSpec, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Validate the arguments of `gate`, and put them as a back end takes them."""
    if not shape:
        raise invalid("logits", "of shape [..., E]", [])
    experts = shape[-1]
    if dtype is None:
        dtype = torch.float64 if logits.dtype is torch.float64 else torch.float32
    if is_dynamo_compiling():
        spec = gate_spec(experts, k, scoring, renormalize, scale, groups, dtype)
    else:
        try:
            spec = _known_spec(experts, k, scoring, renormalize, scale, groups, dtype)
        except TypeError:  # Not hashable: a symbolic size, or a mistake that deserves its own message.
            spec = gate_spec(experts, k, scoring, renormalize, scale, groups, dtype)
        elements = logits.numel()
        if type(elements) is int and elements > MAX_INDEX:
            check_count("the number of tokens times k", elements // experts * spec.k)
    if bias is not None:
        check_shape("bias", bias, FLOATING, (experts,), logits)
        if bias.requires_grad:
            bias = bias.detach()
    if mask is not None:
        check_shape("mask", mask, BOOL, shape[:-1], logits)
    if replay is not None:
        check_shape("expert_ids", replay, INTEGER, (*shape[:-1], spec.k), logits)
        spec, bias = GateSpec(spec.k, scoring, spec.renormalize, spec.scale, 1, 1, 1, dtype), None
    return spec, logits.double() if dtype is torch.float64 else logits, bias, mask, replay


def gate_spec(
    experts: int, k: int, scoring: str, renormalize: bool, scale: float, groups: Groups | None, dtype: torch.dtype
) -> GateSpec:
    """Validate the gate's options."""
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    k = check_int("k", k, 1, experts)
    check_choice("scoring", scoring, SCORINGS)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATING.members:
        raise invalid("dtype", FLOATING.description, repr(dtype))
    grouping = (1, 1, 1) if groups is None else _check_groups(groups, experts, k)
    return GateSpec(k, scoring, check_flag("renormalize", renormalize), check_number("scale", scale), *grouping, dtype)


# Checking the options again would take a third of a one-token call.
_known_spec = functools.lru_cache(maxsize=1024, typed=True)(gate_spec)


def _check_groups(groups: Groups, experts: int, k: int) -> tuple[int, int, int]:
    if not isinstance(groups, tuple) or len(groups) != 3:
        raise invalid("groups", "Groups(count, keep, top)", repr(groups))
    count = check_int("groups.count", groups[0], 1, experts)
    if experts % count:
        raise invalid("groups.count", f"a divisor of the {experts} experts", count)
    size = experts // count
    keep = check_int("groups.keep", groups[1], 1, count)
    top = check_int("groups.top", groups[2], 1, min(2, size))
    if k > keep * size:
        raise invalid("k", f"at most the {keep * size} experts of the kept groups", k)
    return (1, 1, 1) if keep == count else (count, keep, top)


def save_choice(ctx: Any, spec: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)  # Or autograd fills a tensor of zeros for each integer output.
    ctx.save_for_backward(tensors[0], outputs[1])


def logits_gradient(spec: GateSpec, grad_weights: Tensor | None, logits: Tensor, ids: Tensor) -> tuple[Tensor | None]:
    return (None if grad_weights is None else _gate_backward(spec, grad_weights, logits, ids),)


@operator("gate", Derivative(save_choice, lambda ctx, grad, _: logits_gradient(ctx.spec, grad, *ctx.saved_tensors)))
def _gate(
    backend: Backend, spec: GateSpec, logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None
) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], spec.k)
    weights, ids = backend.empty(logits, shape, spec.dtype), backend.empty(logits, shape, int32)
    backend.gate(spec, logits, bias, mask, replay, weights, ids)
    return weights, ids


@operator("gate_backward")
def _gate_backward(backend: Backend, spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
    grad_logits = backend.empty(logits, logits.shape, logits.dtype)
    backend.gate_backward(spec, grad_weights, logits, ids, grad_logits)
    return grad_logits


def _save_finished(ctx: Any, spec: GateSpec, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    logits, finished = tensors
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, outputs[1] if finished is None else None)


def _finished_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None]:
    logits, ids = ctx.saved_tensors
    if ids is None:  # A finished token keeps its weights but its ids were overwritten.
        _, ids = _gate(ctx.spec, logits.detach(), None, None, None)
    return logits_gradient(ctx.spec, grad, logits, ids)


@operator("gate_with_rows", Derivative(_save_finished, _finished_backward))
def gate_with_rows(
    backend: Backend, spec: GateSpec, logits: Tensor, finished: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gate with CANN's `finished` input and `row_idx` output."""
    shape = (logits.shape[0], spec.k)
    weights = backend.empty(logits, shape, spec.dtype)
    ids, row_idx = backend.empty(logits, shape, int32), backend.empty(logits, shape, int32)
    backend.gate(spec, logits, None, None, None, weights, ids, finished, row_idx)
    return weights, ids, row_idx
