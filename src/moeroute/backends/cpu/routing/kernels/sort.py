"""A stable radix sort of slots by ids of any size. Real expert ids take one pass."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, read_index, stack, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.tracing import subroutine, traced
from moeroute.backends.cpu.jit.values import I32, I64, Value, full, where

_DIGIT_BITS = 13
_CURSORS_BYTES = 4 << _DIGIT_BITS


@traced
def _digit(key: Value, last: Value, shift: Value) -> Value:
    return where(key < 0, last, key).unsigned_shift(shift) & ((1 << _DIGIT_BITS) - 1)


@traced
def _successor(key: Value) -> Value:
    """Keys are unsigned, so this may wrap, which Numba assumes that its own integers never do."""
    return full(I64, 0, key) + 1


@traced
def _shifted(key: Value, shift: Value) -> Value:
    return where(shift < 64, key.unsigned_shift(shift), 0)


@subroutine
def _inverts(ids: int, itemsize: int, slots: int, slot_to_row: int, row_to_slot: int) -> bool:
    """Whether ids that are all below `slots` are a permutation, as a `row_idx` is. Both tables are then filled."""
    fill_bytes(row_to_slot, 4 * slots, 0xFF)
    for slot in range(slots):
        row = read_index(ids, itemsize, slot)
        if row < 0 or read(I32, row_to_slot, row) >= 0:
            return False
        write(I32, row_to_slot, row, slot)
        write(I32, slot_to_row, slot, row)
    return True


def build() -> Callable[..., None]:
    def sort(
        part: int, parts: int, ids: Pointer, itemsize: int, slots: int, slot_to_row: Pointer, row_to_slot: Pointer
    ) -> None:
        largest = 0
        for slot in range(slots):
            largest = max(largest, read_index(ids, itemsize, slot))
        if largest == slots - 1 and _inverts(ids, itemsize, slots, slot_to_row, row_to_slot):
            return
        last = _successor(largest)  # The key of negative ids.
        passes = 1
        while _shifted(last, passes * _DIGIT_BITS):
            passes += 1
        digits = last + 1 if passes == 1 else 1 << _DIGIT_BITS
        cursors = stack(_CURSORS_BYTES)
        source, destination = (slot_to_row, row_to_slot) if passes & 1 else (row_to_slot, slot_to_row)
        for shift in range(0, passes * _DIGIT_BITS, _DIGIT_BITS):
            fill_bytes(cursors, 4 * digits, 0)
            for slot in range(slots):
                digit = _digit(read_index(ids, itemsize, slot), last, shift)
                write(I32, cursors, digit, read(I32, cursors, digit) + 1)
            row = 0
            for digit in range(digits):
                tally = read(I32, cursors, digit)
                write(I32, cursors, digit, row)
                row += tally
            for position in range(slots):
                slot = read(I32, source, position) if shift else position
                digit = _digit(read_index(ids, itemsize, slot), last, shift)
                row = read(I32, cursors, digit)
                write(I32, cursors, digit, row + 1)
                write(I32, destination, row, slot)
            source, destination = destination, source
        for row in range(slots):
            write(I32, slot_to_row, read(I32, row_to_slot, row), row)

    return sort
