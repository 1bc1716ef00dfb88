"""Linear maps: one per expert over rows sorted by expert, and the router's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.backends.protocol import Backend
from moeroute.ops.dispatch import NO_OPTIONS, Derivative, NoOptions, operator
from moeroute.runtime.metadata import Fixed, Rows, Strided


class Projection(NamedTuple):
    """One linear map per expert: `weight` [E, out, in] with any strides, and `bias` [E, out]."""

    weight: Tensor
    bias: Tensor | None = None


def project(rows: Tensor, projection: Projection, offsets: Tensor) -> Tensor:
    """Each run of `rows` through its expert's map. Rows past the last run give 0."""
    return _grouped_linear(NO_OPTIONS, rows, projection.weight, projection.bias, offsets)


def router_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    """`tokens` [T, H] times `weight` [E, H] in float32, under autocast too; in float64 if either is."""
    return _router_logits(NO_OPTIONS, tokens, weight)


def matrices_gradient(grad: Tensor, rows: Tensor, offsets: Tensor, is_transposed: bool) -> Tensor:
    """That of `project`'s weight, in the parameter's own layout, or autograd would copy it."""
    if is_transposed:
        return _grouped_outer(NO_OPTIONS, rows, grad, offsets).mT
    return _grouped_outer(NO_OPTIONS, grad, rows, offsets)


def _save_factors(ctx: Any, tensors: Sequence[Tensor], _: Tensor) -> None:
    rows, matrices, _, offsets = tensors
    for_rows, for_matrices = ctx.needs_input_grad[:2]
    ctx.is_transposed = matrices.stride(2) != 1
    ctx.save_for_backward(rows if for_matrices else None, matrices if for_rows else None, offsets)


def _grouped_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, offsets = ctx.saved_tensors
    grad_rows = grad_matrices = grad_bias = None
    if matrices is not None:
        grad_rows = project(grad, Projection(matrices.mT), offsets)
    if rows is not None:
        grad_matrices = matrices_gradient(grad, rows, offsets, ctx.is_transposed)
    if ctx.needs_input_grad[2]:
        grad_bias = _grouped_outer(NO_OPTIONS, grad.new_ones(grad.shape[0], 1), grad, offsets).squeeze(1)
    return grad_rows, grad_matrices, grad_bias


@operator(
    "grouped_linear",
    derivative=Derivative(_save_factors, _grouped_linear_backward),
    flops=lambda rows, matrices, *_: 2 * rows[0] * matrices[1] * matrices[2],
)
def _grouped_linear(
    backend: Backend, spec: NoOptions, rows: Rows, matrices: Strided, bias: Fixed | None, offsets: Fixed
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]:
    return backend.grouped_linear(rows, matrices, bias)


@operator("grouped_outer", flops=lambda left, right, _: 2 * left[0] * left[1] * right[1])
def _grouped_outer(
    backend: Backend, spec: NoOptions, left: Rows, right: Rows, offsets: Fixed
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    experts = offsets.shape[0]
    launch = backend.grouped_outer(experts, left, right)
    new_matrices = backend.allocator(left.device, left.dtype, left.shape[1], right.shape[1])

    def run(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        out = new_matrices(experts)
        launch(left, right, offsets, out)
        return out

    return run


def _router_logits_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tokens, weight = ctx.saved_tensors
    for_tokens, for_weight = ctx.needs_input_grad[:2]
    with torch.autocast(grad.device.type, enabled=False):
        grad_tokens = (grad @ weight.to(grad.dtype)).to(tokens.dtype) if for_tokens else None
        return grad_tokens, (grad.T @ tokens.to(grad.dtype)).to(weight.dtype) if for_weight else None


@operator(
    "router_logits",
    derivative=Derivative(lambda ctx, tensors, _: ctx.save_for_backward(*tensors), _router_logits_backward),
    flops=lambda tokens, weight: 2 * tokens[0] * weight[0] * weight[1],
)
def _router_logits(
    backend: Backend, spec: NoOptions, tokens: Rows, weight: Strided
) -> Callable[[Tensor, Tensor], Tensor]:
    dtype = torch.float64 if torch.float64 in (tokens.dtype, weight.dtype) else torch.float32
    launch, new_logits = backend.router_logits(tokens, weight), backend.allocator(tokens.device, dtype, weight.shape[0])

    def run(tokens: Tensor, weight: Tensor) -> Tensor:
        out = new_logits(tokens.shape[0])
        launch(tokens, weight, out)
        return out

    return run
