"""What all tiles of floating sums share: their multiply-add, and the order in which they take their cells."""

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.values import BF16, Kind, Value, fma, pair_dot


def is_paired(kind: Kind) -> bool:
    """Whether one multiply-add takes two values along K."""
    return kind is BF16 and target.BFLOAT16_DOT


def multiply_add(kind: Kind, value: Value, weight: Value, total: Value) -> Value:
    """The factors are float32, or pairs where the rows' `kind` is paired."""
    return (pair_dot if is_paired(kind) else fma)(value, weight, total)


def cell_order(height: int, width: int) -> list[tuple[int, int]]:
    """Each (row, column), so that the shorter side stays in registers while the other passes through."""
    cells = [(row, column) for row in range(height) for column in range(width)]
    return cells if height >= width else sorted(cells, key=lambda cell: cell[1])
