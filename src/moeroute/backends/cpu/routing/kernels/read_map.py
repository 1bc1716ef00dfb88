"""From a routing map to ids and weights. A block of a token's cells becomes the bits of one word."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import read_float, write_float
from moeroute.backends.cpu.jit.memory import load, read, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    I8,
    I16,
    I32,
    I64,
    Kind,
    Value,
    branch,
    full,
    lane_bits,
    lowest_bit,
    minimum,
    without_lowest,
)

CELLS = {kind.size: kind for kind in (I8, I16, I32, I64)}
BLOCK = 64


@traced
def set_cells(kind: Kind, address: Value, count: Value, end: Value) -> Value:
    """A bit for each cell that is set, of the first `count` or BLOCK. Memory up to `end` may be read."""
    bits = branch(
        address + BLOCK * kind.size <= end,
        lambda: lane_bits(load(kind, BLOCK, address) != 0),
        lambda: lane_bits(load(kind, BLOCK, address, minimum(count, BLOCK)) != 0),
    )
    return bits & full(I64, 0, -1).unsigned_shift(BLOCK - minimum(count, BLOCK))


def build(itemsize: int) -> Callable[..., None]:
    kind = CELLS[itemsize]

    def read_map(
        part: int,
        parts: int,
        routing_map: Pointer,
        stride: int,
        probs: OptionalPointer,
        probs_stride: int,
        code: int,
        tokens: int,
        experts: int,
        k: int,
        weights: Pointer,
        ids: Pointer,
    ) -> None:
        map_end = routing_map + ((tokens - 1) * stride + experts) * itemsize
        for token in range(part * tokens // parts, (part + 1) * tokens // parts):
            slot, end = token * k, (token + 1) * k
            for first in range(0, experts, BLOCK):
                bits = set_cells(kind, routing_map + (token * stride + first) * itemsize, experts - first, map_end)
                while bits and slot < end:
                    write(I32, ids, slot, first + lowest_bit(bits))
                    bits, slot = without_lowest(bits), slot + 1
            # A loop of its own, in which no mispredicted branch holds up the scattered reads.
            for filled in range(token * k, slot):
                weight = read_float(code, probs, token * probs_stride + read(I32, ids, filled)) if probs else 1.0
                write_float(code, weights, filled, weight)
            for vacant in range(slot, end):
                write(I32, ids, vacant, -1)
                write_float(code, weights, vacant, 0.0)

    return read_map
