"""Copying tokens to their rows, where those are long. Going by token reads each from memory once."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fence, read_index
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.routing.kernels.rows import copy_row, rows_to_write, zero_unused_rows


def build() -> Callable[..., None]:
    def permute(
        part: int,
        parts: int,
        tokens: Pointer,
        count: int,
        stride: int,
        row_size: int,
        index: Pointer,
        itemsize: int,
        k: int,
        start: int,
        stop: int,
        row_to_slot: OptionalPointer,
        offsets: OptionalPointer,
        experts: int,
        out: Pointer,
        streaming: int,
    ) -> None:
        rows, slots = rows_to_write(stop - start, offsets, experts), count * k
        first, last, low, high = part * slots // parts, (part + 1) * slots // parts, start, stop
        if not streaming:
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
            zero_unused_rows(part, parts, out, row_size, rows, row_to_slot, (index, itemsize, slots, start))
        if streaming:
            fence()

    return permute
