"""Both gradients of unpermute in one pass. Going by token reads each incoming gradient from memory once."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, join_line, load_line, read_float, write_float
from moeroute.backends.cpu.jit.functions import total
from moeroute.backends.cpu.jit.memory import fence, prefetch, read, read_index, store, stream
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, F64, I32, Value, branch, fma, full, pairwise, where
from moeroute.backends.cpu.limits import LINE, PREFETCH_BYTES
from moeroute.backends.cpu.routing.kernels.chain_sums import build_chain_sum
from moeroute.backends.cpu.routing.kernels.rows import zero_unused_rows


def build(dtype: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    per_line = 4 // size
    lines = 4 // per_line  # Four sums hide the latency of a multiply-add.
    block, chain_sum = lines * LINE, build_chain_sum(kind)

    @traced
    def zeros(count: int) -> list[Value]:
        return [full(F32, 16, 0)] * count

    @traced
    def step(
        lines: int, dots: Sequence[Value], slot: Sequence[Value], offset: Value, streaming: Any, count: Any = None
    ) -> list[Value]:
        """Add `lines` of grad * row to `dots`, and write weight * grad unless its address is 0."""
        grad, row, grad_row, weight = slot
        weight = where(weight != weight, math.nan, weight)  # So that any NaN in the product is a short one.
        starts = [offset + line * LINE for line in range(lines)]
        grads = [load_line(kind, grad + start, count) for start in starts]

        def write_all(put: Callable[..., None], *count: Any) -> None:
            for start, line in zip(starts, grads, strict=True):
                put(grad_row + start, join_line(kind, [x * weight for x in line], has_short_nans=True), *count)

        factors = [x for start in starts for x in load_line(kind, row + start, count)]
        added = [fma(*terms) for terms in zip(itertools.chain(*grads), factors, dots, strict=False)]
        branch(grad_row != 0, lambda: branch(streaming, lambda: write_all(stream), lambda: write_all(store, count)))
        return [*added, *dots[len(added) :]]

    @traced
    def prefetch_block(row: Value, next_row: Value, lead: Value, row_size: Value) -> None:
        address = where(lead < row_size, row, next_row - row_size) + lead
        for line in range(0, block, LINE):
            prefetch(address + line)

    @traced
    def dot_total(dots: Sequence[Value]) -> Value:
        return total(pairwise(operator.add, dots).to(F64))

    def unpermute_backward(
        part: int,
        parts: int,
        grad_out: Pointer,
        grad_stride: int,
        rows: OptionalPointer,
        stride: int,
        hidden: int,
        index: Pointer,
        itemsize: int,
        slots: int,
        k: int,
        start: int,
        stop: int,
        weights: OptionalPointer,
        weights_code: int,
        row_to_slot: OptionalPointer,
        next_slot: OptionalPointer,
        grad_rows: OptionalPointer,
        row_count: int,
        grad_weights: OptionalPointer,
        grad_weights_code: int,
        streaming: int,
    ) -> None:
        row_size, grad_stride, stride = hidden * size, grad_stride * size, stride * size
        first, last = part * slots // parts, (part + 1) * slots // parts
        later, distance = first, min(row_size, PREFETCH_BYTES // 2)
        for slot in range(first, last):
            position, dot, grad_row = read_index(index, itemsize, slot), 0.0, 0
            is_named = start <= position < stop
            is_last = next_slot == 0 or read(I32, next_slot, slot) < 0
            if is_named and is_last and grad_rows and read(I32, row_to_slot, position - start) == slot:
                grad_row = grad_rows + (position - start) * row_size
            if is_named and rows | grad_row:
                grad = grad_out + slot // k * grad_stride
                later = max(later, slot + 1)
                while later < last and not start <= read_index(index, itemsize, later) < stop:
                    later += 1
                following = read_index(index, itemsize, min(later, slots - 1)) - start
                # Where the weights need no gradient, the dot product is of what is in the cache anyway, and unused.
                row, next_row = grad, grad + grad_stride
                if rows:
                    row, next_row = rows + (position - start) * stride, rows + following * stride
                weight = read_float(weights_code, weights, slot) if weights else full(F32, 0, 1)
                aligned = streaming != 0 and grad_row & (LINE - 1) == 0
                dots, operands = zeros(4), (grad, row, grad_row, weight)
                for offset in range(0, row_size, block):
                    prefetch_block(row, next_row, offset + distance, row_size)
                    if grad_row and not aligned:
                        prefetch_block(grad_row, grad_rows + following * row_size, offset + distance, row_size)
                    if offset + block <= row_size:
                        dots = step(lines, dots, operands, offset, aligned)
                for offset in range(row_size & -block, row_size, LINE):
                    dots = step(1, dots, operands, offset, False, min(LINE, row_size - offset) // size)
                dot = dot_total(dots)
            if grad_weights:
                write_float(grad_weights_code, grad_weights, slot, dot)
        if next_slot:
            for named in range(part * row_count // parts, (part + 1) * row_count // parts):
                head, out = read(I32, row_to_slot, named), grad_rows + named * row_size
                if head >= 0 and read(I32, next_slot, head) >= 0:
                    chain_sum(out, row_size, head, next_slot, k, grad_out, grad_stride, weights, weights_code)
        if grad_rows:
            zero_unused_rows(part, parts, grad_rows, row_size, row_count, row_to_slot, (index, itemsize, slots, start))
        if streaming:
            fence()

    return unpermute_backward
