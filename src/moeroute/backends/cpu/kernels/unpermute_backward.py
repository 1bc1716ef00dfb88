"""Both gradients of unpermute in one pass. Going by token reads each incoming gradient from memory once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, join_line, load_line, read_float, write_float
from moeroute.backends.cpu.jit.memory import fence, prefetch, read, read_index, store, stream
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, F64, I32, Value, branch, fma, full, pairwise, where
from moeroute.backends.cpu.kernels.functions import total
from moeroute.backends.cpu.kernels.rows import zero_unused_rows
from moeroute.backends.cpu.limits import LINE, PREFETCH_BYTES


def build(dtype: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    per_line = 4 // size
    lines = 4 // per_line  # Four sums hide the latency of a multiply-add.
    block = lines * LINE

    @traced
    def zeros(count: int) -> list[Value]:
        return [full(F32, 16, 0)] * count

    @traced
    def step(
        lines: int,
        dots: Sequence[Value],
        grad: Value,
        row: Value,
        upcoming: Value,
        grad_row: Value,
        weight: Value,
        offset: Value,
        streaming: Value,
        count: Any = None,
    ) -> list[Value]:
        """Add `lines` of grad * row to `dots`, and write weight * grad. A row at address 0 is left out."""
        dots = list(dots)
        for line in range(lines):
            at = offset + line * LINE
            grads = load_line(kind, grad + at, count)
            prefetch(upcoming + line * LINE)
            factors = load_line(kind, where(row == 0, grad, row) + at, count)
            for i, (x, y) in enumerate(zip(grads, factors, strict=True), line * per_line):
                dots[i] = fma(x, y, dots[i])

            def write_line(grads: Sequence[Value] = grads, at: Value = at) -> None:
                scaled = join_line(kind, [x * weight for x in grads])
                branch(streaming, lambda: stream(grad_row + at, scaled), lambda: store(grad_row + at, scaled, count))

            branch(grad_row != 0, write_line)
        return dots

    @traced
    def dot_total(dots: Sequence[Value]) -> Value:
        return total(pairwise(operator.add, dots).to(F64))

    @traced
    def add_line(sums: Sequence[Value], address: Value, weight: Value, count: Value) -> list[Value]:
        return [fma(x, weight, partial) for x, partial in zip(load_line(kind, address, count), sums, strict=True)]

    @traced
    def store_line(address: Value, sums: Sequence[Value], count: Value) -> None:
        store(address, join_line(kind, sums), count)

    @inlined
    def sum_chain(
        out: int, row_size: int, head: int, next_slot: int, k: int, grads: int, stride: int, weights: int, code: int
    ) -> None:
        """The gradient of a row that several slots name."""
        for offset in range(0, row_size, LINE):
            sums, count, slot = zeros(per_line), min(LINE, row_size - offset) // size, head
            while slot >= 0:
                weight = read_float(code, weights, slot) if weights else full(F32, 0, 1)
                sums = add_line(sums, grads + slot // k * stride + offset, weight, count)
                slot = read(I32, next_slot, slot)
            store_line(out + offset, sums, count)

    def unpermute_backward(
        begin: int,
        end: int,
        parts: int,
        grad_out: int,
        grad_stride: int,
        rows: int,
        stride: int,
        hidden: int,
        index: int,
        itemsize: int,
        slots: int,
        k: int,
        start: int,
        stop: int,
        weights: int,
        weights_code: int,
        row_to_slot: int,
        next_slot: int,
        grad_rows: int,
        row_count: int,
        grad_weights: int,
        grad_weights_code: int,
        streaming: int,
    ) -> None:
        row_size, grad_stride, stride = hidden * size, grad_stride * size, stride * size
        first, last = begin * slots // parts, end * slots // parts
        later = first
        for slot in range(first, last):
            position, dot = read_index(index, itemsize, slot), 0.0
            if start <= position < stop:
                grad = grad_out + slot // k * grad_stride
                row = upcoming = rows + (position - start) * stride if rows else 0
                later = max(later, slot + 1)
                while later < last and not start <= read_index(index, itemsize, later) < stop:
                    later += 1
                if later < last:
                    upcoming = rows + (read_index(index, itemsize, later) - start) * stride
                grad_row = 0
                if grad_rows and read(I32, row_to_slot, position - start) == slot:
                    grad_row = grad_rows + (position - start) * row_size
                    if next_slot and read(I32, next_slot, slot) >= 0:
                        sum_chain(grad_row, row_size, slot, next_slot, k, grad_out, grad_stride, weights, weights_code)
                        grad_row = 0
                weight = read_float(weights_code, weights, slot) if weights else full(F32, 0, 1)
                upcoming = upcoming if rows else grad + grad_stride
                aligned = streaming != 0 and grad_row & (LINE - 1) == 0
                dots, whole = zeros(4), row_size & -block
                distance = min(row_size, PREFETCH_BYTES // 4)
                for offset in range(0, whole, block):
                    lead = offset + distance
                    lead += (row or grad) if lead < row_size else upcoming - row_size
                    dots = step(lines, dots, grad, row, lead, grad_row, weight, offset, aligned)
                for offset in range(whole, row_size, LINE):
                    count = min(LINE, row_size - offset) // size
                    dots = step(1, dots, grad, row, upcoming + offset, grad_row, weight, offset, False, count)
                dot = dot_total(dots)
            if grad_weights:
                write_float(grad_weights_code, grad_weights, slot, dot)
        if grad_rows:
            for part in range(begin, end):
                zero_unused_rows(part, parts, grad_rows, row_size, row_to_slot, row_count)
        if streaming:
            fence()

    return unpermute_backward
