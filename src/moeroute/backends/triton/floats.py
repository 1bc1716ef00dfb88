"""Loads, stores and sums that give the same bits for every tile shape, and the same rounding in the interpreter."""

import triton
import triton.language as tl

from moeroute.backends.triton.target import INTERPRETED


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:  # The interpreter gets subnormals wrong.
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To nearest, ties to even."""
    if values.dtype != DTYPE:
        values = widen(values)
        if INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter truncates.
            bits = values.to(tl.uint32, bitcast=True)
            rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
            values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def round_to_tf32(finite: tl.tensor) -> tl.tensor:
    """To float16's precision in float32's range. Tensor cores would truncate, which shrinks every sum."""
    return ((finite.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32; 0 where `mask` is false."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store_float(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 1 ulp, in one instruction. A division takes five, to cope with divisors near the ends of the range."""
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """`tl.exp2` flushes subnormal results to 0."""
    if INTERPRETED:
        result = tl.exp2(x)
    else:
        result = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.constexpr_function
def log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def in_pairs(matrix: tl.tensor) -> tl.tensor:
    return tl.reshape(matrix, (matrix.shape[0], matrix.shape[1] // 2, 2))


@triton.jit
def sum_pairwise(matrix: tl.tensor) -> tl.tensor:
    """Row sums, as a column. `tl.sum` adds in an order that depends on how the tile is spread over threads."""
    for _ in tl.static_range(log2(matrix.shape[1])):
        matrix = tl.sum(in_pairs(matrix), 2)
    return matrix
