"""Launching the experts' products, or leaving them to PyTorch where it is the faster."""

from types import NotImplementedType

import torch
from llvmlite import binding as llvm
from torch import Tensor

from moeroute.backends import reference
from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.launch import BYTES_PER_THREAD, FLOAT_CODES, kernel, parts
from moeroute.backends.cpu.limits import (
    COMBINE,
    GATED,
    LINE,
    LINEAR,
    OUTER_ROWS,
    PANEL_COLUMNS,
    PANEL_ROWS,
    PRODUCT_WORKSPACE,
)
from moeroute.backends.layout import dense, dense_rows
from moeroute.backends.protocol import ACTIVATIONS
from moeroute.runtime.shortcut import abandon_recording, step

_WAVE_BYTES = 4 << 20  # Of activations between the two products, so that they stay in the last-level cache.
_MATRIX_UNIT_ROWS = 16  # From this many rows per expert a matrix unit, which only PyTorch's matmul uses, is ahead.
_HOST = llvm.get_host_cpu_features()
_HAS_MATRIX_UNIT = {
    torch.bfloat16: _HOST.get("amx-bf16", False) or "neon" in _HOST,
    torch.float16: _HOST.get("amx-fp16", False) or "neon" in _HOST,
    torch.float32: "neon" in _HOST,
}


def _suits_kernel(matrices: Tensor, rows: int) -> bool:
    if matrices.stride(2) != 1 and (matrices.stride(1) != 1 or matrices.shape[2] * matrices.itemsize % LINE):
        return False
    return not _HAS_MATRIX_UNIT[matrices.dtype] or rows < _MATRIX_UNIT_ROWS * matrices.shape[0]


def _share_out(threads: int, columns: int, rows: int, many_rows: bool) -> tuple[int, int, int]:
    """The columns that go to a thread together, and the numbers of parts of the columns and of the rows."""
    if not many_rows:  # Each weight must be read once.
        return 16, min(threads, -(-columns // 16)), 1
    panels, most_row_parts = -(-columns // PANEL_COLUMNS), max(1, rows // (2 * OUTER_ROWS))
    grids = ((count, min(threads // count, most_row_parts)) for count in range(min(threads, max(panels, 1)), 0, -1))
    # Each part of the rows reads the weights again, which costs about as much as a tenth more arithmetic.
    return PANEL_COLUMNS, *min(grids, key=lambda grid: -(-panels // grid[0]) * (1 / grid[1] + 0.1))


def _multiply(
    ending: int,
    source: Tensor,
    matrices: Tensor,
    out: Tensor,
    offsets: Tensor | None,
    rows: range,
    many_rows: bool,
    bias: Tensor | None = None,
    routing: tuple[Tensor | int | None, ...] = (None, 1, 0, None, 0),
) -> None:
    experts, height, depth = matrices.shape
    columns = out.shape[1]
    work = height * depth * matrices.itemsize * (min(experts, len(rows)) + len(rows) // 8)
    threads = parts(work, BYTES_PER_THREAD)
    grid = _share_out(threads, columns, len(rows), many_rows)
    tasks = grid[1] * grid[2]
    expert_stride, row_stride, column_stride = matrices.stride()
    transposed = column_stride != 1 and depth > 1
    strides = expert_stride, column_stride if transposed else row_stride
    kernel("gemm.kernels.gemm", matrices.dtype, transposed)(
        *(tasks, 1, *grid, empty(out, (tasks * PRODUCT_WORKSPACE,), torch.uint8), ending),
        *(*dense_rows(source), out, FLOAT_CODES[out.dtype], matrices, *strides, experts, columns, depth),
        *(offsets, rows.start, rows.stop, dense(bias), *routing),
    )


def grouped_linear(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    out = empty(rows, (rows.shape[0], matrices.shape[1]), rows.dtype)
    if not _suits_kernel(matrices, rows.shape[0]):
        return reference.grouped_linear(rows, matrices, bias, offsets, out)
    _multiply(
        LINEAR,
        rows,
        matrices,
        out,
        offsets,
        range(rows.shape[0]),
        rows.shape[0] >= OUTER_ROWS * matrices.shape[0],
        bias,
    )
    abandon_recording()
    if (used := int(offsets[-1]) if offsets.numel() else 0) < rows.shape[0]:
        out[used:].zero_()
    return out


def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    out = empty(left, (offsets.shape[0], left.shape[1], right.shape[1]), left.dtype)
    return reference.grouped_outer(left, right, offsets, out)


def router_logits(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    if tokens.dtype is weight.dtype:
        _multiply(
            LINEAR,
            tokens,
            dense_rows(weight)[0][None],
            out,
            None,
            range(tokens.shape[0]),
            tokens.shape[0] >= OUTER_ROWS,
        )
    else:
        router_logits(tokens.float(), weight.float(), out)


def gated_experts(
    activation: str,
    tokens: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    slot_to_row: Tensor,
    row_to_slot: Tensor,
    offsets: Tensor,
) -> Tensor | NotImplementedType:
    count, width = row_to_slot.shape[0], down.shape[2]
    if not (_suits_kernel(gate_up, count) and _suits_kernel(down, count)):
        return NotImplemented
    tokens, _ = dense_rows(tokens)
    wave = max(2 * PANEL_ROWS, _WAVE_BYTES // max(1, width * tokens.itemsize))
    activations = empty(tokens, (min(wave, count), width), tokens.dtype)
    totals = empty(tokens, (tokens.shape[0], down.shape[1]), torch.float32)
    step(Tensor.zero_, totals)
    codes = ACTIVATIONS.index(activation), weights.contiguous(), FLOAT_CODES[weights.dtype]
    routing = (row_to_slot, weights.shape[1], *codes)
    many_rows = count >= OUTER_ROWS * down.shape[0]
    for first in range(0, count, wave):
        rows = range(first, min(first + wave, count))
        _multiply(GATED, tokens, gate_up, activations, offsets, rows, many_rows, routing=routing)
        _multiply(COMBINE, activations, down, totals, offsets, rows, many_rows, routing=routing)
    if tokens.dtype is torch.float32:
        return totals
    out = empty(tokens, totals.shape, tokens.dtype)
    step(Tensor.copy_, out, totals)
    return out
