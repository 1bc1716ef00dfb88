"""Indexing that is safe for any index value."""

import triton
import triton.language as tl


@triton.jit
def locate(pointers: tl.tensor, mask: tl.tensor, start: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load indices. Return each one's int32 place in the window of `length` from `start`, and whether it has one."""
    index = tl.load(pointers, mask, other=-1)
    # As unsigned, a place before the window is beyond it, even if the subtraction wrapped.
    if index.dtype == tl.int32:
        first, end = tl.minimum(tl.cast(start, tl.int64), 2**31), tl.minimum(tl.cast(start, tl.int64) + length, 2**31)
        place = index - first.to(tl.int32)
        named = place.to(tl.uint32) < (end - first).to(tl.uint32)
    else:
        place = index - start
        named = place.to(tl.uint64) < tl.cast(length, tl.uint64)
    return place.to(tl.int32), named


@triton.jit
def block_of(number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The int64 positions in one of consecutive blocks."""
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def running_max(positions: tl.tensor) -> tl.tensor:
    return tl.associative_scan(positions, 0, _larger)
