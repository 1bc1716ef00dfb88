"""Copying tokens to their rows: each token is read once and written k times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import PermuteLaunch
from moeroute.backends.triton.indexing import locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.rows import MAX_UNROLLED, WARPS, my_tile, row_tile
from moeroute.backends.triton.target import INTEGER_OF_SIZE, VECTOR_BYTES, power_of_two, vector_width
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots

_COPIED_AS_THEY_ARE = frozenset({torch.float32, torch.float16, torch.bfloat16})


@triton.jit
def _share(end: tl.tensor, token: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """How many of the K rows from token*K on are below `end`."""
    return tl.minimum(tl.maximum(end - token * K, 0), K).to(tl.int32)


@Kernel
def _permute(
    tokens: tl.tensor,
    index: tl.tensor,
    row_to_slot: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    start: tl.int64,
    rows: tl.int32,
    experts: tl.int32,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The program of token t also zeroes those of rows t*K to t*K + K - 1 that hold no slot."""
    await_inputs(OVERLAP)
    token, column = my_tile(HIDDEN, TOKENS, COLUMNS)
    token, column = token[:, :, None], column[:, None, :]
    inside = column < HIDDEN
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :, None]
        slot = token * K + j
        row, named = locate(index + slot, (token < count) & (j < K), start, rows)
        wanted = token < count
        # With a share of the rows, many tokens go nowhere. With all of them, it is quicker not to wait for the index.
        if row_to_slot is None or offsets is not None:
            wanted = tl.max(named.to(tl.int32), 1, keep_dims=True) != 0
        values = tl.load(tokens + token * stride + column, wanted & inside)
        if row_to_slot is not None:
            vacant = tl.load(row_to_slot + slot, j < _share(rows, token, K), other=0) < 0
            if offsets is not None:
                vacant &= j < _share(tl.load(offsets + experts - 1), token, K)
        tl.store(out + row.to(tl.int64) * HIDDEN + column, values, named & inside)
        if row_to_slot is not None:
            tl.store(out + slot * HIDDEN + column, tl.zeros_like(values), vacant & inside)


def permute(k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None) -> PermuteLaunch:
    word = tokens.dtype if tokens.dtype in _COPIED_AS_THEY_ARE else INTEGER_OF_SIZE[min(tokens.itemsize, 8)]
    hidden, stride = (size * tokens.itemsize // word.itemsize for size in (tokens.shape[1], tokens.row_stride))
    experts = 0 if offsets is None else offsets.shape[0]
    if offsets is not None and experts == 0:
        row_to_slot = offsets = None
    has_slots, k = k > 0, max(k, 1)  # Without slots there may still be rows to zero.
    (tile_tokens, columns), vector = row_tile(hidden, word.itemsize), vector_width(word.itemsize, stride, hidden)
    slots = min(power_of_two(k), MAX_UNROLLED * vector * word.itemsize // VECTOR_BYTES)  # Narrow stores take registers.
    shape = {"K": k, "SLOTS": slots, "TOKENS": tile_tokens, "COLUMNS": columns, "HIDDEN": hidden}
    run = _permute.variant(WARPS, dict.fromkeys(("tokens", "out", "stride"), vector), **shape).bind(
        tokens.device,
        "count start rows tokens index row_to_slot offsets out",
        tokens=word,
        index=index,
        row_to_slot=row_to_slot,
        offsets=offsets,
        out=word,
        stride=stride,
        experts=experts,
    )
    blocks = -(-hidden // columns)

    def launch(
        count: int,
        start: int,
        end: int,
        tokens: Tensor,
        index: Tensor,
        row_to_slot: Tensor | None,
        offsets: Tensor | None,
        out: Tensor,
    ) -> None:
        if rows := end - start:
            count = count if has_slots else 0
            programs = -(-max(count, -(-rows // k)) // tile_tokens) * blocks
            run(programs, count, start, rows, tokens, index, row_to_slot, offsets, out)

    return launch
