"""The memory layouts that kernels take. Each function returns its argument when that already fits."""

import torch
from torch import Tensor


def dense_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix whose rows are each contiguous, and the distance between its rows in elements."""
    row_stride, column_stride = matrix.stride()
    if column_stride == 1:
        return matrix, row_stride
    if row_stride == 0:  # The gradient of a sum: one row serves for all.
        return matrix[:1].contiguous().expand(matrix.shape), 0
    return matrix.contiguous(), matrix.shape[1]


def dense_index(index: Tensor) -> Tensor:
    """A contiguous int32 or int64 tensor."""
    dtype = index.dtype
    if dtype is torch.int32 or dtype is torch.int64:
        return index.contiguous()
    return index.to(torch.int64, memory_format=torch.contiguous_format)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
