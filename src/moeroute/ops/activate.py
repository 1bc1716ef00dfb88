"""An activation on its own, by the kernel that recomputes it in the experts' backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.protocol import Activation, ActivationBackwardSpec, Backend
from moeroute.ops.dispatch import Derivative, operator, save_inputs
from moeroute.runtime.checks import check_storage
from moeroute.runtime.metadata import Flat, Maybe, Meta, Rows


def _rows_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    rows, sizes = ctx.saved_tensors
    return (_activate_backward(ctx.spec, rows, sizes, grad),)


@operator("activate", derivative=Derivative(save_inputs, _rows_gradient))
def activate(backend: Backend, spec: Activation, rows: Rows, sizes: Flat | None) -> Callable[[Tensor, Maybe], Tensor]:
    """Of `rows` [R, N]. Given the `sizes` of some groups, rows from their sum on give 0, whatever they hold."""
    launch = backend.activation_backward(ActivationBackwardSpec(spec, False, True, False), rows, None, None)
    new_rows, is_real = backend.allocator(rows.device, rows.dtype, spec.width(rows.shape[1])), isinstance(rows, Meta)

    def run(rows: Tensor, sizes: Maybe) -> Tensor:
        out = new_rows(rows.shape[0])
        launch(rows, None, None, None, None, None, out, None)
        return _clear_tail(out, sizes) if sizes is not None and is_real else out

    return run


@operator("activate_backward")
def _activate_backward(
    backend: Backend, spec: Activation, rows: Rows, sizes: Flat | None, grad: Rows
) -> Callable[[Tensor, Maybe, Tensor], Tensor]:
    launch = backend.activation_backward(ActivationBackwardSpec(spec, True, False, False), rows, grad, None)
    new_rows, is_real = backend.allocator(rows.device, rows.dtype, rows.shape[1]), isinstance(rows, Meta)

    def run(rows: Tensor, sizes: Maybe, grad: Tensor) -> Tensor:
        out = new_rows(rows.shape[0])
        launch(rows, grad, None, None, None, out, None, None)
        return _clear_tail(out, sizes) if sizes is not None and is_real else out

    return run


def _clear_tail(rows: Tensor, sizes: Tensor) -> Tensor:
    check_storage("sizes", sizes)
    if rows.is_cpu:
        rows[max(int(sizes.sum()), 0) :].zero_()
        return rows
    return rows.masked_fill_(torch.arange(rows.shape[0], device=rows.device).unsqueeze(1) >= sizes.sum(), 0)
