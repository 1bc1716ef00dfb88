"""Load balancing. No function keeps statistics, so that a recomputed or evaluated batch counts nothing twice."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import SCORINGS, Backend, LossSpec
from moeroute.backends.reference.loss import signs_of_imbalance
from moeroute.ops.bias_history import add_and_remember
from moeroute.ops.dispatch import NO_OPTIONS, Derivative, NoOptions, operator
from moeroute.ops.plan import count_ids
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    Dtypes,
    check_choice,
    check_count,
    check_flag,
    check_logits,
    check_number,
    check_readable,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows, Slots
from moeroute.runtime.private import is_plain

_REAL = Dtypes(FLOATING.members | INTEGER.members, "of an integer or floating type")


def expert_load(expert_ids: Tensor, num_experts: int) -> Tensor:
    """The number of slots that name each expert, int32 [E], before any capacity. Other ids count nowhere."""
    return count_ids(("expert_ids", "num_experts", num_experts, False), expert_ids)


def load_balancing_loss(
    logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax", per_sequence: bool = False
) -> Tensor:
    """E * the sum over experts of (share of slots) * (mean normalised score): 1 when balanced.

    `logits` is [..., E] and `expert_ids` [..., k]. A token whose ids are all -1 is padding and counts nowhere.
    `per_sequence` takes `logits` [..., S, E], and gives the mean loss of the sequences that have a real token.
    """
    return _prepare_balancing_loss((scoring, per_sequence), logits, expert_ids)


@prepared
def _prepare_balancing_loss(options: tuple[str, bool], logits: Rows, ids: Rows) -> Callable[[Tensor, Tensor], Tensor]:
    experts, per_sequence = check_logits("logits", logits), check_flag("per_sequence", options[1])
    check_choice("scoring", options[0], SCORINGS)
    if per_sequence and logits.ndim < 2:
        raise wrong_shape("logits", logits, ("...", "S", "E"), " with per_sequence")
    if len(check_tensor("expert_ids", ids, INTEGER, logits)) != logits.ndim:
        raise wrong_shape("expert_ids", ids, (*logits.shape[:-1], "k"))
    loss = _router_loss.prepare(LossSpec(options[0], ids.shape[-1], per_sequence), logits, ids, None)

    def run(logits: Tensor, ids: Tensor) -> Tensor:
        shape = logits.shape
        if ids.shape[:-1] != shape[:-1]:
            raise wrong_shape("expert_ids", ids, (*shape[:-1], "k"))
        check_count("the number of expert_ids", ids.numel())
        if per_sequence:
            return loss(logits, ids, None, math.prod(shape[:-2]), shape[-2])[0]
        return loss(logits, ids, None, 1, logits.numel() // experts)[0]

    return run


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean squared logsumexp of `logits` [..., E], over the tokens where `mask` is true."""
    return _prepare_z_loss((), logits, mask)


@prepared
def _prepare_z_loss(options: tuple[()], logits: Rows, mask: Flat | None) -> Callable[[Tensor, Maybe], Tensor]:
    experts = check_logits("logits", logits)
    if mask is not None:
        check_tensor("mask", mask, BOOL, logits)
    loss = _router_loss.prepare(LossSpec("softmax", 0), logits, None, mask)

    def run(logits: Tensor, mask: Maybe) -> Tensor:
        if mask is not None and mask.shape != logits.shape[:-1]:
            raise wrong_shape("mask", mask, logits.shape[:-1])
        return loss(logits, None, mask, 1, logits.numel() // experts)[0]

    return run


def update_selection_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """Move `bias` [E] in place by `rate`: up for the experts below the mean `load`, down for those above it.

    A checkpointed forward pass that came before is still recomputed with the bias that it had.
    """
    _prepare_bias_update((), bias, load, rate)


@prepared
def _prepare_bias_update(options: tuple[()], bias: Fixed, load: Fixed) -> Callable[[Tensor, Tensor, float], None]:
    shape = check_tensor("bias", bias, FLOATING)
    if len(shape) != 1:
        raise invalid("bias", "of shape [E]", list(shape))
    if bias.itemsize < 4:
        raise invalid("bias", "float32 or float64, since 16 bits would round the updates away", bias.dtype)
    check_shape("load", load, _REAL, shape, bias)
    # A compiler or a DTensor does better with PyTorch's own operators.
    is_direct = not torch.compiler.is_compiling() and bias.is_plain and load.is_plain
    compare = _imbalance.prepare(NO_OPTIONS, load._replace(requires_grad=False)) if is_direct else signs_of_imbalance

    def run(bias: Tensor, load: Tensor, rate: float) -> None:
        rate = check_number("rate", rate)
        check_readable("bias", bias)
        if not is_direct:
            check_readable("load", load)
        signs = compare(load.detach() if load.requires_grad else load)
        target = bias.detach() if bias.requires_grad else bias
        if torch.compiler.is_compiling() or not is_plain(target):
            target.add_(signs, alpha=rate)
        else:
            add_and_remember(target, signs, rate)

    return run


@operator("imbalance")
def _imbalance(backend: Backend, spec: NoOptions, load: Fixed) -> Callable[[Tensor], Tensor]:
    launch, new_signs, experts = backend.imbalance(load), backend.allocator(load.device, torch.float32), load.shape[0]

    def run(load: Tensor) -> Tensor:
        launch(load, signs := new_signs(experts))
        return signs

    return run


def _save_loss(ctx: Any, tensors: Sequence[Maybe], outputs: Sequence[Tensor]) -> None:
    _, factor, load = outputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(factor)
    ctx.save_for_backward(*tensors, None if tensors[1] is None else load, factor)


def _loss_gradient(ctx: Any, grad: Maybe, *_: None) -> tuple[Maybe]:
    logits, ids, mask, load, factor = ctx.saved_tensors
    return (None if grad is None else _loss_backward(ctx.spec, logits, ids, mask, load, factor, grad, ctx.sizes[1]),)


@operator("router_loss", ["sequences", "length"], Derivative(_save_loss, _loss_gradient))
def _router_loss(
    backend: Backend, spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None
) -> Callable[[Tensor, Maybe, Maybe, int, int], tuple[Tensor, Tensor, Tensor]]:
    """The loss, and for its gradient each sequence's factor and load. The load is empty without `ids`."""
    launch = backend.router_loss(spec, logits, ids, mask)
    new_floats = backend.allocator(logits.device, torch.promote_types(logits.dtype, torch.float32))
    new_load = backend.allocator(logits.device, int32, logits.shape[-1])

    def run(logits: Tensor, ids: Maybe, mask: Maybe, sequences: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        loss, factor, load = new_floats(()), new_floats(sequences), new_load(0 if ids is None else sequences)
        launch(length, logits, ids, mask, None if ids is None else load, loss, factor)
        return loss, factor, load

    return run


@operator("router_loss_backward", ["length"])
def _loss_backward(
    backend: Backend,
    spec: LossSpec,
    logits: Rows,
    ids: Slots | None,
    mask: Flat | None,
    load: Slots | None,
    factor: Flat,
    grad: Fixed,
) -> Callable[[Tensor, Maybe, Maybe, Maybe, Tensor, Tensor, int], Tensor]:
    launch, is_matrix = backend.router_loss_backward(spec, logits, ids, mask), logits.ndim == 2
    new_gradient = backend.allocator(logits.device, logits.dtype, logits.shape[-1])

    def run(logits: Tensor, ids: Maybe, mask: Maybe, load: Maybe, factor: Tensor, grad: Tensor, length: int) -> Tensor:
        grad_logits = new_gradient(length if is_matrix else logits.shape[:-1])
        launch(length, logits, ids, mask, load, factor, grad, grad_logits)
        return grad_logits

    return run
