"""Chaining the slots that name each row."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, read_index, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.values import I32


def build() -> Callable[..., None]:
    def invert_index(
        part: int,
        parts: int,
        index: Pointer,
        itemsize: int,
        slots: int,
        start: int,
        stop: int,
        row_to_slot: Pointer,
        rows: int,
        next_slot: Pointer,
    ) -> None:
        fill_bytes(row_to_slot, 4 * rows, 0xFF)
        for slot in range(slots - 1, -1, -1):
            position, successor = read_index(index, itemsize, slot), -1
            if start <= position < stop:
                successor = read(I32, row_to_slot, position - start)
                write(I32, row_to_slot, position - start, slot)
            write(I32, next_slot, slot, successor)

    return invert_index
