"""From the gradient of the weighted activations to those of the pre-activations and of the routing weights."""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.gemm.kernels.activations import beyond, gate_and_slope, load_parts, store_parts, up_factor
from moeroute.backends.cpu.gemm.kernels.runs import used_rows
from moeroute.backends.cpu.jit.floats import KINDS, load_floats, read_float, rounded, store_floats
from moeroute.backends.cpu.jit.functions import total
from moeroute.backends.cpu.jit.memory import read, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, I32, Value, branch, fma, full, where
from moeroute.backends.protocol import CLAMPED


def build(dtype: str, name: str, gate: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size, per_column = kind.size, 1 if gate == "none" else 2

    @traced
    def step(
        dot: Value,
        rows: Sequence[Value],
        column: Value,
        width: Value,
        share: Value,
        clamp: Sequence[Value],
        lanes: Any = None,
    ) -> Value:
        before, grad, grad_before, weighted = rows
        parts = load_parts(kind, gate, before, column, width, lanes)
        value, slope = gate_and_slope(name, parts[0], clamp)
        factor = None if gate == "none" else up_factor(name, parts[1], clamp)
        activation = value if factor is None else value * factor

        def weigh(x: Value) -> Value:
            return where(share != 0, x * share, 0.0)

        def differentiate() -> Value:
            incoming = load_floats(kind, 16, grad + column * size, lanes)
            slopes = [slope] if factor is None else [slope * factor, value]
            if name == CLAMPED:
                clamped = beyond(rounded(kind, full(F32, 0, clamp[0])), parts)
                slopes = [where(is_beyond, 0.0, x) for is_beyond, x in zip(clamped, slopes, strict=True)]
            grads = [weigh(x * incoming) for x in slopes]
            branch(grad_before != 0, lambda: store_parts(kind, gate, grad_before, column, width, grads, lanes))
            return fma(incoming, activation, dot)

        branch(weighted != 0, lambda: store_floats(kind, weighted + column * size, weigh(activation), lanes))
        return branch(grad != 0, differentiate, lambda: dot)

    def activation_backward(
        part: int,
        parts: int,
        pre_activations: Pointer,
        stride: int,
        grad: OptionalPointer,
        grad_stride: int,
        row_count: int,
        width: int,
        offsets: OptionalPointer,
        experts: int,
        row_to_slot: OptionalPointer,
        weights: OptionalPointer,
        weights_code: int,
        grad_pre_activations: OptionalPointer,
        weighted: OptionalPointer,
        grad_weights: OptionalPointer,
        limit: float,
        alpha: float,
        shift: float,
    ) -> None:
        used = used_rows(offsets, experts, row_count)
        for row in range(used * part // parts, used * (part + 1) // parts):
            slot = read(I32, row_to_slot, row) if weights else 0
            share = read_float(weights_code, weights, slot) if weights else 1.0
            rows = (
                pre_activations + row * stride * size,
                grad and grad + row * grad_stride * size,
                grad_pre_activations and grad_pre_activations + row * per_column * width * size,
                weighted and weighted + row * width * size,
            )
            dot, clamp, whole = full(F32, 16, 0), (limit, alpha, shift), width & -16
            for column in range(0, whole, 16):
                dot = step(dot, rows, column, width, share, clamp)
            if whole < width:
                dot = step(dot, rows, whole, width, share, clamp, width - whole)
            if grad_weights:
                write(F32, grad_weights, slot, total(dot))

    return activation_backward
