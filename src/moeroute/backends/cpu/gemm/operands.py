"""Which block product serves a weight, and what it needs done first to the weight or the rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, CPU, Kernel, parts
from moeroute.backends.cpu.limits import GROUP_TRAILER, ROUNDED_GROUP
from moeroute.backends.formats import CHUNK_K, FLOATING, PANEL_N, Format, matrices_of
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Maybe, Meta, Rows, contiguous_strides

Gather = Callable[[Tensor, Maybe, int], Tensor]
"""Takes the weight, the offsets and the number of rows."""

_MOST_VALUE_BYTES = {"fp8": 4, "int8": 2}  # In a rounded row, on any processor.
_SHORT_K = 256  # Over so few terms errors hardly average out, so the rows are rounded in the finest groups.


class Block(NamedTuple):
    """The GEMM kernel's parameters for one weight. Strides are in bytes."""

    address: int = 0
    expert_stride: int = 0
    n_step: int = 0
    stride: int = 0
    k: int = 0
    grain: int = 1
    inner: int = 0
    gather: Gather | None = None


def block_for(format: Format, weight: Meta, transposes: bool, dtype: torch.dtype) -> Block:
    """`dtype` is that of the rows."""
    _, n, k, expert_stride, n_stride, k_stride = matrices_of(format, weight, transposes)
    if format.is_packed:
        layout = (
            format.name,
            0 if format.is_by_row else format.group_size,
            format.scale_dtype,
            format.shares_scales,
            format.has_zeros,
        )
        if transposes:
            code = Kernel("gemm.kernels.packed_transposed_block", dtype, *layout)
            inner = Kernel("gemm.kernels.float_block", dtype, dtype, False)
            return Block(code.address, expert_stride, 0, format.panel_bytes, k, CHUNK_K, inner.address)
        code = Kernel(
            f"gemm.kernels.{'fp8' if format.name == 'fp8' else 'integer'}_block", _rounded_group(format), *layout
        )
        return Block(code.address, expert_stride, format.panel_bytes // PANEL_N, format.panel_bytes, k, PANEL_N)
    size, is_transposed = weight.itemsize, k_stride != 1 and k > 1
    if is_transposed and n_stride != 1 and n > 1:
        copy = weight._replace(strides=contiguous_strides(weight.shape))
        return block_for(format, copy, transposes, dtype)._replace(gather=_gatherer(weight))
    code = Kernel("gemm.kernels.float_block", dtype, weight.dtype, is_transposed)
    n_step, stride = (1, k_stride) if is_transposed else (n_stride, n_stride)
    return Block(code.address, expert_stride * size, n_step * size, stride * size, k)


def _gatherer(weight: Meta) -> Gather:
    experts, height, width, expert_stride, row_stride, column_stride = matrices_of(FLOATING, weight, False)
    new_copy, matrix_bytes = allocator(CPU, weight.dtype, height, width), height * width * weight.itemsize
    kernel = Kernel("gemm.kernels.gather_experts", weight.itemsize).bind(
        "source out offsets",
        "row_count",
        expert_stride=expert_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        experts=experts,
        height=height,
        width=width,
    )

    def gather(weight: Tensor, offsets: Maybe, rows: int) -> Tensor:
        copy = new_copy(experts)
        kernel(parts(4 * matrix_bytes * min(rows, experts), BYTES_PER_THREAD), weight, copy, offsets, rows)
        return copy

    return gather


def _rounded_group(format: Format) -> int:
    if format.k <= _SHORT_K and format.name != "fp8":
        return CHUNK_K
    return ROUNDED_GROUP if format.is_by_row else math.gcd(format.group_size, ROUNDED_GROUP)


def row_rounder(format: Format, rows: Rows, experts: int) -> tuple[Callable[[Tensor, Any], Tensor], int]:
    """A function of rows and their offsets, or None, that gives what a packed block takes; and its bytes a row."""
    group = _rounded_group(format)
    row_bytes = -(-format.k // group) * (group * _MOST_VALUE_BYTES.get(format.name, 1) + GROUP_TRAILER)
    new_rows = allocator(CPU, torch.uint8, row_bytes)
    kernel = Kernel("gemm.kernels.round_rows", rows.dtype, format.name, group).bind(
        "source out offsets", "row_count", stride=rows.row_stride, out_stride=row_bytes, k=format.k, experts=experts
    )

    def round_rows(rows: Tensor, offsets: Maybe) -> Tensor:
        out = new_rows(count := rows.shape[0])
        kernel(parts(4 * count * format.k, BYTES_PER_THREAD), rows, out, offsets, count)
        return out

    return round_rows, row_bytes
