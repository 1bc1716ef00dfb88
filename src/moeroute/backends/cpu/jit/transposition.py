"""Between rows in memory and vectors that hold one row in each lane."""

from collections.abc import Sequence

from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.values import I32, Value, concatenate, shuffle

_SINGLES = (0, 4, 1, 5), (2, 6, 3, 7)
_PAIRS = (0, 1, 4, 5), (2, 3, 6, 7)


def load_columns(lanes: int, address: Value, stride: Value, count: int) -> list[Value]:
    """`count` columns (a multiple of 4) of 32-bit words, from `lanes` rows.

    The loads put each row's four words into the right quarter of a register, so only the cheap shuffles that stay
    within a quarter are left.
    """
    columns = []
    for offset in range(0, 4 * count, 16):
        quads = [[load(I32, 4, address + stride * row + offset) for row in range(i, lanes, 4)] for i in range(4)]
        columns += _transpose_quads([concatenate(quad) for quad in quads])
    return columns


def _mix(x: Value, y: Value, pattern: Sequence[int]) -> Value:
    """The same shuffle of four lanes of x and four of y in each quarter."""
    return shuffle(x, y, (quad + p % 4 + p // 4 * x.lanes for quad in range(0, x.lanes, 4) for p in pattern))


def _transpose_quads(vectors: Sequence[Value]) -> list[Value]:
    a, b, c, d = vectors
    return [_mix(_mix(a, b, single), _mix(c, d, single), pair) for single in _SINGLES for pair in _PAIRS]


def sum_four(vectors: Sequence[Value]) -> Value:
    """The sums of four vectors, as one vector of four lanes."""

    def fold(x: Value, y: Value, patterns: Sequence[Sequence[int]]) -> Value:
        return _mix(x, y, patterns[0]) + _mix(x, y, patterns[1])

    sums = fold(fold(vectors[0], vectors[1], _SINGLES), fold(vectors[2], vectors[3], _SINGLES), _PAIRS)
    while sums.lanes > 4:
        sums = sums[: sums.lanes // 2] + sums[sums.lanes // 2 :]
    return sums


def interleave(columns: Sequence[Value]) -> list[Value]:
    """The same values row by row, for a power-of-two number of columns."""
    count, lanes = len(columns), columns[0].lanes
    halves = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, lanes // 2)]
    for _ in range(count.bit_length() - 1):
        columns = [shuffle(columns[i // 2], columns[(i + count) // 2], halves[i % 2]) for i in range(count)]
    return list(columns)
