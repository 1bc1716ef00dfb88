"""The gradient of a row that several slots name. The sums wait on the stack, so that a chain is followed only once."""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import join_line, load_line, read_float
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store
from moeroute.backends.cpu.jit.tracing import subroutine, traced
from moeroute.backends.cpu.jit.values import F32, I32, Kind, Value, fma, full, where
from moeroute.backends.cpu.limits import LINE

_COLUMNS = 4096


def build_chain_sum(kind: Kind) -> Callable[..., None]:
    size, per_line = kind.size, 4 // kind.size

    def cells(sums: Value, offset: Value) -> list[Value]:
        return [sums + offset * per_line + i * LINE for i in range(per_line)]

    @traced
    def add_line(sums: Value, row: Value, offset: Value, weight: Value, is_first: Value, count: Any = None) -> None:
        for cell, x in zip(cells(sums, offset), load_line(kind, row + offset, count), strict=True):
            store(cell, fma(x, weight, where(is_first, full(F32, 16, 0), load(F32, 16, cell))))

    @traced
    def put_line(out: Value, sums: Value, offset: Value, count: Any = None) -> None:
        store(out + offset, join_line(kind, [load(F32, 16, cell) for cell in cells(sums, offset)]), count)

    @subroutine
    def chain_sum(
        out: int, row_size: int, head: int, next_slot: int, k: int, grads: int, stride: int, weights: int, code: int
    ) -> None:
        sums = stack(_COLUMNS, 4)
        for start in range(0, row_size, _COLUMNS * size):
            length, slot = min(_COLUMNS * size, row_size - start), head
            whole, row = length & -LINE, grads + start + head // k * stride
            while slot >= 0:
                weight = read_float(code, weights, slot) if weights else full(F32, 0, 1)
                is_first, slot = slot == head, read(I32, next_slot, slot)
                following = grads + start + max(slot, 0) // k * stride
                for offset in range(0, whole, LINE):
                    prefetch(following + offset)
                    add_line(sums, row, offset, weight, is_first)
                if whole < length:
                    add_line(sums, row, whole, weight, is_first, (length - whole) // size)
                row = following
            for offset in range(0, whole, LINE):
                put_line(out + start, sums, offset)
            if whole < length:
                put_line(out + start, sums, whole, (length - whole) // size)

    return chain_sum
