"""The experts' products: one launch for all experts, whose programs find their rows from the offsets on the device."""

import functools
from types import NotImplementedType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends import reference
from moeroute.backends.layout import dense, dense_rows
from moeroute.backends.protocol import Window
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.gemm.grouped_mm import grouped_mm_linear, suits_grouped_mm
from moeroute.backends.triton.launch import (
    INTERPRETED,
    VECTOR_BYTES,
    Variant,
    await_inputs,
    empty,
    power_of_two,
    vector_width,
)
from moeroute.backends.triton.routing.unpermute import unpermute
from moeroute.runtime.shortcut import abandon_recording, step

_SCANNED_EXPERTS = 1024
_REGISTERS = 255  # Without a budget the assembler will spill a little to fit a round number.


class Tiling(NamedTuple):
    rows: int
    columns: int  # Of weights, so a gated product writes half as many.
    depth_bytes: int
    stages: int
    warps: int


# By the mean rows per expert that each serves up to. With few, the time goes to reading weights, which takes many
# small programs with deep pipelines; with many, to arithmetic, which takes large tiles.
TILINGS = {8: Tiling(16, 64, 256, 4, 4), 96: Tiling(64, 128, 128, 4, 4), 2**31: Tiling(128, 128, 128, 4, 8)}
OUTER_TILING = Tiling(128, 128, 128, 4, 8)


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # Its products of 16-bit types are wrong.
        left, right = left.to(tl.float32), right.to(tl.float32)
    # Three passes through the tensor cores keep float32's precision, where one would keep ten bits.
    return tl.dot(left, right, sums, input_precision="tf32x3")


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        share = tl.where(x < 0, 0.0, 1.0)
    return x * share


@triton.jit
def _find_run(
    offsets: tl.tensor, tile: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr, SCAN: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The expert that has the `tile`-th tile of rows, its first tile, and its first and last row + 1.

    The rows past the last run count as expert EXPERTS, and a tile past those gets a higher one.
    """
    expert, first_tile, tiles_before = 0, 0, 0
    for first in range(0, EXPERTS + 1, SCAN):
        scanned = first + tl.arange(0, SCAN)
        ends = tl.load(offsets + scanned, scanned < EXPERTS, other=count)
        starts = tl.load(offsets + scanned - 1, (scanned > 0) & (scanned <= EXPERTS), other=0)
        tiles = tl.where(scanned <= EXPERTS, tl.cdiv(ends - starts, ROWS), 0)
        passed = tiles_before + tl.cumsum(tiles, 0) <= tile
        expert += tl.sum(passed.to(tl.int32))
        first_tile += tl.sum(tl.where(passed, tiles, 0))
        tiles_before += tl.sum(tiles)
    start = tl.load(offsets + expert - 1, (expert > 0) & (expert <= EXPERTS), other=0)
    return expert, first_tile, start, tl.load(offsets + expert, expert < EXPERTS, other=count)


@triton.jit
def _grouped_product(
    source: tl.tensor,
    matrices: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    row_to_slot: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    k: tl.int32,
    source_stride: tl.int64,
    expert_stride: tl.int64,
    stride: tl.int64,
    EXPERTS: tl.constexpr,
    SCAN: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `row_to_slot`, rows are read from their tokens. With an ACTIVATION, the product is gated."""
    await_inputs(OVERLAP)
    blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, first_tile, start, end = _find_run(offsets, tl.program_id(0) // blocks, count, EXPERTS, SCAN, ROWS)
    if expert > EXPERTS:
        return
    # Within an expert, programs go down bands of eight tiles, so those that run together share rows and weights in L2.
    program = tl.program_id(0) - first_tile * blocks
    band, place = program // (8 * blocks), program % (8 * blocks)
    height = tl.minimum(tl.cdiv(end - start, ROWS) - 8 * band, 8)
    row = start.to(tl.int64) + (8 * band + place % height) * ROWS + tl.arange(0, ROWS)
    column = place // height * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if expert < EXPERTS:
        position = tl.minimum(row, end - 1)
        if row_to_slot is not None:
            position = (tl.load(row_to_slot + position) // k).to(tl.int64)
        depth = tl.arange(0, DEPTH)
        left = source + position[:, None] * source_stride + depth[None, :]
        right = matrices + expert * expert_stride
        if TRANSPOSED:
            right, advance, to_up = right + depth[:, None] * stride + column[None, :], DEPTH * stride, WIDTH
        else:
            right, advance, to_up = right + depth[:, None] + column[None, :] * stride, DEPTH, WIDTH * stride
        ups = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.range(0, LENGTH, DEPTH, num_stages=STAGES):
            within = (depth < LENGTH - first) | (LENGTH % DEPTH == 0)
            exists = within[:, None] & ((column < WIDTH) | (WIDTH % COLUMNS == 0))[None, :]
            values = tl.load(left, within[None, :], other=0.0)
            sums = _multiply_add(values, tl.load(right, exists, other=0.0), sums)
            if ACTIVATION is not None:
                ups = _multiply_add(values, tl.load(right + to_up, exists, other=0.0), ups)
            left, right = left + DEPTH, right + advance
        if ACTIVATION is not None:
            sums = _activate(sums, ACTIVATION) * ups
        if bias is not None:
            sums += load_float(bias + expert.to(tl.int64) * WIDTH + column, column < WIDTH)[None, :]
    store_float(out + row[:, None] * WIDTH + column[None, :], sums, (row < end)[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _grouped_outer(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    left_stride: tl.int64,
    right_stride: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (down * across)
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(offsets + expert - 1, expert > 0, other=0)
    length = tl.load(offsets + expert) - start
    depth = tl.arange(0, DEPTH)
    left += (start.to(tl.int64) + depth[None, :]) * left_stride + row
    right += (start.to(tl.int64) + depth[:, None]) * right_stride + column
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    # The interpreter of Triton 3.6 cannot take a loaded value as a loop's bound.
    for first in tl.range(0, length.handle.data.item() if INTERPRETED else length, DEPTH, num_stages=STAGES):
        within = depth < length - first
        factor = tl.load(left, (row < HEIGHT) & within[None, :], other=0.0)
        sums = _multiply_add(factor, tl.load(right, within[:, None] & (column < WIDTH), other=0.0), sums)
        left, right = left + DEPTH * left_stride, right + DEPTH * right_stride
    store_float(out + (expert.to(tl.int64) * HEIGHT + row) * WIDTH + column, sums, (row < HEIGHT) & (column < WIDTH))


def _fit(tiling: Tiling, itemsize: int, vector: int) -> Tiling:
    """float32 and unaligned loads take more registers."""
    if itemsize == 2 and vector == 8:
        return tiling
    rows, depth_bytes = (64, 128) if itemsize * vector == VECTOR_BYTES else (32, 64)
    return Tiling(min(tiling.rows, rows), 64, depth_bytes, 3, 4)


@functools.cache
def _product_variants(
    experts: int, width: int, length: int, transposed: bool, activation: str | None, itemsize: int, vector: int
) -> list[tuple[int, Variant, int, int]]:
    multiples = dict.fromkeys(("source", "matrices", "out", "source_stride", "expert_stride", "stride"), vector)
    problem: dict[str, Any] = {
        "EXPERTS": experts,
        "SCAN": min(power_of_two(experts + 1), _SCANNED_EXPERTS),
        "WIDTH": width,
    }
    problem |= {"LENGTH": length, "TRANSPOSED": transposed, "ACTIVATION": activation}
    variants = []
    for most_rows, tiling in TILINGS.items():
        rows, columns, depth_bytes, stages, warps = _fit(tiling, itemsize, vector)
        columns //= 1 if activation is None else 2
        tile = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth_bytes // itemsize, "STAGES": stages}
        variant = Variant(_grouped_product, warps, multiples, _REGISTERS, **problem, **tile)
        variants.append((most_rows * experts, variant, rows, -(-width // columns)))
    return variants


def _multiply(
    source: Tensor,
    matrices: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    out: Tensor,
    activation: str | None = None,
    row_to_slot: Tensor | None = None,
    k: int = 1,
) -> None:
    experts, _, length = matrices.shape
    count, width = out.shape
    if experts == 0 or out.numel() == 0:
        step(Tensor.zero_, out)
        return
    if 1 not in matrices.stride()[1:]:
        matrices = matrices.contiguous()
    expert_stride, stride, depth_stride = matrices.stride()
    transposed = depth_stride != 1
    stride = depth_stride if transposed else stride
    source, source_stride = dense_rows(source)
    vector = vector_width(out.itemsize, source_stride | expert_stride | stride | length | width)
    for most_rows, variant, rows, blocks in _product_variants(
        experts, width, length, transposed, activation, out.itemsize, vector
    ):
        if count <= most_rows:
            # Every run, and the rows past the last, may end in a tile that is not full.
            programs = min(count, count // rows + experts + 1) * blocks
            tensors = (source, matrices, dense(bias), offsets, row_to_slot, out)
            variant.launch(programs, tensors, count, k, source_stride, expert_stride, stride)
            return


def grouped_linear(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    if bias is None and suits_grouped_mm(rows.shape[0], matrices.shape[0], rows, matrices):
        return grouped_mm_linear(rows, matrices, offsets)
    out = empty(rows, (rows.shape[0], matrices.shape[1]), rows.dtype)
    _multiply(rows, matrices, bias, offsets, out)
    return out


@functools.cache
def _outer_variant(height: int, width: int, itemsize: int, vector: int) -> tuple[Variant, int]:
    rows, columns, depth_bytes, stages, warps = _fit(OUTER_TILING, itemsize, vector)
    multiples = dict.fromkeys(("left", "right", "out", "left_stride", "right_stride"), vector)
    tile = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth_bytes // itemsize, "STAGES": stages}
    variant = Variant(_grouped_outer, warps, multiples, _REGISTERS, HEIGHT=height, WIDTH=width, **tile)
    return variant, -(-height // rows) * -(-width // columns)


def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    experts, height, width = offsets.shape[0], left.shape[1], right.shape[1]
    out = empty(left, (experts, height, width), left.dtype)
    if out.numel() == 0:
        return out
    (left, left_stride), (right, right_stride) = dense_rows(left), dense_rows(right)
    vector = vector_width(out.itemsize, left_stride | right_stride | height | width)
    variant, tiles = _outer_variant(height, width, out.itemsize, vector)
    variant.launch(experts * tiles, (left, right, offsets, out), left_stride, right_stride)
    return out


def router_logits(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    if tokens.is_cuda and tokens.dtype is weight.dtype and tokens.itemsize == 2:
        abandon_recording()
        torch.mm(tokens, weight.T, out_dtype=out.dtype, out=out)
    else:
        reference.router_logits(tokens, weight, out)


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
    count, (experts, hidden, width) = row_to_slot.shape[0], down.shape
    if suits_grouped_mm(count, experts, gate_up, down):
        return NotImplemented
    activations, rows = empty(tokens, (count, width), tokens.dtype), empty(tokens, (count, hidden), tokens.dtype)
    _multiply(tokens, gate_up, None, offsets, activations, activation, row_to_slot, weights.shape[1])
    _multiply(activations, down, None, offsets, rows)
    out = empty(tokens, tokens.shape, tokens.dtype)
    unpermute(Window(0, count), rows, slot_to_row, weights, out)
    return out
