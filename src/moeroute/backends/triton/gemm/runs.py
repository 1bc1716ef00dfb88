"""Finding an expert's run of rows from offsets that may hold any values."""

import triton
import triton.language as tl

from moeroute.backends.triton.indexing import running_max


@triton.constexpr_function
def _scanned(experts: int) -> int:
    """How many offsets are read at once: one more than there are, if they are few."""
    return min(1 << experts.bit_length(), 1024)


@triton.jit
def run_of_tile(
    offsets: tl.tensor, tile: tl.tensor, rows: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The expert that has the `tile`-th tile of rows, its first tile, and the start and end of its run.

    The rows past the last run count as expert EXPERTS, and a tile past those gets a higher one.
    """
    expert, first_tile, start, end = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32), rows
    if offsets is not None:
        SCANNED: tl.constexpr = _scanned(EXPERTS)
        tiles_before, rows_before = 0, 0
        for first in range(0, EXPERTS + 1, SCANNED):
            each = first + tl.arange(0, SCANNED)
            before = tl.load(offsets + each - 1, (each > 0) & (each <= EXPERTS), other=0)
            starts = tl.minimum(tl.maximum(running_max(before), rows_before), rows)
            ends = tl.minimum(tl.maximum(tl.load(offsets + each, each < EXPERTS, other=rows), starts), rows)
            tiles = tl.where(each <= EXPERTS, (ends - starts + BLOCK_M - 1) // BLOCK_M, 0)
            passed = tiles_before + tl.cumsum(tiles, 0) <= tile
            expert += tl.sum(passed.to(tl.int32))
            first_tile += tl.sum(tl.where(passed, tiles, 0))
            start = tl.maximum(start, tl.max(tl.where(passed, ends, 0)))
            end = tl.minimum(end, tl.min(tl.where(passed, rows, ends)))
            if SCANNED <= EXPERTS:
                tiles_before, rows_before = tiles_before + tl.sum(tiles), tl.max(ends)
    return expert, first_tile, start, end


@triton.jit
def run_of_expert(
    offsets: tl.tensor, expert: tl.tensor, rows: tl.tensor, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    SCANNED: tl.constexpr = _scanned(EXPERTS)
    start = 0
    for first in range(0, EXPERTS, SCANNED):
        each = first + tl.arange(0, SCANNED)
        start = tl.maximum(start, tl.max(tl.load(offsets + each, each < expert, other=0)))
    start = tl.minimum(start, rows)
    return start, tl.minimum(tl.maximum(tl.load(offsets + expert), start), rows)


@triton.jit
def source_of(row: tl.tensor, exists: tl.tensor, row_to_slot: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Where each row is read from: itself, or with `row_to_slot` its token."""
    if row_to_slot is not None:
        row = tl.load(row_to_slot + row, exists, other=0).to(tl.uint32) // TOP_K
    return row.to(tl.int64)
