"""How the kernels that move whole rows divide a [T, H] matrix among programs."""

import triton
import triton.language as tl

from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.target import VECTOR_BYTES, WARP, power_of_two

WARPS = 4
MAX_UNROLLED = 16  # Slots whose loads are in flight together.


def row_tile(hidden: int, itemsize: int) -> tuple[int, int]:
    """The tokens and columns of a tile: 16 bytes a thread, and several tokens if their rows are short."""
    elements = WARPS * WARP * VECTOR_BYTES // itemsize
    columns = min(power_of_two(hidden), elements)
    return min(elements // columns, WARPS * WARP), columns


@triton.jit
def my_tile(HIDDEN: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tokens and columns. Neighbouring programs share a row, so memory is walked in order."""
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    return block_of(program // BLOCKS, TOKENS)[:, None], block_of(program % BLOCKS, COLUMNS)[None, :]
