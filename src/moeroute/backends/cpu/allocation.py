"""Output tensors."""

import ctypes
import mmap

import torch
from torch import Tensor

# What Inductor's generated code allocates with: a third of the cost of torch.empty.
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from moeroute.runtime.shortcut import Allocation, Chore, recorder, step

_HUGE_BYTES = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def empty(like: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    strides = (1,) if len(shape) == 1 else (shape[1], 1) if len(shape) == 2 else (shape[1] * shape[2], shape[2], 1)
    tensor = _empty_strided_cpu((*shape,), strides, dtype)
    if recorder.steps is not None:
        recorder.steps.append(Allocation(tensor, _empty_strided_cpu))
    if tensor.nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        step(_ask_for_huge_pages, tensor, kind=Chore)
    return tensor


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting fresh memory in 4 KB at a time takes longer than any kernel takes to fill it."""
    begin = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    _madvise(begin, tensor.data_ptr() + tensor.nbytes - begin, mmap.MADV_HUGEPAGE)
