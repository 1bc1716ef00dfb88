"""Keeping the highest slots of each expert's run. The least sort key that is kept is found bit by bit, from the top."""

import operator
from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import read_float
from moeroute.backends.cpu.jit.memory import first_lanes, load, read, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value, across
from moeroute.backends.cpu.routing.kernels.ranking import EXCLUDED, sort_key


@traced
def _reaching(keys: Value, least: Value, count: Value | None = None) -> Value:
    reaches = load(I32, 16, keys, count) >= least
    return (reaches if count is None else reaches & first_lanes(16, count)).to(I32)


@traced
def _sum_of_lanes(counts: Value) -> Value:
    return across(operator.add, counts).to(I64)


@inlined
def _count_reaching(keys: int, count: int, least: int) -> int:
    whole = count & -16
    counts = _reaching(keys + 4 * whole, least, count - whole)
    for first in range(0, whole, 16):
        counts += _reaching(keys + 4 * first, least)
    return _sum_of_lanes(counts)


@inlined
def _threshold(keys: int, count: int, capacity: int) -> tuple[int, int]:
    """A key above which all are kept, and how many of those that equal it are."""
    threshold, above = EXCLUDED, 0
    for bit in range(31, -1, -1):
        reaching = _count_reaching(keys, count, threshold + (1 << bit))
        if reaching == capacity:
            return threshold + (1 << bit), capacity
        if reaching > capacity:
            threshold += 1 << bit
        else:
            above = reaching
    return threshold, capacity - above


def build() -> Callable[..., None]:
    def keep_highest(
        part: int,
        parts: int,
        priority: Pointer,
        code: int,
        row_to_slot: Pointer,
        offsets: Pointer,
        experts: int,
        capacity: int,
        keys: Pointer,
        ids: Pointer,
    ) -> None:
        used = read(I32, offsets, experts - 1) if experts else 0
        for expert in range(experts):
            start, end = read(I32, offsets, expert - 1) if expert else 0, read(I32, offsets, expert)
            if not part * used <= start * parts < (part + 1) * used:
                continue
            if end - start <= capacity:
                for row in range(start, end):
                    write(I32, ids, read(I32, row_to_slot, row), expert)
                continue
            for row in range(start, end):
                write(I32, keys, row, sort_key(F32, read_float(code, priority, read(I32, row_to_slot, row))))
            threshold, ties = _threshold(keys + 4 * start, end - start, capacity)
            for row in range(start, end):
                key = read(I32, keys, row)
                ties -= key == threshold
                is_kept = (key > threshold) | ((key == threshold) & (ties >= 0))
                write(I32, ids, read(I32, row_to_slot, row), expert if is_kept else -1)

    return keep_highest
