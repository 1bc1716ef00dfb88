"""Writing whole rows of bytes."""

from moeroute.backends.cpu.jit.memory import copy_bytes, fill_bytes, load, read, stream
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import I32
from moeroute.backends.cpu.limits import LINE


@inlined
def stream_bytes(destination: int, source: int, size: int) -> None:
    head = min(size, -destination & (LINE - 1))
    tail = head + ((size - head) & -LINE)
    if head:
        copy_bytes(destination, source, head)
    for offset in range(head, tail, LINE):
        stream(destination + offset, load(I32, 16, source + offset))
    if tail < size:
        copy_bytes(destination + tail, source + tail, size - tail)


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
