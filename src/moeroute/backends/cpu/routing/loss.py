"""Launching the kernel of the router's losses."""

import torch
from torch import Tensor

from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.launch import kernel
from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import LossInputs

_LOGITS_PER_THREAD = 8192


def router_loss(inputs: LossInputs, loss: Tensor, factor: Tensor) -> None:
    tokens, grain, arguments = _arguments(inputs)
    launch, terms = (
        kernel("routing.kernels.loss", inputs.logits.dtype, inputs.scoring),
        empty(loss, (tokens,), torch.float64),
    )
    launch(tokens, grain, *arguments, terms, None, None, None, None)
    launch(1, 1, *arguments, terms, loss, factor, None, None)


def router_loss_backward(inputs: LossInputs, factor: Tensor, grad: Tensor, grad_logits: Tensor) -> None:
    tokens, grain, arguments = _arguments(inputs)
    kernel("routing.kernels.loss", inputs.logits.dtype, inputs.scoring)(
        tokens, grain, *arguments, None, None, factor, grad, grad_logits
    )


def _arguments(inputs: LossInputs) -> tuple[int, int, tuple[Tensor | int | None, ...]]:
    tokens, experts = inputs.logits.shape
    ids = None if inputs.ids is None else dense_index(inputs.ids)
    choices = (None, 0, 0) if ids is None else (ids, ids.itemsize, ids.shape[1])
    arguments = (*dense_rows(inputs.logits), tokens, experts, *choices, dense(inputs.mask), inputs.load)
    return tokens, _LOGITS_PER_THREAD // (experts + 64) + 1, arguments
