"""The weighted sum of each token's rows.

The slots of a batch of tokens are first turned into a list of terms, (address, weight), without the skipped ones. The
sum then has no branch, and can prefetch a fixed number of bytes ahead, on into the next token's rows. Rows are
scattered and short, so the processor's own prefetcher starts too late.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, join_line, load_line, read_float
from moeroute.backends.cpu.jit.memory import (
    fence,
    load,
    prefetch,
    read,
    read_index,
    scratch,
    stack,
    store,
    stream,
    write,
)
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, branch, fma, full, maximum, minimum
from moeroute.backends.cpu.limits import FLOAT_TYPES, LINE, PREFETCH_BYTES, TERM_BYTES, TERMS_AHEAD, TERMS_PER_BATCH

# From memory, 16-bit rows come a quarter faster two at a time than all k side by side. The sums wait on the stack.
_PASS_BYTES = 2 * TERM_BYTES
_CARRIED_COLUMNS = 4096


@traced
def _add_term(terms: Value, count: Value, address: Value, weight: Any, wanted: Any) -> Value:
    write(I64, terms + count * TERM_BYTES, 0, address)
    write(F32, terms + count * TERM_BYTES + 8, 0, weight)
    return count + full(I64, 0, wanted)


@inlined
def _list_terms(
    terms: int, count: int, source: Any, index: int, itemsize: int, weights: int, kind: Any, first: int, k: int
) -> int:
    rows, stride, start, stop = source
    for slot in range(first, first + k):
        position = read_index(index, itemsize, slot)
        weight = read_float(kind, weights, slot) if weights else full(F32, 0, 1)
        wanted = (start <= position) & (position < stop) & (weight != 0)
        count = _add_term(terms, count, rows + (position - start) * stride, weight, wanted)
    return count


def build(dtype: str, short_lines: int) -> Callable[..., None]:
    """`short_lines` is 0, or a number of lines that a whole row fits in."""
    kind = KINDS[dtype]
    size, own_code = kind.size, FLOAT_TYPES.index(dtype)
    per_line = 4 // size
    lines = short_lines or max(1, NATIVE_LANES // 2 // per_line)  # As many as keep the sums in eight registers.
    block = lines * LINE

    def lines_of(length: Value | None) -> list[tuple[Any, Value | None]]:
        """The offset of each line of a block and, if the block has only `length` bytes, its number of elements."""
        offsets = range(0, block, LINE)
        if length is None:
            return [(at, None) for at in offsets]
        # Even a masked load waits for its lines, so an empty one stays on the last line that has been prefetched.
        last = (length - 1) & -LINE
        return [(minimum(at, last), minimum(maximum(length - at, 0), LINE) >> size // 2) for at in offsets]

    @traced
    def zeros() -> list[Value]:
        return [full(F32, 16, 0)] * (lines * per_line)

    @traced
    def accumulate(sums: Sequence[Value], term: Value, offset: Value, length: Value | None = None) -> list[Value]:
        address, weight = read(I64, term, 0) + offset, read(F32, term + 8, 0)
        values = (value for at, count in lines_of(length) for value in load_line(kind, address + at, count))
        return [fma(value, weight, partial) for value, partial in zip(values, sums, strict=True)]

    @traced
    def prefetch_block(address: Value, length: Value | None = None) -> None:
        for at, _ in lines_of(length):
            prefetch(address + at)

    @traced
    def finish(address: Value, sums: Sequence[Value], streaming: Any, length: Value | None = None) -> None:
        joined = [join_line(kind, sums[start : start + per_line]) for start in range(0, len(sums), per_line)]

        def write_all(streamed: bool) -> None:
            for (at, count), value in zip(lines_of(length), joined, strict=True):
                if streamed:
                    stream(address + at, value)
                else:
                    store(address + at, value, count)

        branch(streaming, lambda: write_all(True), lambda: write_all(False))

    @traced
    def recall(carried: Value, offset: Value) -> list[Value]:
        return [load(F32, 16, carried + offset * per_line + LINE * i) for i in range(lines * per_line)]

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
    def sum_short_terms(out: int, first: int, last: int, row_size: int) -> None:
        sums = zeros()
        for term in range(first, last, TERM_BYTES):
            upcoming = read(I64, term + TERMS_AHEAD // 2 * TERM_BYTES, 0)
            prefetch_block(upcoming, row_size)
            prefetch(upcoming + ((row_size - 1) | (LINE - 1)))
            sums = accumulate(sums, term, 0, row_size)
        finish(out, sums, False, row_size)

    def unpermute(
        part: int,
        parts: int,
        workspace: OptionalPointer,
        workspace_size: int,
        rows: Pointer,
        stride: int,
        hidden: int,
        index: Pointer,
        itemsize: int,
        tokens: int,
        k: int,
        start: int,
        stop: int,
        weights: OptionalPointer,
        weights_code: int,
        out: Pointer,
        streaming: int,
        skip1: OptionalPointer,
        skip2: OptionalPointer,
        bias: OptionalPointer,
        experts: int,
        ids: OptionalPointer,
        ids_itemsize: int,
    ) -> None:
        terms, ends = scratch(workspace, part * workspace_size), stack(TERMS_PER_BATCH, 4)
        row_size = hidden * size
        if row_size == 0:
            return
        # Work is shared out by the block of columns, so a few wide tokens still keep every thread busy.
        blocks = max(1, row_size // block)
        first_token, left = divmod(tokens * blocks * part // parts, blocks)
        last_token, right = divmod(tokens * blocks * (part + 1) // parts - 1, blocks)
        in_passes = size == 2 and streaming != 0 and hidden <= _CARRIED_COLUMNS
        token, carried = first_token, stack(_CARRIED_COLUMNS, 4)
        while token <= last_token:
            batch, count = token, 0
            while token <= last_token and count < TERMS_PER_BATCH and token - batch < TERMS_PER_BATCH:
                source = rows, stride * size, start, stop
                if itemsize == 4 and weights and weights_code == 0:  # The usual types, without their branches.
                    count = _list_terms(terms, count, source, index, 4, weights, F32, token * k, k)
                elif itemsize == 4 and weights and weights_code == own_code:
                    count = _list_terms(terms, count, source, index, 4, weights, kind, token * k, k)
                else:
                    count = _list_terms(terms, count, source, index, itemsize, weights, weights_code, token * k, k)
                if bias:
                    source = bias, row_size, 0, experts
                    count = _list_terms(terms, count, source, ids, ids_itemsize, weights, weights_code, token * k, k)
                if skip1:
                    count = _add_term(terms, count, skip1 + token * row_size, 1, 1)
                if skip2:
                    count = _add_term(terms, count, skip2 + token * row_size, 1, 1)
                write(I32, ends, token - batch, count)
                token += 1
            for spare in range(count, count + TERMS_AHEAD):
                _add_term(terms, spare, read(I64, terms + max(0, count - 1) * TERM_BYTES, 0), 0, 0)

            first = terms
            for current in range(batch, token):
                last, row = terms + read(I32, ends, current - batch) * TERM_BYTES, out + current * row_size
                if short_lines:
                    sum_short_terms(row, first, last, row_size)
                else:
                    from_column = left * block if current == first_token else 0
                    to_column = (right + 1) * block if current == last_token and right + 1 < blocks else row_size
                    aligned = streaming != 0 and (row | row_size) & (LINE - 1) == 0
                    span, earlier, onward = (from_column, to_column, aligned), 0, carried
                    while onward:
                        onward = carried if in_passes and last - first > _PASS_BYTES else 0
                        until = first + _PASS_BYTES if onward else last
                        sum_terms(row, first, until, row_size, span, earlier, onward)
                        first, earlier = until, onward
                first = last
        if streaming:
            fence()

    return unpermute
