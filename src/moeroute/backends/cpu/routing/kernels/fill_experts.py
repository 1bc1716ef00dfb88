"""Filling every expert's rows from a routing map: its own tokens, and then the first few of the others."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.values import I32, lowest_bit, without_lowest
from moeroute.backends.cpu.routing.kernels.read_map import BLOCK, CELLS, set_cells


def build(itemsize: int) -> Callable[..., None]:
    kind = CELLS[itemsize]

    def fill_experts(
        part: int,
        parts: int,
        routing_map: Pointer,
        stride: int,
        tokens: int,
        experts: int,
        capacity: int,
        cursors: Pointer,
        slot_to_row: Pointer,
        row_to_slot: Pointer,
    ) -> None:
        map_end = routing_map + ((tokens - 1) * stride + experts) * itemsize
        fill_bytes(cursors, 4 * experts, 0)
        fill_bytes(slot_to_row, 4 * tokens * experts, 0xFF)
        # An expert with n tokens of its own finds `capacity` - n others among the first `capacity`.
        for is_own, count in ((True, tokens), (False, capacity)):
            for token in range(count):
                for first in range(0, experts, BLOCK):
                    bits = set_cells(kind, routing_map + (token * stride + first) * itemsize, experts - first, map_end)
                    bits = bits if is_own else ~bits
                    while bits and first + lowest_bit(bits) < experts:
                        expert, bits = first + lowest_bit(bits), without_lowest(bits)
                        place = read(I32, cursors, expert)
                        if place < capacity:
                            write(I32, cursors, expert, place + 1)
                            write(I32, slot_to_row, token * experts + expert, expert * capacity + place)
                            write(I32, row_to_slot, expert * capacity + place, token * experts + expert)

    return fill_experts
