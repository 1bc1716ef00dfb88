"""Rows as int8, each in steps of its largest magnitude over 127. The second pass finds a row in the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import LEAST_STEP, ROUNDER, ToInt8Launch
from moeroute.backends.triton.floats import load_float
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.rows import WARPS, row_tile
from moeroute.backends.triton.target import vector_width
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows

_LEAST_STEP = tl.constexpr(LEAST_STEP)
_ROUNDER = tl.constexpr(ROUNDER)


@triton.jit
def _values(rows: tl.tensor, factors: tl.tensor, group: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = load_float(rows + column, mask)
    if factors is not None:
        values *= load_float(factors + group + column, mask)
    return values


@Kernel
def _to_int8(
    rows: tl.tensor,
    factors: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = block_of(tl.program_id(0), TOKENS)[:, None]
    exists, group = row < count, tl.zeros_like(row)
    if groups is not None:
        group = tl.load(groups + row, exists, other=0).to(tl.int64) * HIDDEN
    largest = tl.zeros((TOKENS, COLUMNS), tl.int32)  # Of magnitudes as bits, among which NaN is the largest.
    for first in range(0, HIDDEN, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        values = _values(rows + row * stride, factors, group, column, exists & (column < HIDDEN))
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    step = tl.div_rn(tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True), 127.0)
    tl.store(steps + row, step, exists)
    step = tl.where(step < _LEAST_STEP, _LEAST_STEP, step)
    for first in range(0, HIDDEN, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = exists & (column < HIDDEN)
        values = tl.div_rn(_values(rows + row * stride, factors, group, column, inside), step)
        nearest = (tl.where(values == values, values, 0.0) + _ROUNDER).to(tl.int32, bitcast=True)
        tl.store(out + row * HIDDEN + column, nearest.to(tl.int8), inside)


def to_int8(rows: Rows, factors: Fixed | None, groups: Flat | None) -> ToInt8Launch:
    hidden, stride = rows.shape[1], rows.row_stride
    (tile_rows, columns), vector = row_tile(hidden, rows.itemsize), vector_width(rows.itemsize, stride, hidden)
    multiples = dict.fromkeys(("rows", "out", "stride"), vector) | {"factors": vector_width(4, hidden)}
    run = _to_int8.variant(WARPS, multiples, TOKENS=tile_rows, COLUMNS=columns, HIDDEN=hidden).bind(
        rows.device,
        "count rows factors groups out steps",
        rows=rows,
        factors=factors,
        groups=groups,
        out=torch.int8,
        steps=torch.float32,
        stride=stride,
    )

    def launch(rows: Tensor, factors: Maybe, groups: Maybe, out: Tensor, steps: Tensor) -> None:
        count = rows.shape[0]
        run(-(-count // tile_rows), count, rows, factors, groups, out, steps)

    return launch
