"""Between rows in memory and vectors that hold one row in each lane."""

from collections.abc import Sequence

from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.values import I32, Value, concatenate, shuffle


def load_columns(lanes: int, address: Value, stride: Value, count: int) -> list[Value]:
    """`count` columns (a multiple of 4) of 32-bit words, from `lanes` rows.

    The loads put each row's four words into the right quarter of a register, so only the cheap shuffles that stay
    within a quarter are left.
    """
    columns = []
    for offset in range(0, 4 * count, 16):
        quads = [[load(I32, 4, address + stride * row + offset) for row in range(i, lanes, 4)] for i in range(4)]
        columns += transpose_quads([concatenate(quad) for quad in quads])
    return columns


def transpose_quads(vectors: Sequence[Value]) -> list[Value]:
    lanes = vectors[0].lanes

    def mix(x: Value, y: Value, *pattern: int) -> Value:
        return shuffle(x, y, (quad + p % 4 + p // 4 * lanes for quad in range(0, lanes, 4) for p in pattern))

    a, b, c, d = vectors
    halves = [(mix(a, b, *pattern), mix(c, d, *pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, *pattern) for x, y in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def interleave(columns: Sequence[Value]) -> list[Value]:
    """The same values row by row, for a power-of-two number of columns."""
    count, lanes = len(columns), columns[0].lanes
    halves = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, lanes // 2)]
    for _ in range(count.bit_length() - 1):
        columns = [shuffle(columns[i // 2], columns[(i + count) // 2], halves[i % 2]) for i in range(count)]
    return list(columns)
