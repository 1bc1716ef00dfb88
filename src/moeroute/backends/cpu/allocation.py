"""Output tensors."""

import ctypes
import mmap

import torch
from torch import Tensor

# What Inductor's generated code allocates with: a third of the cost of torch.empty.
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if len(shape) == 1:
        return _empty_strided_cpu((*shape,), (1,), dtype)
    rows, columns = shape
    tensor = _empty_strided_cpu((rows, columns), (columns, 1), dtype)
    if rows * columns >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting fresh memory in 4 KB at a time takes longer than any kernel takes to fill it.
        begin = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(begin, tensor.data_ptr() + tensor.nbytes - begin, mmap.MADV_HUGEPAGE)
    return tensor
