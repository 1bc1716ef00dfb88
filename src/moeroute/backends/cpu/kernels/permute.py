"""Copying tokens to their rows. Going by token reads each from memory once, however many rows it has."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import copy_bytes, fence, read, read_index
from moeroute.backends.cpu.jit.values import I32
from moeroute.backends.cpu.kernels.rows import stream_bytes, zero_unused_rows


def build() -> Callable[..., None]:
    def permute(
        begin: int,
        end: int,
        parts: int,
        tokens: int,
        stride: int,
        row_size: int,
        index: int,
        itemsize: int,
        slots: int,
        k: int,
        start: int,
        stop: int,
        row_to_slot: int,
        offsets: int,
        experts: int,
        out: int,
        streaming: int,
    ) -> None:
        for part in range(begin, end):
            first = part * slots // parts
            token, choice = divmod(first, max(k, 1))
            for slot in range(first, (part + 1) * slots // parts):
                position = read_index(index, itemsize, slot)
                if start <= position < stop:
                    if streaming:
                        stream_bytes(out + (position - start) * row_size, tokens + token * stride, row_size)
                    else:
                        copy_bytes(out + (position - start) * row_size, tokens + token * stride, row_size)
                token, choice = (token + 1, 0) if choice + 1 == k else (token, choice + 1)
            if row_to_slot:
                rows = min(stop - start, read(I32, offsets, experts - 1)) if offsets else stop - start
                zero_unused_rows(part, parts, out, row_size, row_to_slot, rows)
        if streaming:
            fence()

    return permute
