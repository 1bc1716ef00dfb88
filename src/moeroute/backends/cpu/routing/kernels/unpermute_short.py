"""The weighted sum of each token's rows, where those are so short that the cost per slot is what counts.

Vector code turns a batch of slots into addresses and float32 weights. A row is then a fixed number of loads, of which
the last overlaps the one before, so that none is masked.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, join_pairs, load_floats, load_floats_at, split_pairs, store_floats
from moeroute.backends.cpu.jit.memory import first_lanes, load, prefetch, read, scratch, store
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.target import REGISTERS
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import BF16, F32, I32, I64, Value, branch, fma, full, minimum, where
from moeroute.backends.cpu.limits import LINE, SHORT_BATCH, SHORT_LOOKAHEAD


@traced
def _list_vector(lists: Sequence[Value], place: Value, table: Any, source: Any, slot: Value, count: Any = None) -> None:
    """A skipped slot gets the address of the list itself, which unlike 0 is quick to prefetch."""
    (addresses, factors), (index, itemsize, weights, code), (rows, stride, start, stop) = lists, table, source
    position = branch(
        itemsize == 4,
        lambda: load(I32, LANES, index + 4 * slot, count).to(I64),
        lambda: load(I64, LANES, index + 8 * slot, count),
    )
    weight = branch(
        weights != 0, lambda: load_floats_at(code, LANES, weights, slot, count), lambda: full(F32, LANES, 1)
    )
    wanted = (position >= start) & (position < stop) & (weight != 0)
    wanted = wanted if count is None else wanted & first_lanes(LANES, count)
    store(addresses + 8 * place, where(wanted, (position - start) * stride + rows, addresses))
    store(factors + 4 * place, weight)


@inlined
def _list_slots(lists: Any, table: Any, source: Any, first: int, count: int, slots: int) -> None:
    for place in range(0, count, LANES):
        if first + place + LANES <= slots:
            _list_vector(lists, place, table, source, first + place)
        else:
            _list_vector(lists, place, table, source, first + place, max(0, slots - first - place))


def build(dtype: str, unit: int, units: int) -> Callable[..., None]:
    """For rows of more than `units` - 1 and at most `units` times `unit` values, a power of two; and at least one."""
    kind = KINDS[dtype]
    size, paired = kind.size, kind is BF16 and unit > 1  # Evens and odds are cheaper to widen than neighbours.
    if paired and unit < 2 * LANES and units > 2:  # Whole registers.
        unit, units = 2 * unit, -(-units // 2)
    per_load = min(unit, LANES * (2 if paired else 1))
    lanes, loads = per_load // 2 if paired else per_load, units * unit // per_load
    passes = -(-loads * per_load // lanes // (REGISTERS * 3 // 4))
    inside = max((units - 1) * unit // per_load, 1) if passes == 1 else loads  # The loads that need no clamping.
    loads, load_size = -(-loads // passes), per_load * size
    span = loads * load_size

    def addresses_in(row: Value, last: Value) -> list[Value]:
        return [row + (i * load_size if i < inside else minimum(last, i * load_size)) for i in range(loads)]

    @traced
    def zeros() -> list[Value]:
        return [full(F32, lanes, 0)] * (loads * per_load // lanes)

    @traced
    def accumulate(sums: Sequence[Value], row: Value, weight: Any, last: Value) -> list[Value]:
        values: list[Value] = []
        for address in addresses_in(row, last):
            values += split_pairs(load(I32, lanes, address)) if paired else [load_floats(kind, lanes, address)]
        return [fma(value, weight, partial) for value, partial in zip(values, sums, strict=True)]

    @traced
    def prefetch_row(row: Value, last: Value) -> None:
        for line in range(0, span, LINE):
            prefetch(row + line)
        for line in 0, LINE:  # One more, since the expert's next row follows and has time to arrive.
            prefetch(row + last + (load_size - 1 + line))

    @traced
    def finish(out: Value, sums: Sequence[Value], last: Value) -> None:
        for i, address in enumerate(addresses_in(out, last)):
            if paired:
                store(address, join_pairs(sums[2 * i], sums[2 * i + 1]))
            else:
                store_floats(kind, address, sums[i])

    @inlined
    def add_listed(sums: Any, lists: Any, place: int, k: int, offset: int, last: int) -> Any:
        (addresses, factors), end = lists, place + k
        while place != end:
            row = read(I64, addresses, place)
            prefetch_row(read(I64, addresses, place + SHORT_LOOKAHEAD) + offset, last)
            if row != addresses:
                sums = accumulate(sums, row + offset, read(F32, factors, place), last)
            place += 1
        return sums

    def unpermute(
        part: int,
        parts: int,
        workspace: OptionalPointer,
        workspace_size: int,
        rows: Pointer,
        stride: int,
        hidden: int,
        streaming: int,
        index: Pointer,
        itemsize: int,
        tokens: int,
        k: int,
        start: int,
        stop: int,
        weights: OptionalPointer,
        weights_code: int,
        out: Pointer,
        skip1: OptionalPointer,
        skip2: OptionalPointer,
        bias: OptionalPointer,
        experts: int,
        ids: OptionalPointer,
        ids_itemsize: int,
    ) -> None:
        """Takes what the kernel for long rows does, but always writes through the caches."""
        row_size, batch = hidden * size, max(1, SHORT_BATCH // max(k, 1))
        room, memory = batch * k + SHORT_LOOKAHEAD + LANES, scratch(workspace, part * workspace_size)
        of_rows, of_bias = (memory, memory + 8 * room), (memory + 12 * room, memory + 20 * room)
        last, end = min(span, row_size) - load_size, (part + 1) * tokens // parts
        for first in range(part * tokens // parts, end if hidden else 0, batch):
            count = min(batch, end - first)
            slots = first * k, count * k + SHORT_LOOKAHEAD, tokens * k
            table, source = (index, itemsize, weights, weights_code), (rows, stride * size, start, stop)
            _list_slots(of_rows, table, source, slots[0], slots[1], slots[2])
            if bias:
                table, source = (ids, ids_itemsize, weights, weights_code), (bias, row_size, 0, experts)
                _list_slots(of_bias, table, source, slots[0], slots[1], slots[2])
            for token in range(count):
                for done in range(passes):
                    offset = min(done * span, row_size - span) if passes > 1 else 0
                    cell = (first + token) * row_size + offset
                    sums = add_listed(zeros(), of_rows, token * k, k, offset, last)
                    if bias | skip1 | skip2:
                        sums = add_listed(sums, of_bias, token * k, k if bias else 0, offset, last)
                        for skip in (skip1, skip2):
                            if skip:
                                sums = accumulate(sums, skip + cell, 1.0, last)
                    finish(out + cell, sums, last)

    return unpermute
