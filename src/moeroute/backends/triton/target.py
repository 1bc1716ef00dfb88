"""What the kernels are built for, and the sizes that follow from it."""

import math

import torch
import triton
import triton.language as tl

from moeroute.runtime.metadata import Meta

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
VECTOR_BYTES = 16  # The widest load or store of one thread.
WARP = 32
ALL_REGISTERS = 255  # Without a budget the assembler will spill a little to fit a round number.
INTEGER_OF_SIZE = {kind.itemsize: kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)}


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def vector_width(itemsize: int, *lengths: int) -> int:
    """How many elements one access can move, given all row strides and row lengths."""
    return math.gcd(VECTOR_BYTES // itemsize, *lengths)


def whole_vectors(**tensors: Meta | torch.dtype | None) -> dict[str, int]:
    """The `multiples` of tensors whose sizes and strides are constants, from which the compiler can tell the rest."""
    return {name: VECTOR_BYTES // tensor.itemsize for name, tensor in tensors.items() if tensor is not None}
