"""Rows rounded to int8, each with a step of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.protocol import Backend
from moeroute.backends.reference.to_int8 import factors_by_row
from moeroute.ops.dispatch import Derivative, NoOptions, operator, save_inputs
from moeroute.runtime.checks import check_readable
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows


def _steps_backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Maybe, ...]:
    """As for `amax`, equal largest magnitudes share the gradient."""
    rows, factors, groups = ctx.saved_tensors
    check_readable("x", rows)
    check_readable("scale", factors)
    by_row = grad.new_ones(()) if factors is None else factors_by_row(factors, groups)
    values = rows.to(grad.dtype) * by_row
    sizes = values.abs()
    is_largest = sizes == sizes.amax(1, keepdim=True)
    grad_values = values.sign() * is_largest * (grad / (127 * is_largest.sum(1, keepdim=True)))
    grad_factors = None
    if ctx.needs_input_grad[1]:
        terms = grad_values * rows
        grad_factors = terms.sum(0, True) if groups is None else torch.zeros_like(factors).index_add(0, groups, terms)
    return (grad_values * by_row).to(rows.dtype), grad_factors


@operator("to_int8", derivative=Derivative(save_inputs, _steps_backward))
def to_int8(
    backend: Backend, spec: NoOptions, rows: Rows, factors: Fixed | None, groups: Flat | None
) -> Callable[[Tensor, Maybe, Maybe], tuple[Tensor, Tensor]]:
    launch, new_rows = backend.to_int8(rows, factors, groups), backend.allocator(rows.device, torch.int8, rows.shape[1])
    new_steps = backend.allocator(rows.device, torch.promote_types(rows.dtype, torch.float32), 1)

    def run(rows: Tensor, factors: Maybe, groups: Maybe) -> tuple[Tensor, Tensor]:
        count = rows.shape[0]
        launch(rows, factors, groups, out := new_rows(count), steps := new_steps(count))
        return out, steps

    return run
