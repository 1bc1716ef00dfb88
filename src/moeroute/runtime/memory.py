"""Every output and every piece of scratch is allocated here."""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from moeroute.runtime import pool, private
from moeroute.runtime.metadata import contiguous_strides

Allocator = Callable[[int | tuple[int, ...]], Tensor]
"""Takes the leading size, or a tuple of any number of them."""


def allocator(device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator:
    """For uninitialised contiguous tensors whose last sizes are `trailing`."""
    empty, strides = private.empty_strided_on(device), contiguous_strides((1, *trailing))
    pooled_bytes = pool.LEAST_BYTES if device.type == "cpu" else sys.maxsize
    most_rows = pooled_bytes // max(math.prod(trailing) * dtype.itemsize, 1)

    def allocate(leading: int | tuple[int, ...]) -> Tensor:
        shape = (leading, *trailing) if isinstance(leading, int) else (*leading, *trailing)
        if (size := math.prod(shape) * dtype.itemsize) >= pooled_bytes:
            # The profiler knows only of PyTorch's own allocations, so it is shown one that is never touched.
            shadow = empty((size,), (1,), torch.uint8) if private.has_listener() else None
            if (tensor := pool.empty(shape, dtype, size, shadow)) is not None:
                return tensor
        return empty(shape, contiguous_strides(shape), dtype)

    # The usual ranks are written out, because building a shape in general takes half as long as the allocation.
    def vector(size: int | tuple[int, ...]) -> Tensor:
        return empty((size,), strides, dtype) if type(size) is int and size < most_rows else allocate(size)

    def matrix(rows: int | tuple[int, ...]) -> Tensor:
        return empty((rows, width), strides, dtype) if type(rows) is int and rows < most_rows else allocate(rows)

    width = trailing[0] if trailing else 0
    return allocate if len(trailing) > 1 else matrix if trailing else vector
