"""The tiles of a GEMM, and one step of its loop over K."""

import dataclasses

import triton
import triton.language as tl

from moeroute.backends.triton.floats import round_to, widen
from moeroute.backends.triton.target import INTERPRETED, power_of_two

HOPPER = 90
LEAST_SIDE = 16


@dataclasses.dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    stages: int
    warps: int

    def within(self, m: int, n: int, k: int, least: int = LEAST_SIDE) -> "Tiling":
        """No larger than a problem of these sizes needs."""
        m, n, k = (
            min(side, max(power_of_two(size), floor))
            for side, size, floor in ((self.m, m, LEAST_SIDE), (self.n, n, least), (self.k, k, least))
        )
        return Tiling(m, n, k, self.stages, self.warps if m * n >= 64 * 128 else 4)

    def fit(self, is_wide: bool, is_vectorised: bool) -> "Tiling":
        """32-bit operands take more registers than 16-bit ones, and narrow loads more still."""
        if INTERPRETED.value or (is_vectorised and not is_wide):
            return self
        m, n = min(self.m, 64 if is_vectorised else 32), min(self.n, 64)
        values = 1024 if is_wide and not is_vectorised else 2048
        return Tiling(m, n, min(self.k, values // max(m, n)), 3, 4)


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < SIZE` within one of the blocks that cover SIZE, which costs nothing if they do so exactly."""
    return (index < SIZE) | (SIZE // BLOCK * BLOCK == SIZE)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """In the type of `a`, with the precision of `b`'s."""
    # Three passes through the tensor cores keep float32's precision. One keeps as many bits as float16 has.
    PRECISION: tl.constexpr = "tf32x3" if b.dtype == tl.float32 else "tf32"
    b = round_to(b, a.dtype)
    if INTERPRETED:  # Its products of 16-bit types are wrong.
        a, b = widen(a), widen(b)
    return tl.dot(a, b, acc, input_precision=PRECISION)
