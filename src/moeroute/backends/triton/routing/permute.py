"""Copying tokens to their rows: each token is read once and written k times."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import Window
from moeroute.backends.triton.indexing import locate
from moeroute.backends.triton.launch import VECTOR_BYTES, Variant, await_inputs, power_of_two, vector_width
from moeroute.backends.triton.routing.rows import MAX_UNROLLED, WARPS, my_tile, row_tile

_COPIED_AS_THEY_ARE = frozenset({torch.float32, torch.float16, torch.bfloat16})
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


@triton.jit
def _share(end: tl.tensor, token: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """How many of the K rows from token*K on are below `end`."""
    return tl.minimum(tl.maximum(end - token * K, 0), K).to(tl.int32)


@triton.jit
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


@functools.cache
def _variant(k: int, hidden: int, itemsize: int, vector: int) -> tuple[Variant, int, int]:
    tokens, columns = row_tile(hidden, itemsize)
    multiples = dict.fromkeys(("tokens", "out", "stride"), vector)
    slots = min(power_of_two(k), MAX_UNROLLED * vector * itemsize // VECTOR_BYTES)  # Narrow stores take registers.
    variant = Variant(_permute, WARPS, multiples, K=k, SLOTS=slots, TOKENS=tokens, COLUMNS=columns, HIDDEN=hidden)
    return variant, tokens, -(-hidden // columns)


def permute(
    window: Window, tokens: Tensor, index: Tensor, row_to_slot: Tensor | None, offsets: Tensor | None, out: Tensor
) -> None:
    if out.numel() == 0:
        return
    count, k = index.shape
    if k == 0:
        count, k = 0, 1
    tokens, stride = dense_rows(tokens)
    if tokens.dtype not in _COPIED_AS_THEY_ARE:
        word = _WORDS[tokens.itemsize]
        tokens, out = tokens.resolve_conj().resolve_neg().view(word), out.view(word)
        stride = tokens.stride(0)
    experts = 0
    if offsets is not None:
        offsets, experts = offsets.contiguous(), offsets.shape[0]
        if experts == 0:
            row_to_slot = offsets = None
    (rows, hidden), itemsize = out.shape, out.itemsize
    vector = vector_width(itemsize, stride | hidden)
    variant, tile_tokens, blocks = _variant(k, hidden, itemsize, vector)
    tensors = (tokens, dense_index(index), dense(row_to_slot), offsets, out)
    programs = -(-max(count, -(-rows // k)) // tile_tokens) * blocks
    variant.launch(programs, tensors, count, stride, window.start, rows, experts)
