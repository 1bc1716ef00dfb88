"""The tiles of a GEMM, and one step of its loop over K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moeroute.backends.triton.target import INTERPRETED, VECTOR_BYTES

REGISTERS = 255  # Without a budget the assembler will spill a little to fit a round number.


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    stages: int
    warps: int

    def fit(self, itemsize: int, vector: int) -> "Tiling":
        """float32 and unaligned loads take more registers."""
        if itemsize == 2 and vector == 8:
            return self
        block_m, block_k_bytes = (64, 128) if itemsize * vector == VECTOR_BYTES else (32, 64)
        return Tiling(min(self.block_m, block_m), 64, block_k_bytes, 3, 4)

    def constants(self, itemsize: int) -> dict[str, Any]:
        block_k = self.block_k_bytes // itemsize
        return {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": block_k, "STAGES": self.stages}


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # Its products of 16-bit types are wrong.
        a, b = a.to(tl.float32), b.to(tl.float32)
    # Three passes through the tensor cores keep float32's precision, where one would keep ten bits.
    return tl.dot(a, b, acc, input_precision="tf32x3")
