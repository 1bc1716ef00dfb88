"""The weighted sum of each token's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import Addends, UnpermuteLaunch
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.rows import MAX_UNROLLED, WARPS, my_tile, row_tile
from moeroute.backends.triton.target import vector_width
from moeroute.runtime.metadata import Rows, Slots

# Left to itself, the assembler saves registers by loading rows one after another. Given a budget, it spends it.
_REGISTERS = 128


@triton.jit
def _add_rows(
    total: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    K: tl.constexpr,
    UNROLLED: tl.constexpr,
) -> tl.tensor:
    """Add the weighted rows in slot order. `columns` points into the first row."""
    for j in tl.range(K, loop_unroll_factor=UNROLLED):
        row, named = locate(index + token * K + j, exists, start, length)
        weight = tl.full(named.shape, 1, tl.float32)
        if weights is not None:
            weight = tl.where(named, load_float(weights + token * K + j, exists), 0.0)
            named = weight != 0
        values = load_float(columns + row.to(tl.int64) * stride, named & inside)
        total = tl.fma(values, tl.broadcast_to(weight, values.shape), total)
    return total


@Kernel
def _unpermute(
    rows: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    skip1: tl.tensor,
    skip2: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    start: tl.int64,
    length: tl.int32,
    experts: tl.int32,
    K: tl.constexpr,
    UNROLLED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, column = my_tile(HIDDEN, TOKENS, COLUMNS)
    exists = (token < count) | (TOKENS == 1)
    inside, cell = column < HIDDEN, token * HIDDEN + column
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    total = _add_rows(total, rows + column, stride, index, weights, token, exists, inside, start, length, K, UNROLLED)
    if bias is not None:
        total = _add_rows(total, bias + column, HIDDEN, ids, weights, token, exists, inside, 0, experts, K, UNROLLED)
    if skip1 is not None:
        total += load_float(skip1 + cell, exists & inside)
    if skip2 is not None:
        total += load_float(skip2 + cell, exists & inside)
    store_float(out + cell, total, exists & inside)


def unpermute(k: int, rows: Rows, index: Slots, weights: Slots | None, addends: Addends) -> UnpermuteLaunch:
    hidden = rows.shape[1]
    tile_tokens, columns = row_tile(hidden, rows.itemsize)
    vector = vector_width(rows.itemsize, rows.row_stride, hidden)
    multiples = dict.fromkeys(("rows", "out", "skip1", "skip2", "bias", "stride"), vector)
    most = MAX_UNROLLED if vector > 1 else MAX_UNROLLED // 2  # Single 16-bit values take a register each.
    unrolled = max(k, 1) if k <= most else most // 2
    shape = {"K": k, "UNROLLED": unrolled, "TOKENS": tile_tokens, "COLUMNS": columns, "HIDDEN": hidden}
    blocks = -(-hidden // columns)
    run = _unpermute.variant(WARPS, multiples, _REGISTERS, **shape).bind(
        rows.device,
        "count start length rows index weights out skip1 skip2 bias ids",
        compile_now=blocks > 0,
        rows=rows,
        index=index,
        weights=weights,
        out=rows.dtype,
        **addends._asdict(),
        stride=rows.row_stride,
        experts=0 if addends.bias is None else addends.bias.shape[0],
    )

    def launch(
        tokens: int,
        start: int,
        end: int,
        rows: Tensor,
        index: Tensor,
        weights: Tensor | None,
        out: Tensor,
        skip1: Tensor | None = None,
        skip2: Tensor | None = None,
        bias: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> None:
        programs = -(-tokens // tile_tokens) * blocks
        run(programs, tokens, start, end - start, rows, index, weights, out, skip1, skip2, bias, ids)

    return launch
