"""Every output and every piece of scratch is allocated here."""

import ctypes
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from moeroute.runtime import private
from moeroute.runtime.metadata import contiguous_strides

Allocator = Callable[[int | tuple[int, ...]], Tensor]
"""Takes the leading size, or a tuple of any number of them."""

_HUGE_BYTES = 4 << 20


def allocator(device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator:
    """For uninitialised contiguous tensors whose last sizes are `trailing`."""
    empty, strides = private.empty_strided_on(device), contiguous_strides((1, *trailing))
    most_rows = _HUGE_BYTES // max(math.prod(trailing) * dtype.itemsize, 1)

    def allocate(leading: int | tuple[int, ...]) -> Tensor:
        if type(leading) is int and leading < most_rows:
            return empty((leading, *trailing), strides, dtype)
        shape = (leading, *trailing) if isinstance(leading, int) else (*leading, *trailing)
        tensor = empty(shape, contiguous_strides(shape), dtype)
        if tensor.is_cpu and tensor.nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            begin = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
            size = tensor.data_ptr() + tensor.nbytes - begin
            ctypes.CDLL(None).madvise(ctypes.c_size_t(begin), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        return tensor

    return allocate
