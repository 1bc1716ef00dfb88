"""The grouped product that sums over each run of rows, as a weight's gradient does, with a derivative of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from moeroute.backends.protocol import Backend, OuterSpec
from moeroute.ops.dispatch import Derivative, NoOptions, operator
from moeroute.ops.products import Runs, Side
from moeroute.runtime.metadata import Fixed, Rows


def _save_factors(ctx: Any, tensors: Sequence[Tensor], _: Tensor) -> None:
    (left, right, offsets), (for_left, for_right) = tensors, ctx.needs_input_grad[:2]
    ctx.save_for_backward(left if for_right else None, right if for_left else None, offsets)


def _factors_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    runs = Runs(offsets)
    return (
        None if right is None else runs.multiply(Side(right), grad, clears_tail=True),
        None if left is None else runs.multiply(Side(left), grad, transposes=True, clears_tail=True),
    )


@operator(
    "grouped_outer",
    derivative=Derivative(_save_factors, _factors_gradients),
    flops=lambda spec, left, right, _: 2 * left[0] * left[1] * right[1],
)
def grouped_outer(
    backend: Backend, spec: NoOptions, left: Rows, right: Rows, offsets: Fixed
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """out[e] = left[run].T @ right[run], for `left` [R, M] and `right` [R, N] of one dtype and int32 `offsets` [E]."""
    launch = backend.outer(OuterSpec(left.dtype), left, right, offsets)
    new_matrices = backend.allocator(left.device, left.dtype, left.shape[1], right.shape[1])

    def run(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        out = new_matrices(offsets.shape[0])
        launch(left, right, offsets, None, out)
        return out

    return run
