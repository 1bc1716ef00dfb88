"""Launching the experts' products, or leaving them to PyTorch where it is the faster."""

from types import NotImplementedType

import torch
from llvmlite import binding as llvm
from torch import Tensor

from moeroute.backends import reference
from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.launch import BYTES_PER_THREAD, FLOAT_CODES, kernel, parts
from moeroute.backends.cpu.limits import COMBINE, GATED, LINE, LINEAR, PANEL_ROWS, PRODUCT_WORKSPACE
from moeroute.backends.layout import dense, dense_rows
from moeroute.backends.protocol import ACTIVATIONS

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


def _multiply(
    ending: int,
    source: Tensor,
    matrices: Tensor,
    out: Tensor,
    offsets: Tensor | None,
    rows: range,
    bias: Tensor | None = None,
    routing: tuple[Tensor | int | None, ...] = (None, 1, 0, None, 0),
) -> None:
    experts, height, depth = matrices.shape
    columns = out.shape[1]
    work = height * depth * matrices.itemsize * (min(experts, len(rows)) + len(rows) // 8)
    threads = min(parts(work, BYTES_PER_THREAD), -(-columns // 16))
    expert_stride, row_stride, column_stride = matrices.stride()
    transposed = column_stride != 1
    strides = expert_stride, column_stride if transposed else row_stride
    kernel("experts", matrices.dtype, transposed)(
        *(threads, 1, threads, empty(out, (threads * PRODUCT_WORKSPACE,), torch.uint8), ending),
        *(*dense_rows(source), out, FLOAT_CODES[out.dtype], matrices, *strides, experts, columns, depth),
        *(offsets, rows.start, rows.stop, dense(bias), *routing),
    )


def grouped_linear(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor) -> None:
    if not _suits_kernel(matrices, rows.shape[0]):
        reference.grouped_linear(rows, matrices, bias, offsets, out)
        return
    _multiply(LINEAR, rows, matrices, out, offsets, range(rows.shape[0]), bias)
    if (used := int(offsets[-1]) if offsets.numel() else 0) < rows.shape[0]:
        out[used:].zero_()


def router_logits(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    if tokens.dtype is weight.dtype:
        _multiply(LINEAR, tokens, dense_rows(weight)[0][None], out, None, range(tokens.shape[0]))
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
    totals = empty(tokens, (tokens.shape[0], down.shape[1]), torch.float32).zero_()
    codes = ACTIVATIONS.index(activation), weights.contiguous(), FLOAT_CODES[weights.dtype]
    routing = (row_to_slot, weights.shape[1], *codes)
    for first in range(0, count, wave):
        rows = range(first, min(first + wave, count))
        _multiply(GATED, tokens, gate_up, activations, offsets, rows, routing=routing)
        _multiply(COMBINE, activations, down, totals, offsets, rows, routing=routing)
    return totals.to(tokens.dtype)
