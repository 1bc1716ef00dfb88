"""The weighted sum of long rows, by the block of columns.

It prefetches a fixed number of bytes ahead, on into the next token's rows. Rows are scattered, so the processor's own
prefetcher starts too late.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import join_line, load_line
from moeroute.backends.cpu.jit.memory import load, prefetch, read, store, stream
from moeroute.backends.cpu.jit.target import AVX512, NATIVE_LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I64, Kind, Value, branch, fma, full
from moeroute.backends.cpu.limits import LINE, PREFETCH_BYTES, TERM_BYTES, TERMS_AHEAD

# From memory, 16-bit rows come a quarter faster two at a time than all k side by side on Zen 5, with the sums waiting
# on the stack. With narrower vectors, as on Zen 3, carrying the sums costs more than that gains.
_PASS_BYTES = 2 * TERM_BYTES
CARRIED_COLUMNS = 4096


def block_bytes(kind: Kind) -> int:
    """As many lines as keep the sums in eight registers."""
    return max(1, NATIVE_LANES * kind.size // 8) * LINE


def build_long_sum(kind: Kind) -> Callable[..., None]:
    size, block = kind.size, block_bytes(kind)
    per_line, lines = 4 // size, range(0, block, LINE)

    @traced
    def zeros() -> list[Value]:
        return [full(F32, 16, 0)] * (len(lines) * per_line)

    @traced
    def accumulate(sums: Sequence[Value], term: Value, offset: Value) -> list[Value]:
        address, weight = read(I64, term, 0) + offset, read(F32, term + 8, 0)
        values = (value for line in lines for value in load_line(kind, address + line))
        return [fma(value, weight, partial) for value, partial in zip(values, sums, strict=True)]

    @traced
    def prefetch_block(address: Value) -> None:
        for line in lines:
            prefetch(address + line)

    @traced
    def finish(address: Value, sums: Sequence[Value], streaming: Value) -> None:
        joined = [join_line(kind, sums[start : start + per_line]) for start in range(0, len(sums), per_line)]

        def write_all(put: Callable[..., None]) -> None:
            for line, value in zip(lines, joined, strict=True):
                put(address + line, value)

        branch(streaming, lambda: write_all(stream), lambda: write_all(store))

    @traced
    def recall(carried: Value, offset: Value) -> list[Value]:
        return [load(F32, 16, carried + offset * per_line + LINE * i) for i in range(len(lines) * per_line)]

    @traced
    def carry(carried: Value, offset: Value, sums: Sequence[Value]) -> None:
        for i, vector in enumerate(sums):
            store(carried + offset * per_line + LINE * i, vector)

    @inlined
    def sum_terms(out: int, first: int, last: int, row_size: int, span: Any, earlier: int, onward: int) -> None:
        """One pass. It starts from the sums at `earlier` and leaves them at `onward`, unless those are 0."""
        left, right, streaming = span
        terms = (last - first) // TERM_BYTES
        distance, ahead = max(block, PREFETCH_BYTES // max(terms, 1) & -LINE), terms
        if distance >= row_size:
            distance, ahead = row_size, max(terms, PREFETCH_BYTES // row_size)
        ahead = min(ahead, TERMS_AHEAD) * TERM_BYTES
        # With so few instructions per line, several long rows are read faster by the processor's prefetcher alone.
        prefetching = size < 4 or row_size < 4096 or terms < 4
        for term in range(first + ahead, last + ahead, TERM_BYTES):
            prefetch(read(I64, term, 0) + ((row_size - 1) | (LINE - 1)))  # An unaligned row ends in one more line.
        offset = left
        while offset < right:
            place, offset = offset, min(offset, right - block)  # The last block may repeat some columns.
            sums, lead = recall(earlier, place) if earlier else zeros(), offset + distance
            later, lead = (0, lead) if lead < row_size else (ahead, lead - row_size)
            for term in range(first, last, TERM_BYTES):
                if prefetching:
                    prefetch_block(read(I64, term + later, 0) + lead)
                sums = accumulate(sums, term, offset)
            if onward:
                carry(onward, place, sums)
            else:
                if not streaming:
                    prefetch_block(out + offset + 1024)
                finish(out + offset, sums, streaming)
            offset += block

    @inlined
    def long_sum(
        out: int, first: int, last: int, row_size: int, left: int, right: int, streaming: int, carried: int
    ) -> None:
        """The bytes from `left` to `right` of one token. `carried` has room for CARRIED_COLUMNS sums."""
        in_passes = AVX512 and size == 2 and streaming != 0 and row_size <= CARRIED_COLUMNS * size
        span, earlier, onward = (left, right, streaming != 0 and (out | row_size) & (LINE - 1) == 0), 0, carried
        while onward:
            onward = carried if in_passes and last - first > _PASS_BYTES else 0
            until = first + _PASS_BYTES if onward else last
            sum_terms(out, first, until, row_size, span, earlier, onward)
            first, earlier = until, onward

    return long_sum
