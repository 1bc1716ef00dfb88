"""The products for which PyTorch has a faster kernel, which never waits for the device.

Each function takes our own launch, and returns one that hands those calls over.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moeroute.backends.formats import matrices_of
from moeroute.backends.protocol import GemmInputs, GemmSpec
from moeroute.backends.triton.compiler import architecture
from moeroute.backends.triton.gemm.grouped import RowsLaunch
from moeroute.backends.triton.gemm.tiling import HOPPER
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import check_memory
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.target import VECTOR_BYTES
from moeroute.runtime.memory import allocator

_LEAST_ROWS = 128  # Per expert, on average: the height of grouped_mm's tiles.
_MOST_EXPERTS = 1023
_VECTOR = VECTOR_BYTES // torch.bfloat16.itemsize
_CLEARED = tl.constexpr(2048)
_CLEARING_PROGRAMS = 256


def is_plain(spec: GemmSpec, inputs: GemmInputs) -> bool:
    """Whether there is nothing to fuse but a bias. Otherwise our kernel saves passes over memory."""
    has_extras = spec.gathers or spec.activation.name or spec.scale != 1 or inputs.lora is not None
    return not has_extras and inputs.weight.dtype is inputs.rows.dtype


def with_widening_mm(ours: RowsLaunch, spec: GemmSpec, inputs: GemmInputs) -> RowsLaunch:
    """A router has too few columns to fill the GPU unless K is split, as cuBLAS does."""
    if inputs.rows.device.type != "cuda":
        return ours
    new_out = allocator(inputs.rows.device, torch.float32, matrices_of(spec.format, inputs.weight, spec.transposes).n)

    def launch(rows: Tensor, weight: Tensor, *others: Any) -> Tensor:
        if rows.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:  # mm would refuse.
            return ours(rows, weight, *others)
        check_memory(rows=rows, weight=weight)
        factor = weight if spec.transposes else weight.T
        return torch.mm(rows, factor, out_dtype=torch.float32, out=new_out(rows.shape[0]))

    return launch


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


def with_grouped_mm(ours: RowsLaunch, spec: GemmSpec, inputs: GemmInputs) -> RowsLaunch:
    """For many dense, aligned rows of bfloat16 on Hopper. With others, `grouped_mm` would wait or refuse."""
    rows, (experts, n, k, *strides) = inputs.rows, matrices_of(spec.format, inputs.weight, spec.transposes)
    if not (
        rows.dtype is torch.bfloat16
        and rows.row_stride == k
        and 0 < experts <= _MOST_EXPERTS
        and all(size and size % _VECTOR == 0 for size in (n, k))
        and strides in ([n * k, k, 1], [n * k, 1, n])
        and architecture(rows.device) == HOPPER
    ):
        return ours
    clear_tail = _clear_tail.variant(8, dict.fromkeys(("out", "N", "size"), _VECTOR)).bind(
        rows.device, "size out offsets", out=rows.dtype, offsets=torch.int32, experts=experts, N=n
    )

    def launch(rows: Tensor, weight: Tensor, bias: Any, low: Any, lora: Any, offsets: Any, *others: Any) -> Tensor:
        count = rows.shape[0]
        if count < _LEAST_ROWS * experts or (rows.data_ptr() | weight.data_ptr()) % VECTOR_BYTES:
            return ours(rows, weight, bias, low, lora, offsets, *others)
        check_memory(rows=rows, weight=weight, offsets=offsets)
        if not spec.combines:  # They may be a caller's, and it would follow them out of bounds.
            offsets = offsets.clamp(0, count).cummax(0).values
        out = torch.nn.functional.grouped_mm(rows, weight if spec.transposes else weight.mT, offs=offsets)
        if spec.clears_tail:
            clear_tail(_CLEARING_PROGRAMS, out.numel(), out, offsets)
        return out

    return launch
