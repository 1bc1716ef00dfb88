"""From the gradient of the weighted activations to those of the pre-activations and of the routing weights."""

from collections.abc import Callable, Sequence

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
        lanes: Value,
        width: Value,
        share: Value,
        clamp: Sequence[Value],
    ) -> Value:
        before, grad, grad_before, weighted = rows
        parts = load_parts(kind, gate, before, column, width, lanes)
        incoming = branch(
            grad != 0, lambda: load_floats(kind, 16, grad + column * size, lanes), lambda: full(F32, 16, 0)
        )
        value, slope = gate_and_slope(name, parts[0], clamp)
        slopes, activation = [slope], value
        if gate != "none":
            factor = up_factor(name, parts[1], clamp)
            slopes, activation = [slope * factor, value], value * factor
        if name == CLAMPED:
            clamped = beyond(rounded(kind, full(F32, 0, clamp[0])), parts)
            slopes = [where(is_beyond, 0.0, x) for is_beyond, x in zip(clamped, slopes, strict=True)]

        def weigh(x: Value) -> Value:
            return where(share != 0, x * share, 0.0)

        grads = [weigh(x * incoming) for x in slopes]
        branch(grad_before != 0, lambda: store_parts(kind, gate, grad_before, column, width, grads, lanes))
        branch(weighted != 0, lambda: store_floats(kind, weighted + column * size, weigh(activation), lanes))
        return fma(incoming, activation, dot)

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
            dot = full(F32, 16, 0)
            for column in range(0, width, 16):
                dot = step(dot, rows, column, min(16, width - column), width, share, (limit, alpha, shift))
            if grad_weights:
                write(F32, grad_weights, slot, total(dot))

    return activation_backward
