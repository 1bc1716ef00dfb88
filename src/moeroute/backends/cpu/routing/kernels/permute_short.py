"""Copying tokens to their rows, where those are so short that the cost per slot is what counts.

A row is a fixed number of moves, of which the last overlaps the one before, so that none is masked.
"""

from collections.abc import Callable, Sequence

from moeroute.backends.cpu.jit.memory import fill_bytes, load, prefetch, read, read_index, store
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import I8, I32, Value
from moeroute.backends.cpu.limits import LINE
from moeroute.backends.cpu.routing.kernels.rows import rows_to_write

_PREFETCHED_BYTES = 8 << 20  # A smaller output is in the caches already.
_ROWS_AHEAD = 16


def build(unit: int, units: int) -> Callable[..., None]:
    """For rows of more than `units` - 1 and at most `units` times `unit` bytes, a power of two; and at least one."""

    def addresses_in(row: Value, size: Value) -> list[Value]:
        return [*(row + i * unit for i in range(units - 1)), row + size - unit]

    @traced
    def load_row(row: Value, size: Value) -> list[Value]:
        return [load(I8, unit, address) for address in addresses_in(row, size)]

    @traced
    def store_row(row: Value, size: Value, pieces: Sequence[Value]) -> None:
        for address, piece in zip(addresses_in(row, size), pieces, strict=True):
            store(address, piece)

    @traced
    def prefetch_row(row: Value) -> None:
        for line in range(0, unit * units, LINE):
            prefetch(row + line)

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
        """Takes what the kernel for long rows does, but always writes through the caches."""
        if not row_size:
            return
        rows, slots = rows_to_write(stop - start, offsets, experts), count * k
        is_large = rows * row_size >= _PREFETCHED_BYTES
        if row_to_slot:  # Going by row reads each token k times, but makes each thread's writes one stream.
            shift = 31
            while 1 << (shift - 31) < k:
                shift += 1
            reciprocal = ((1 << shift) + k - 1) // max(k, 1)  # Exact for every slot below 2^31.
            last = (part + 1) * rows // parts
            for row in range(part * rows // parts, last):
                slot = read(I32, row_to_slot, row)
                if units > 1 and is_large:
                    prefetch_row(
                        tokens
                        + (read(I32, row_to_slot, min(row + _ROWS_AHEAD, last - 1)) * reciprocal >> shift) * stride
                    )
                    prefetch_row(out + (row + _ROWS_AHEAD) * row_size)
                if 0 <= slot < slots:
                    store_row(
                        out + row * row_size,
                        row_size,
                        load_row(tokens + (slot * reciprocal >> shift) * stride, row_size),
                    )
                else:
                    fill_bytes(out + row * row_size, row_size, 0)
            return
        for token in range(part * count // parts, (part + 1) * count // parts):
            pieces = load_row(tokens + token * stride, row_size)
            for slot in range(token * k, (token + 1) * k):
                position = read_index(index, itemsize, slot)
                if start <= position < stop:
                    destination = out + (position - start) * row_size
                    prefetch_row(destination + row_size + (LINE - 1))  # An expert's next row follows its last.
                    store_row(destination, row_size, pieces)

    return permute
