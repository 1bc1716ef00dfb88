"""How many of each sequence's slots name each expert."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, read_index, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.values import I32


def build() -> Callable[..., None]:
    def sequence_loads(
        part: int, parts: int, ids: Pointer, itemsize: int, sequences: int, slots: int, experts: int, loads: Pointer
    ) -> None:
        for sequence in range(part * sequences // parts, (part + 1) * sequences // parts):
            load = loads + 4 * sequence * experts
            fill_bytes(load, 4 * experts, 0)
            for slot in range(sequence * slots, (sequence + 1) * slots):
                expert = read_index(ids, itemsize, slot)
                if 0 <= expert < experts:
                    write(I32, load, expert, read(I32, load, expert) + 1)

    return sequence_loads
