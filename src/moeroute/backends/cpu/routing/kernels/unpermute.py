"""The weighted sum of each token's rows, where those are long.

The slots of a batch of tokens are first turned into a list of terms, (address, weight), without the skipped ones. The
sums then have no branch, and can prefetch.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, read_float
from moeroute.backends.cpu.jit.memory import fence, read, read_index, scratch, stack, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, full
from moeroute.backends.cpu.limits import FLOAT_TYPES, TERM_BYTES, TERMS_AHEAD, TERMS_PER_BATCH
from moeroute.backends.cpu.routing.kernels.long_sums import CARRIED_COLUMNS, block_bytes, build_long_sum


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


def build(dtype: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size, own_code, block = kind.size, FLOAT_TYPES.index(dtype), block_bytes(kind)
    sum_terms = build_long_sum(kind)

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
        # Work is shared out by the block of columns, so a few wide tokens still keep every thread busy.
        blocks = row_size // block
        first_token, left = divmod(tokens * blocks * part // parts, blocks)
        last_token, right = divmod(tokens * blocks * (part + 1) // parts - 1, blocks)
        token, carried = first_token, stack(CARRIED_COLUMNS, 4)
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
                from_column = left * block if current == first_token else 0
                to_column = (right + 1) * block if current == last_token and right + 1 < blocks else row_size
                sum_terms(row, first, last, row_size, from_column, to_column, streaming, carried)
                first = last
        if streaming:
            fence()

    return unpermute
