"""Sharing out one grouped GEMM, [M, K] rows times [E, N, K] matrices, among threads."""

from typing import Protocol

import torch
from llvmlite import binding as llvm
from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, CPU, FLOAT_CODES, Kernel, parts
from moeroute.backends.cpu.limits import BLOCK_N, GATED, GEMM_WORKSPACE, LINE, PACKED_M
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Meta

Maybe = Tensor | None


class Gemm(Protocol):
    def __call__(
        self,
        source: Tensor,
        matrices: Tensor,
        out: Tensor,
        offsets: Maybe,
        bias: Maybe,
        row_to_slot: Maybe,
        weights: Maybe,
        first: int,
        last: int,
        all_rows: int,
        pre_activations: Maybe = None,
    ) -> None:
        """The rows from `first` up to `last`, of `all_rows`."""


_MATRIX_UNIT_ROWS = 16  # From this many rows per expert a matrix unit, which only PyTorch's matmul uses, is ahead.
_HOST = llvm.get_host_cpu_features()
_HAS_MATRIX_UNIT = {
    torch.bfloat16: _HOST.get("amx-bf16", False) or "neon" in _HOST,
    torch.float16: _HOST.get("amx-fp16", False) or "neon" in _HOST,
    torch.float32: "neon" in _HOST,
}


def row_limit(matrices: Meta) -> float:
    """With fewer rows than this our kernel is the one to use, and otherwise PyTorch's matmul."""
    (experts, _, k), (_, n_stride, k_stride) = matrices.shape, matrices.strides
    if k_stride != 1 and (n_stride != 1 or k * matrices.itemsize % LINE):
        return 0
    return _MATRIX_UNIT_ROWS * experts if _HAS_MATRIX_UNIT[matrices.dtype] else torch.inf


def gemm(
    epilogue: int,
    source_stride: int,
    matrices: Meta,
    out_dtype: torch.dtype,
    weights: Meta | None = None,
    activation: int = 0,
) -> Gemm:
    (experts, height, k), (expert_stride, n_stride, k_stride) = matrices.shape, matrices.strides
    n, transposed = height // 2 if epilogue == GATED else height, k_stride != 1 and k > 1
    matrix_bytes, new_workspace = height * k * matrices.itemsize, allocator(CPU, torch.uint8, GEMM_WORKSPACE)
    vectors = -(-n // 16)
    kernel = Kernel("gemm.kernels.gemm", matrices.dtype, transposed).bind(
        "source matrices out offsets bias row_to_slot weights pre_activations workspace",
        "first_row last_row n_unit n_parts",
        epilogue=epilogue,
        source_stride=source_stride,
        out_code=FLOAT_CODES[out_dtype],
        expert_stride=expert_stride,
        stride=k_stride if transposed else n_stride,
        experts=experts,
        n=n,
        k=k,
        top_k=1 if weights is None else weights.shape[1],
        activation=activation,
        weights_code=0 if weights is None else FLOAT_CODES[weights.dtype],
    )

    def launch(
        source: Tensor,
        matrices: Tensor,
        out: Tensor,
        offsets: Maybe,
        bias: Maybe,
        row_to_slot: Maybe,
        weights: Maybe,
        first: int,
        last: int,
        all_rows: int,
        pre_activations: Maybe = None,
    ) -> None:
        m = last - first
        threads = parts(matrix_bytes * ((m if m < experts else experts) + m // 8), BYTES_PER_THREAD)
        if threads == 1 or all_rows < PACKED_M * experts:  # Each weight must be read once.
            n_unit, n_parts, m_parts = 16, threads if threads < vectors else vectors, 1
        else:
            n_unit, (n_parts, m_parts) = BLOCK_N, _grid(threads, m, n)
        tasks = n_parts * m_parts
        tensors = source, matrices, out, offsets, bias, row_to_slot, weights, pre_activations, new_workspace(tasks)
        kernel(tasks, *tensors, first, last, n_unit, n_parts)

    return launch


def _grid(threads: int, m: int, n: int) -> tuple[int, int]:
    """The numbers of parts of N and of M."""
    panels, most_m_parts = -(-n // BLOCK_N), max(1, m // (2 * PACKED_M))
    grids = ((count, min(threads // count, most_m_parts)) for count in range(min(threads, max(panels, 1)), 0, -1))
    # Each part of the rows reads the weights again, which costs about as much as a tenth more arithmetic.
    return min(grids, key=lambda grid: -(-panels // grid[0]) * (1 / grid[1] + 0.1))
