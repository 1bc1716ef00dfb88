"""Writing whole rows of bytes."""

from moeroute.backends.cpu.jit.memory import copy_bytes, fill_bytes, load, prefetch, read, store, stream
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import I8, I32
from moeroute.backends.cpu.limits import LINE

_WRITE_AHEAD = 2048
_STREAMED_ROW = 512
_STRING_COPY_BYTES = 4096  # Beyond this, the C library's string instruction has paid for its start.


@inlined
def copy_row(destination: int, source: int, size: int, streaming: int, following: int) -> None:
    """`following` is the row that will be written next."""
    if size <= LINE:
        store(destination, load(I8, LINE, source, size), size)
        return
    if size > _STRING_COPY_BYTES and not streaming:
        copy_bytes(destination, source, size)
        return
    head = -destination & (LINE - 1)
    tail = head + ((size - head) & -LINE)
    if (
        streaming and size >= _STREAMED_ROW
    ):  # The ends share lines with other rows, and must not overlap what is streamed.
        if head:
            copy_bytes(destination, source, head)
        for offset in range(head, tail, LINE):
            stream(destination + offset, load(I32, 16, source + offset))
        if tail < size:
            copy_bytes(destination + tail, source + tail, size - tail)
    else:
        store(destination, load(I32, 16, source))
        distance = min(size, _WRITE_AHEAD)
        for offset in range(head, tail, LINE):
            prefetch(offset + distance + (destination if offset + distance < size else following - size))
            store(destination + offset, load(I32, 16, source + offset))
        store(destination + size - LINE, load(I32, 16, source + size - LINE))


@inlined
def zero_unused_rows(part: int, parts: int, out: int, row_size: int, row_to_slot: int, rows: int) -> None:
    """Parts take turns by the run of rows, since the unused ones tend to lie together."""
    run = 1 + (1 << 18) // (row_size + 1)
    first = part * run
    while first < rows:
        for row in range(first, min(first + run, rows)):
            if read(I32, row_to_slot, row) < 0:
                fill_bytes(out + row * row_size, row_size, 0)
        first += parts * run
