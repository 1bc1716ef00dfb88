"""Writing whole rows of bytes."""

from typing import Any

from moeroute.backends.cpu.jit.memory import copy_bytes, fill_bytes, load, prefetch, read, read_index, store, stream
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import I32
from moeroute.backends.cpu.limits import LINE

_WRITE_AHEAD = 2048
_STRING_COPY_BYTES = 4096  # Beyond this, the C library's string instruction has paid for its start.


@inlined
def copy_row(destination: int, source: int, size: int, streaming: int, following: int) -> None:
    """`following` is the row that will be written next."""
    head = -destination & (LINE - 1)
    tail = head + ((size - head) & -LINE)
    if streaming:  # The ends share lines with other rows, and must not overlap what is streamed.
        if head:
            copy_bytes(destination, source, head)
        for offset in range(head, tail, LINE):
            stream(destination + offset, load(I32, 16, source + offset))
        if tail < size:
            copy_bytes(destination + tail, source + tail, size - tail)
    elif size > _STRING_COPY_BYTES:
        copy_bytes(destination, source, size)
    else:
        store(destination, load(I32, 16, source))
        distance = min(size, _WRITE_AHEAD)
        for offset in range(head, tail, LINE):
            prefetch(offset + distance + (destination if offset + distance < size else following - size))
            store(destination + offset, load(I32, 16, source + offset))
        store(destination + size - LINE, load(I32, 16, source + size - LINE))


@inlined
def rows_to_write(rows: int, offsets: int, experts: int) -> int:
    """Those below the last of `offsets`. `experts` is their number, or -1 without them."""
    if experts < 0:
        return rows
    return max(0, min(rows, read(I32, offsets, experts - 1))) if experts else 0


@inlined
def zero_unused_rows(part: int, parts: int, out: int, row_size: int, rows: int, inverse: int, index: Any) -> None:
    """Those that no slot will be written to, whatever a plan's two tables hold: their memory may have been used before.

    Parts take turns by the run of rows, since the unused ones tend to lie together.
    """
    positions, itemsize, slots, start = index
    run = 1 + (1 << 18) // (row_size + 1)
    first = part * run
    while first < rows:
        for row in range(first, min(first + run, rows)):
            slot = read(I32, inverse, row)
            if not 0 <= slot < slots or read_index(positions, itemsize, slot) != start + row:
                fill_bytes(out + row * row_size, row_size, 0)
        first += parts * run
