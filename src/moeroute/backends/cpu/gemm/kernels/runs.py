"""Each expert's rows, from offsets that may hold anything."""

from moeroute.backends.cpu.jit.memory import read
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import I32


@inlined
def run_end(offsets: int, expert: int, start: int, rows: int) -> int:
    """Of the run that begins at `start`. Without offsets, one run has all rows."""
    return max(start, min(read(I32, offsets, expert), rows)) if offsets else rows


@inlined
def used_rows(offsets: int, experts: int, rows: int) -> int:
    end = 0
    for expert in range(experts):
        end = run_end(offsets, expert, end, rows)
    return end
