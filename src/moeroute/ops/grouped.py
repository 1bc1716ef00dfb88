"""Grouped products in the form that Ascend has them: weights [E, K, N], and groups by their ends or their sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, int32

from moeroute.backends.protocol import Backend, GemmSpec, OuterSpec
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.products import ProjectionBackward, Runs, Side, projection_flops, projection_launch
from moeroute.ops.projection import PLAIN
from moeroute.runtime.checks import check_readable
from moeroute.runtime.metadata import Fixed, Maybe, Meta, Rows, Strided


class Grouping(NamedTuple):
    has_sizes: bool


def as_offsets(groups: Any, has_sizes: bool) -> Any:
    """None stays None."""
    if groups is None or (groups.dtype is int32 and not has_sizes):
        return groups
    check_readable("group_list", groups)
    return groups.cumsum(0, dtype=int32) if has_sizes else groups.int()


def _offsets_of(groups: Fixed | None) -> Meta | None:
    return None if groups is None else Meta(int32, groups.device, groups.shape, (1,))


def _save_operands(ctx: Any, tensors: Sequence[Maybe], _: Tensor) -> None:
    ctx.save_for_backward(tensors[0] if ctx.needs_input_grad[1] else None, *tensors[1:])


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    (rows, weight, bias, groups), (for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    check_readable("weight", weight)
    runs, needs = Runs(as_offsets(groups, ctx.spec.has_sizes)), (for_weight, for_bias, False, False)
    backward = ProjectionBackward(PLAIN, (weight.mT, bias, None, None), needs, runs, Side(grad))
    grad_weight, grad_bias, _, _ = backward.of_parts(Side(rows))
    grad_rows = backward.of_rows(clears_tail=True) if for_rows else None
    return grad_rows, None if grad_weight is None else grad_weight.mT, grad_bias


@operator(
    "grouped_matmul",
    derivative=Derivative(_save_operands, _matmul_backward),
    flops=lambda spec, rows, weight, *_: projection_flops(PLAIN, rows[0], weight, None),
)
def grouped_matmul(
    backend: Backend, spec: Grouping, rows: Rows, weight: Strided, bias: Fixed | None, groups: Fixed | None
) -> Callable[[Tensor, Tensor, Maybe, Maybe], Tensor]:
    """`grouped_linear` by the transposes of `weight`, without the view and the look-up that going through it takes.

    Without `groups` there is one matrix [K, N].
    """
    product, has_sizes = GemmSpec(transposes=True, clears_tail=True), spec.has_sizes
    launch = projection_launch(backend, PLAIN, product, rows, (weight, bias, None, None), _offsets_of(groups))
    return lambda rows, weight, bias, groups: launch(
        rows, weight, bias, None, None, as_offsets(groups, has_sizes), None, None, None, None
    )


def _save_factors(ctx: Any, tensors: Sequence[Tensor], _: Tensor) -> None:
    (left, right, groups), (for_left, for_right) = tensors, ctx.needs_input_grad[:2]
    ctx.save_for_backward(left if for_right else None, right if for_left else None, groups)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    left, right, groups = ctx.saved_tensors
    runs = Runs(as_offsets(groups, ctx.spec.has_sizes))
    return (
        None if right is None else runs.multiply(Side(right), grad, clears_tail=True),
        None if left is None else runs.multiply(Side(left), grad, transposes=True, clears_tail=True),
    )


@operator(
    "grouped_outer",
    derivative=Derivative(_save_factors, _outer_backward),
    flops=lambda spec, left, right, _: 2 * left[0] * left[1] * right[1],
)
def grouped_outer(
    backend: Backend, spec: Grouping, left: Rows, right: Rows, groups: Fixed
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """out[e] = left[run].T @ right[run], as in a weight's gradient, for `left` [R, M] and `right` [R, N]."""
    launch, has_sizes = backend.outer(OuterSpec(left.dtype), left, right, _offsets_of(groups)), spec.has_sizes
    new_matrices, experts = backend.allocator(left.device, left.dtype, left.shape[1], right.shape[1]), groups.shape[0]

    def run(left: Tensor, right: Tensor, groups: Tensor) -> Tensor:
        out = new_matrices(experts)
        launch(left, right, as_offsets(groups, has_sizes), None, out)
        return out

    return run
