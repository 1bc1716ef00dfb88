"""A projection in terms of the back end's products: forwards as launches, and backwards as operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moeroute.backends.protocol import Backend, GemmInputs, GemmLaunch, GemmSpec, OuterSpec
from moeroute.ops.dispatch import operator
from moeroute.ops.projection import ProjectionSpec
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Meta, Rows, Slots, Strided, contiguous

ProjectionLaunch = Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe], Tensor]
"""A `GemmLaunch` that takes LoRA's `a` in the place of the low-rank rows."""


def projection_launch(
    backend: Backend,
    projection: ProjectionSpec,
    spec: GemmSpec,
    rows: Meta,
    parts: Sequence[Any],
    offsets: Meta | None,
    weights: Meta | None = None,
) -> ProjectionLaunch:
    """`spec` says where the rows come from and what becomes of them. `parts` are weight, bias, a and b."""
    weight, bias, a, b = parts
    low = None if a is None else contiguous(rows.device, rows.dtype, a.shape[-2])
    multiply: GemmLaunch = backend.gemm(
        spec._replace(format=projection.format), GemmInputs(rows, weight, bias, low, b, offsets, weights)
    )
    if a is None:
        return multiply
    narrowing = GemmSpec(
        scale=projection.lora_scale, k=spec.k, gathers=spec.gathers, is_batch_invariant=projection.format.is_packed
    )
    narrow = backend.gemm(narrowing, GemmInputs(rows, a, offsets=offsets))

    def launch(rows: Tensor, weight: Tensor, bias: Maybe, a: Any, b: Maybe, *others: Any) -> Tensor:
        offsets, slot_to_row, row_to_slot, *_ = others
        low = narrow(rows, a, None, None, None, offsets, slot_to_row, row_to_slot, None, None)
        return multiply(rows, weight, bias, low, b, *others)

    return launch


def projection_flops(spec: ProjectionSpec, rows: int, weight: Sequence[int], a: Sequence[int] | None) -> int:
    n, k = (spec.format.n, spec.format.k) if spec.format.is_packed else weight[-2:]
    return 2 * rows * (n * k + (0 if a is None else a[-2] * (n + k)))


def _gemm_flops(spec: GemmSpec, rows: Any, weight: Any, low: Any, lora: Any, offsets: Any, _: Any, slots: Any) -> int:
    count = (slots if spec.gathers else rows)[0]
    return projection_flops(ProjectionSpec(spec.format), count, weight, None) + (
        0 if lora is None else 2 * count * lora[-2] * lora[-1]
    )


@operator("gemm", flops=_gemm_flops)
def _gemm(
    backend: Backend,
    spec: GemmSpec,
    rows: Rows,
    weight: Strided,
    low: Rows | None,
    lora: Strided | None,
    offsets: Fixed | None,
    slot_to_row: Slots | None,
    row_to_slot: Flat | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe], Tensor]:
    launch = backend.gemm(spec, GemmInputs(rows, weight, None, low, lora, offsets))
    return lambda rows, weight, low, lora, offsets, slot_to_row, row_to_slot: launch(
        rows, weight, None, low, lora, offsets, slot_to_row, row_to_slot, None, None
    )


@operator(
    "outer", flops=lambda spec, left, right, *_: 2 * (right if spec.gathers_left else left)[0] * left[1] * right[1]
)
def _outer(
    backend: Backend, spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed | None, row_to_slot: Flat | None
) -> Callable[[Tensor, Tensor, Maybe, Maybe], Tensor]:
    launch, experts = backend.outer(spec, left, right, offsets), () if offsets is None else offsets.shape[0]
    new_matrices = backend.allocator(left.device, spec.dtype, left.shape[1], right.shape[1])

    def run(left: Tensor, right: Tensor, offsets: Maybe, row_to_slot: Maybe) -> Tensor:
        out = new_matrices(experts)
        launch(left, right, offsets, row_to_slot, out)
        return out

    return run


class Side(NamedTuple):
    """What a projection takes or gives: a value for each row, or for each token."""

    values: Tensor
    is_by_token: bool = False


class Runs(NamedTuple):
    """Which rows each expert has, and whose they are. With no offsets, one matrix has them all."""

    offsets: Maybe = None
    slot_to_row: Maybe = None
    row_to_slot: Maybe = None
    k: int = 1

    def multiply(self, side: Side, weight: Tensor, low: Maybe = None, lora: Maybe = None, **options: Any) -> Tensor:
        spec = GemmSpec(k=self.k, gathers=side.is_by_token, **options)
        return _gemm(spec, side.values, weight, low, lora, self.offsets, self.slot_to_row, self.row_to_slot)

    def outer(self, left: Side, right: Side, like: Tensor) -> Tensor:
        """A gradient in its parameter's own dtype and layout, or autograd would copy it."""
        is_transposed = like.stride(-1) != 1
        left, right = (right, left) if is_transposed else (left, right)
        spec = OuterSpec(like.dtype, self.k, left.is_by_token, right.is_by_token)
        matrices = _outer(spec, left.values, right.values, self.offsets, self.row_to_slot)
        return matrices.mT if is_transposed else matrices


class ProjectionBackward:
    """The gradients of one projection, given that of its result. `needs` is for its four `parts`."""

    def __init__(
        self, spec: ProjectionSpec, parts: Sequence[Any], needs: Sequence[bool], runs: Runs, grad: Side
    ) -> None:
        self.spec, self.needs, self.runs, self.grad = spec, needs, runs, grad
        self.weight, self.bias, self.a, self.b = parts
        self._grad_low: Maybe = None

    def grad_low(self) -> Tensor:
        if self._grad_low is None:
            self._grad_low = self.runs.multiply(self.grad, self.b, transposes=True, scale=self.spec.lora_scale)
        return self._grad_low

    def of_rows(self, **epilogue: Any) -> Tensor:
        low = None if self.a is None else self.grad_low()
        return self.runs.multiply(
            self.grad, self.weight, low, self.a, format=self.spec.format, transposes=True, **epilogue
        )

    def of_parts(self, rows: Side, row_weights: Maybe = None) -> tuple[Maybe, ...]:
        """`rows` are the projection's input. Where they have been weighted, `row_weights` [R, 1] weighs the bias."""
        runs, grad, (for_weight, for_bias, for_a, for_b) = self.runs, self.grad, self.needs
        low = Side(runs.multiply(rows, self.a, scale=self.spec.lora_scale)) if for_b else None
        return (
            runs.outer(grad, rows, self.weight) if for_weight else None,
            self._of_bias(row_weights) if for_bias else None,
            runs.outer(Side(self.grad_low()), rows, self.a) if for_a else None,
            None if low is None else runs.outer(grad, low, self.b),
        )

    def _of_bias(self, row_weights: Maybe) -> Tensor:
        grad = self.grad.values
        if self.runs.offsets is None:
            return grad.sum(0)
        factors = grad.new_ones(grad.shape[0], 1) if row_weights is None else row_weights.to(grad.dtype)
        return self.runs.outer(Side(factors), self.grad, factors).squeeze(1)
