"""Copying tokens to their rows. Going by token reads each from memory once, however many rows it has."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fence, read, read_index
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.values import I32
from moeroute.backends.cpu.routing.kernels.rows import copy_row, zero_unused_rows

_LONG_ROW = 512  # Bytes from which a copy costs far more than every thread reading every index.


def build() -> Callable[..., None]:
    def permute(
        part: int,
        parts: int,
        tokens: Pointer,
        stride: int,
        row_size: int,
        index: Pointer,
        itemsize: int,
        slots: int,
        k: int,
        start: int,
        stop: int,
        row_to_slot: OptionalPointer,
        offsets: OptionalPointer,
        experts: int,
        out: Pointer,
        streaming: int,
    ) -> None:
        """`experts` is the length of `offsets`, or -1 without them."""
        rows = stop - start
        if experts >= 0:
            rows = max(0, min(rows, read(I32, offsets, experts - 1))) if experts else 0
        first, last, low, high = part * slots // parts, (part + 1) * slots // parts, start, stop
        if not streaming and row_size >= _LONG_ROW:
            # While the output stays in the caches, threads that write neighbouring rows take lines from each other.
            first, last, low = 0, slots, start + part * rows // parts
            high = stop if part + 1 == parts else start + (part + 1) * rows // parts
        token, choice = divmod(first, max(k, 1))
        destination = source = 0
        for slot in range(first, last):
            position = read_index(index, itemsize, slot)
            if low <= position < high:
                following = out + (position - start) * row_size
                if destination:  # Each copy waits for the next one's address, to prefetch it.
                    copy_row(destination, source, row_size, streaming, following)
                destination, source = following, tokens + token * stride
            token, choice = (token + 1, 0) if choice + 1 == k else (token, choice + 1)
        if destination:
            copy_row(destination, source, row_size, streaming, destination)
        if row_to_slot:
            zero_unused_rows(part, parts, out, row_size, row_to_slot, rows)
        if streaming:
            fence()

    return permute
