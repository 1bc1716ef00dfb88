"""The gate: each token's experts and their weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import SCORINGS, Backend, GateInputs, GateSpec
from moeroute.ops.bias_history import as_in_forward
from moeroute.ops.dispatch import Derivative, operator
from moeroute.runtime.cache import maker, prepared
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    SLOTS,
    check_choice,
    check_count,
    check_flag,
    check_int,
    check_logits,
    check_number,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Fixed, Flat, Meta, Rows, Slots
from moeroute.runtime.private import is_plain


class Groups(NamedTuple):
    """Limit a token to the best `keep` of `count` equal runs of experts, each rated by its `top` (1 or 2) scores."""

    count: int  # type: ignore[assignment]
    keep: int
    top: int


class Choice(NamedTuple):
    weights: Tensor
    expert_ids: Tensor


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
    options: tuple[Any, ...] = (k, scoring, renormalize, scale, dtype)
    return _prepare_gate(options if groups is None else options + as_groups(groups), logits, bias, mask, expert_ids)


@prepared
def _prepare_gate(
    options: tuple[Any, ...], logits: Rows, bias: Fixed | None, mask: Flat | None, replay: Slots | None
) -> Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None], Choice]:
    spec = check_gate(options, logits, bias, mask, replay)
    experts, k, has_extras = logits.shape[-1], spec.k, not (bias is None and mask is None and replay is None)
    choose = choose_experts.prepare(spec, logits, bias if replay is None else None, mask, replay)
    as_choice = maker(Choice)

    def run(logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None) -> Choice:
        tokens = logits.numel() // experts
        check_count(SLOTS, tokens * k)
        if has_extras:
            bias = check_extras(k, logits, bias, mask, replay)
        return as_choice(choose(logits, bias, mask, replay, tokens))

    return run


def as_groups(groups: Any) -> tuple[Any, ...]:
    if not isinstance(groups, tuple | list) or len(groups) != 3:
        raise invalid("groups", "Groups(count, keep, top)", repr(groups))
    return tuple(groups)


def check_gate(
    options: Sequence[Any], logits: Rows, bias: Fixed | None, mask: Flat | None, replay: Slots | None
) -> GateSpec:
    """Validate all that `check_extras` does not. `options` are k, scoring, renormalize, scale, dtype and any groups."""
    k, scoring, renormalize, scale, dtype, *groups = options
    experts = check_logits("logits", logits)
    if dtype is None:
        dtype = torch.float64 if logits.dtype is torch.float64 else torch.float32
    spec = gate_spec(experts, k, scoring, renormalize, scale, groups or None, dtype)
    if bias is not None:
        check_shape("bias", bias, FLOATING, (experts,), logits)
    if mask is not None:
        check_tensor("mask", mask, BOOL, logits)
    if replay is None:
        return spec
    check_tensor("expert_ids", replay, INTEGER, logits)
    return GateSpec(spec.k, spec.scoring, spec.renormalize, spec.scale, 1, 1, 1, dtype)


def check_extras(
    k: int, logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None
) -> Tensor | None:
    """Validate the sizes of the optional tensors, and return the bias as the operator takes it."""
    if mask is not None and mask.shape != logits.shape[:-1]:
        raise wrong_shape("mask", mask, logits.shape[:-1])
    if replay is not None and replay.shape != (*logits.shape[:-1], k):
        raise wrong_shape("expert_ids", replay, (*logits.shape[:-1], k))
    if replay is not None or bias is None:
        return None
    if not bias.is_contiguous() and not torch.compiler.is_compiling() and is_plain(bias):
        bias = as_in_forward(bias, logits)  # The operator will see only a copy.
    return bias.detach() if bias.requires_grad else bias


def gate_spec(
    experts: int,
    k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    groups: Sequence[int] | None,
    dtype: torch.dtype,
) -> GateSpec:
    """Validate the gate's options."""
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    k = check_int("k", k, 1, experts)
    check_choice("scoring", scoring, SCORINGS)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATING.members:
        raise invalid("dtype", FLOATING.description, repr(dtype))
    grouping = (1, 1, 1) if groups is None else _check_groups(groups, experts, k)
    return GateSpec(k, scoring, check_flag("renormalize", renormalize), check_number("scale", scale), *grouping, dtype)


def _check_groups(groups: Sequence[int], experts: int, k: int) -> tuple[int, int, int]:
    count, keep, top = as_groups(groups)
    count = check_int("groups.count", count, 1, experts)
    if experts % count:
        raise invalid("groups.count", f"a divisor of the {experts} experts", count)
    size = experts // count
    keep = check_int("groups.keep", keep, 1, count)
    top = check_int("groups.top", top, 1, min(2, size))
    if k > keep * size:
        raise invalid("k", f"at most the {keep * size} experts of the kept groups", k)
    return (1, 1, 1) if keep == count else (count, keep, top)


def save_choice(ctx: Any, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)  # Or autograd fills a tensor of zeros for each integer output.
    ctx.save_for_backward(tensors[0], outputs[1])


def logits_gradient(spec: GateSpec, grad_weights: Tensor | None, logits: Tensor, ids: Tensor) -> tuple[Tensor | None]:
    return (None if grad_weights is None else _gate_backward(spec, grad_weights, logits, ids),)


def _choice_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None]:
    return logits_gradient(ctx.spec, grad, *ctx.saved_tensors)


@operator("gate", ["tokens"], Derivative(save_choice, _choice_backward))
def choose_experts(
    backend: Backend, spec: GateSpec, logits: Rows, bias: Fixed | None, mask: Flat | None, replay: Slots | None
) -> Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None, int], tuple[Tensor, Tensor]]:
    launch, is_matrix = backend.gate(spec, GateInputs(logits, bias, mask, replay)), logits.ndim == 2
    new_weights, new_ids = (backend.allocator(logits.device, dtype, spec.k) for dtype in (spec.dtype, int32))
    is_real = isinstance(logits, Meta)

    def run(
        logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None, tokens: int
    ) -> tuple[Tensor, Tensor]:
        if bias is not None and is_real:  # Here, and not above the operator, so that compiled graphs do it too.
            bias = as_in_forward(bias, logits)
        leading = tokens if is_matrix else logits.shape[:-1]
        weights, ids = new_weights(leading), new_ids(leading)
        launch(tokens, logits, bias, mask, replay, None, weights, ids, None)
        return weights, ids

    return run


@operator("gate_backward")
def _gate_backward(
    backend: Backend, spec: GateSpec, grad_weights: Slots, logits: Rows, ids: Slots
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    launch, experts, is_matrix = backend.gate_backward(spec, grad_weights, logits), logits.shape[-1], logits.ndim == 2
    new_gradient = backend.allocator(logits.device, logits.dtype, experts)

    def run(grad_weights: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
        tokens = logits.numel() // experts
        grad_logits = new_gradient(tokens if is_matrix else logits.shape[:-1])
        launch(tokens, grad_weights, logits, ids, grad_logits)
        return grad_logits

    return run


def _save_finished(ctx: Any, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    logits, finished = tensors
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, outputs[1] if finished is None else None)


def _finished_backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None]:
    logits, ids = ctx.saved_tensors
    if ids is None:  # A finished token keeps its weights but its ids were overwritten.
        _, ids = choose_experts(ctx.spec, logits.detach(), None, None, None, ctx.sizes[0])
    return logits_gradient(ctx.spec, grad, logits, ids)


@operator("gate_with_rows", ["tokens"], Derivative(_save_finished, _finished_backward))
def gate_with_rows(
    backend: Backend, spec: GateSpec, logits: Rows, finished: Flat | None
) -> Callable[[Tensor, Tensor | None, int], tuple[Tensor, Tensor, Tensor]]:
    """The gate with CANN's `finished` input and `row_idx` output."""
    launch, is_matrix = backend.gate(spec, GateInputs(logits, finished=finished, has_row_idx=True)), logits.ndim == 2
    new_weights, new_ids = (backend.allocator(logits.device, dtype, spec.k) for dtype in (spec.dtype, int32))

    def run(logits: Tensor, finished: Tensor | None, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        leading = tokens if is_matrix else logits.shape[:-1]
        weights, ids, row_idx = new_weights(leading), new_ids(leading), new_ids(leading)
        launch(tokens, logits, None, None, None, finished, weights, ids, row_idx)
        return weights, ids, row_idx

    return run
