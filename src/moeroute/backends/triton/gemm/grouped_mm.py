"""PyTorch's `grouped_mm`, where it is one launch that does not wait for the device: aligned bfloat16 on Hopper."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import check_memory
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.target import VECTOR_BYTES
from moeroute.runtime.metadata import Rows, Strided

LEAST_ROWS = 128  # Per expert, on average: the height of its tiles.
_MOST_EXPERTS = 1023
_VECTOR = VECTOR_BYTES // torch.bfloat16.itemsize
_CLEARED = tl.constexpr(2048)
_CLEARING_PROGRAMS = 256


@Kernel
def _clear_tail(
    out: tl.tensor, offsets: tl.tensor, experts: tl.int32, N: tl.int64, size: tl.int64, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    first = tl.load(offsets + experts - 1) * N + tl.program_id(0) * _CLEARED
    while first < size:
        cell = first + tl.arange(0, _CLEARED)
        tl.store(out + cell, 0.0, cell < size)
        first += tl.num_programs(0) * _CLEARED


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def suits_grouped_mm(matrices: Strided) -> bool:
    """Given enough rows, which are dense, and aligned addresses."""
    experts, n, k = matrices.shape
    return (
        matrices.dtype is torch.bfloat16
        and 0 < experts <= _MOST_EXPERTS
        and all(size and size % _VECTOR == 0 for size in (n, k))
        and matrices.strides in ((n * k, k, 1), (n * k, 1, n))
        and _is_hopper(matrices.device)
    )


def are_aligned(first: Tensor, second: Tensor) -> bool:
    return not (first.data_ptr() | second.data_ptr()) % VECTOR_BYTES


def grouped_mm(rows: Rows, matrices: Strided) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    experts, n, _ = matrices.shape
    clear_tail = _clear_tail.variant(8, dict.fromkeys(("out", "N", "size"), _VECTOR)).bind(
        rows.device, "size out offsets", out=rows.dtype, offsets=torch.int32, experts=experts, N=n
    )

    def launch(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
        check_memory(rows=rows, matrices=matrices, offsets=offsets)
        out = torch.nn.functional.grouped_mm(rows, matrices.mT, offs=offsets)  # It leaves the last rows unwritten.
        clear_tail(_CLEARING_PROGRAMS, out.numel(), out, offsets)
        return out

    return launch
