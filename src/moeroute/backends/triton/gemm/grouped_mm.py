"""PyTorch's `grouped_mm`, where it is one launch that does not wait for the device: aligned bfloat16 on Hopper."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.triton.launch import VECTOR_BYTES, Variant, await_inputs
from moeroute.runtime.shortcut import abandon_recording

LEAST_ROWS = 128  # Per expert, on average: the height of its tiles.
_MOST_EXPERTS = 1023
_CLEARED = tl.constexpr(2048)
_CLEARING_PROGRAMS = 256


@triton.jit
def _clear_tail(
    out: tl.tensor, offsets: tl.tensor, experts: tl.int32, width: tl.int64, size: tl.int64, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    first = tl.load(offsets + experts - 1) * width + tl.program_id(0) * _CLEARED
    while first < size:
        cell = first + tl.arange(0, _CLEARED)
        tl.store(out + cell, 0.0, cell < size)
        first += tl.num_programs(0) * _CLEARED


_CLEARING = Variant(_clear_tail, 8, dict.fromkeys(("out", "width", "size"), 8))


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def suits_grouped_mm(rows: int, experts: int, *operands: Tensor) -> bool:
    if not 0 < experts <= min(_MOST_EXPERTS, rows // LEAST_ROWS) or not _is_hopper(operands[0].device):
        return False
    return all(map(_is_aligned_bfloat16, operands))


def _is_aligned_bfloat16(operand: Tensor) -> bool:
    is_dense = operand.is_contiguous() or (operand.dim() == 3 and operand.mT.is_contiguous())
    sizes = operand.shape[1:]
    is_aligned = operand.data_ptr() % VECTOR_BYTES == 0 and all(size and size % 8 == 0 for size in sizes)
    return operand.dtype is torch.bfloat16 and is_dense and is_aligned


def grouped_mm_linear(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    abandon_recording()
    out = torch.nn.functional.grouped_mm(rows, matrices.mT, offs=offsets)  # It leaves the last rows unwritten.
    _CLEARING.launch(_CLEARING_PROGRAMS, (out, offsets), offsets.shape[0], out.shape[1], out.numel())
    return out
