"""One projection on its own: of rows that are sorted by expert, of a dense layer, and of a router."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moeroute.backends.formats import matrix_shape
from moeroute.backends.protocol import Backend, GemmSpec
from moeroute.ops.dispatch import NO_OPTIONS, Derivative, NoOptions, operator, save_inputs
from moeroute.ops.products import ProjectionBackward, Runs, Side, projection_flops, projection_launch
from moeroute.ops.projection import (
    PLAIN,
    Projection,
    ProjectionSpec,
    autocast_dtype,
    cast,
    check_projection,
    needs_cast,
    packed_spec,
    take_apart,
)
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_INDEX,
    check_count,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    needs_gradient,
    wrong_shape,
)
from moeroute.runtime.metadata import Fixed, Maybe, Meta, Rows, Strided, contiguous

_SERVED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def grouped_linear(rows: Tensor, projection: Projection | Tensor, offsets: Tensor) -> Tensor:
    """`weight[e] @ rows[r] + bias[e]` for the rows of expert e's run, as [R, N]. Rows past the last run are 0.

    Args:
        rows: [R, K].
        projection: a `Projection`, or its weight [E, N, K] alone.
        offsets: [E], the end of each run, as in a `Plan`. A run ends no earlier than the one before, nor later than R.
    """
    if offsets is None:
        check_tensor("offsets", offsets, INTEGER)
    spec, weight, bias, a, b = take_apart("projection", projection)
    return _prepare_linear((spec, autocast_dtype(rows)), rows, weight, bias, a, b, offsets)


def serves(weight: Tensor) -> bool:
    """Whether `linear` multiplies by this weight itself."""
    kind = type(weight)
    if kind is Tensor or kind is torch.nn.Parameter:
        return weight.is_cpu and weight.dtype in _SERVED_TYPES and weight.ndim == 2
    return kind is QuantizedWeight


def linear(x: Tensor, weight: Tensor, bias: Maybe = None) -> Tensor:
    """`F.linear`, on our product where that `serves` the weight. `weight` may be quantised."""
    if isinstance(weight, QuantizedWeight):
        spec, weight = packed_spec(weight), weight.packed
    elif serves(weight) and _suits(x, weight):
        spec = PLAIN
    else:
        return functional.linear(x, weight, bias)
    return _prepare_linear((spec, autocast_dtype(x)), x, weight, bias, None, None, None)


def _suits(x: Tensor, weight: Tensor) -> bool:
    if type(x) is not Tensor or x.is_nested or x.is_sparse or not x.ndim or x.shape[-1] != weight.shape[1]:
        return False
    return x.dtype is weight.dtype or autocast_dtype(x) is not None


@prepared
def _prepare_linear(
    options: tuple[ProjectionSpec, torch.dtype | None],
    rows: Rows,
    weight: Strided,
    bias: Fixed | None,
    a: Strided | None,
    b: Strided | None,
    offsets: Fixed | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe], Tensor]:
    spec, autocast = options
    if offsets is not None or not len(check_tensor("rows", rows, FLOATING)):
        check_matrix("rows", rows, FLOATING, "[R, K]")
    parts, axes = (weight, bias, a, b), 2 if offsets is None else 3
    *experts, _, k = check_projection("projection", spec, parts, rows, autocast is not None, axes)
    if rows.shape[-1] != k:
        raise wrong_shape("rows", rows, ("R", k), " to match the projection")
    if offsets is not None:
        check_shape("offsets", offsets, INTEGER, tuple(experts), rows)
    dtype = autocast or rows.dtype
    if needs_cast(dtype, rows, bias) or needs_cast(torch.int32, offsets):
        return functools.partial(_cast_and_run, spec, dtype)
    multiply = _linear.prepare(spec, rows, weight, bias, a, b, offsets)
    if offsets is None:
        is_saved = rows.ndim != 2 and needs_gradient(*parts)
        return functools.partial(_run_on_contiguous, multiply) if is_saved else multiply

    def run(rows: Tensor, weight: Tensor, bias: Maybe, a: Maybe, b: Maybe, offsets: Maybe) -> Tensor:
        check_count("the number of rows", rows.shape[0])
        return multiply(rows, weight, bias, a, b, offsets)

    return run


def _run_on_contiguous(multiply: Callable[..., Tensor], rows: Tensor, *others: Maybe) -> Tensor:
    """As with `F.linear`, backward keeps the copy, so that rows which needed one may be changed in place."""
    check_readable("rows", rows)
    return multiply(rows.contiguous(), *others)


def _cast_and_run(
    spec: ProjectionSpec,
    dtype: torch.dtype,
    rows: Tensor,
    weight: Tensor,
    bias: Maybe,
    a: Maybe,
    b: Maybe,
    offsets: Maybe,
) -> Tensor:
    if offsets is not None:
        offsets = cast("offsets", offsets, torch.int64).clamp(0, MAX_INDEX).int()
    return _prepare_linear((spec, dtype), cast("rows", rows, dtype), weight, cast("bias", bias, dtype), a, b, offsets)


def _save_factors(ctx: Any, tensors: Sequence[Maybe], _: Tensor) -> None:
    _, for_weight, _, for_a, for_b = ctx.needs_input_grad[:5]
    ctx.save_for_backward(tensors[0] if for_weight or for_a or for_b else None, *tensors[1:])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    (rows, *parts, offsets), (for_rows, *needs) = ctx.saved_tensors, ctx.needs_input_grad[:5]
    backward = ProjectionBackward(ctx.spec, parts, needs, Runs(offsets), Side(_as_matrix(grad)))
    grad_rows = backward.of_rows(clears_tail=True) if for_rows else None
    if grad_rows is not None and grad.ndim != 2:
        grad_rows = grad_rows.view(*grad.shape[:-1], grad_rows.shape[1])
    return grad_rows, *backward.of_parts(Side(_as_matrix(rows)))


def _as_matrix(rows: Any) -> Any:
    if rows is None or rows.ndim == 2:
        return rows
    check_readable("rows", rows)
    return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


@operator(
    "linear",
    derivative=Derivative(_save_factors, _linear_backward),
    flops=lambda spec, rows, weight, bias, a, *_: projection_flops(spec, math.prod(rows[:-1]), weight, a),
)
def _linear(
    backend: Backend,
    spec: ProjectionSpec,
    rows: Rows,
    weight: Strided,
    bias: Fixed | None,
    a: Strided | None,
    b: Strided | None,
    offsets: Fixed | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe], Tensor]:
    """Without `offsets`, `rows` may have any leading axes. The result is no view: autograd restricts those."""
    (n, k), is_matrix = matrix_shape(spec.format, weight), rows.ndim == 2
    flat = rows if is_matrix else contiguous(rows.device, rows.dtype, k)
    launch = projection_launch(backend, spec, GemmSpec(clears_tail=True), flat, (weight, bias, a, b), offsets)
    if is_matrix:
        return lambda rows, weight, bias, a, b, ends: launch(rows, weight, bias, a, b, ends, None, None, None, None)
    if not isinstance(rows, Meta):  # A fake tensor cannot be resized to symbolic sizes.
        return lambda rows, *_: rows.new_empty(*rows.shape[:-1], n)

    def run(rows: Tensor, weight: Tensor, bias: Maybe, a: Maybe, b: Maybe, offsets: Maybe) -> Tensor:
        *leading, _ = rows.shape
        matrix = rows.view(math.prod(leading), k)
        return launch(matrix, weight, bias, a, b, None, None, None, None, None).resize_(*leading, n)

    return run


def router_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    """`tokens` [T, H] times `weight` [E, H] in float32, under autocast too; in float64 if either is."""
    if tokens.dtype is not weight.dtype:
        tokens = cast(
            "tokens", tokens, torch.float64 if torch.float64 in (tokens.dtype, weight.dtype) else torch.float32
        )
    return _router_logits(NO_OPTIONS, tokens, weight)


def _router_logits_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    tokens, weight = ctx.saved_tensors
    for_tokens, for_weight = ctx.needs_input_grad[:2]
    with torch.autocast(grad.device.type, enabled=False):
        grad_tokens = (grad @ weight.to(grad.dtype)).to(tokens.dtype) if for_tokens else None
        return grad_tokens, (grad.T @ tokens.to(grad.dtype)).to(weight.dtype) if for_weight else None


@operator(
    "router_logits",
    derivative=Derivative(save_inputs, _router_logits_backward),
    flops=lambda spec, tokens, weight: projection_flops(PLAIN, tokens[0], weight, None),
)
def _router_logits(
    backend: Backend, spec: NoOptions, tokens: Rows, weight: Strided
) -> Callable[[Tensor, Tensor], Tensor]:
    widening = GemmSpec(widens=tokens.dtype.itemsize < 4)
    launch = projection_launch(backend, PLAIN, widening, tokens, (weight, None, None, None), None)
    return lambda tokens, weight: launch(tokens, weight, None, None, None, None, None, None, None, None)
