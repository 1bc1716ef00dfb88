"""Reading a [T, E] routing map. A cell's place among those that are set is a running sum."""

import triton.language as tl
from torch import Tensor, float32, int32

from moeroute.backends.protocol import FillExpertsLaunch, ReadMapLaunch, SpreadLaunch
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.target import INTEGER_OF_SIZE, power_of_two, vector_width
from moeroute.runtime.metadata import Rows, Slots

_TILE = tl.constexpr(1024)


@Kernel
def _read_map(
    routing_map: tl.tensor,
    probs: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    probs_stride: tl.int64,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), _TILE // BLOCK)[:, None]
    filled = tl.zeros(token.shape, tl.int32)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        is_set = tl.load(routing_map + token * stride + expert, (token < count) & (expert < EXPERTS), other=0) != 0
        j = filled + tl.cumsum(is_set.to(tl.int32), 1) - 1
        is_kept = is_set & (j < K)
        weight = is_kept.to(tl.float32) if probs is None else load_float(probs + token * probs_stride + expert, is_kept)
        tl.store(ids + token * K + j, expert, is_kept)
        store_float(weights + token * K + j, weight, is_kept)
        filled += tl.sum(is_set.to(tl.int32), 1, keep_dims=True)
    for first in range(0, K, SLOTS):
        column = first + tl.arange(0, SLOTS)[None, :]
        is_vacant = (token < count) & (column >= filled) & (column < K)
        tl.store(ids + token * K + column, -1, is_vacant)
        store_float(weights + token * K + column, tl.zeros(is_vacant.shape, tl.float32), is_vacant)


@Kernel
def _spread(
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), _TILE // BLOCK)[:, None]
    for first in range(0, EXPERTS, BLOCK):
        expert, row = first + tl.arange(0, BLOCK)[None, :], tl.zeros((_TILE // BLOCK, BLOCK), tl.float32)
        for j in range(K):
            chosen = tl.load(ids + token * K + j, token < count, other=-1)
            row = tl.where(expert == chosen, load_float(weights + token * K + j, token < count), row)
        store_float(out + token * EXPERTS + expert, row, (token < count) & (expert < EXPERTS))


@Kernel
def _fill_experts(
    routing_map: tl.tensor,
    slot_to_row: tl.tensor,
    row_to_slot: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    capacity: tl.int32,
    OVERLAP: tl.constexpr,
) -> None:
    """A program per expert, which reads its column twice: to count its own tokens, and to place all."""
    await_inputs(OVERLAP)
    expert, experts, blocks = tl.program_id(0), tl.num_programs(0), tl.cdiv(count.to(tl.int64), _TILE)
    counts, block = tl.zeros((_TILE,), tl.int32), tl.zeros_like(blocks)
    while block < blocks:
        token = block_of(block, _TILE)
        counts += (tl.load(routing_map + token * stride + expert, token < count, other=0) != 0).to(tl.int32)
        block += 1
    total, earlier, block = tl.sum(counts), 0, tl.zeros_like(blocks)
    while block < blocks:
        token = block_of(block, _TILE)
        is_own = (tl.load(routing_map + token * stride + expert, token < count, other=0) != 0).to(tl.int32)
        before = earlier + tl.cumsum(is_own, 0) - is_own
        place = tl.where(is_own != 0, before, total + token - before)
        slot, row = token * experts + expert, expert * capacity + place
        tl.store(slot_to_row + slot, tl.where(place < capacity, row, -1), token < count)
        tl.store(row_to_slot + row, slot, (token < count) & (place < capacity))
        earlier += tl.sum(is_own)
        block += 1


def _block_for(experts: int) -> int:
    return min(power_of_two(experts), _TILE.value)


def read_map(k: int, routing_map: Rows, probs: Rows | None) -> ReadMapLaunch:
    experts = routing_map.shape[1]
    block = _block_for(experts)
    vector = min(vector_width(routing_map.itemsize, routing_map.row_stride, experts), 8)  # A thread has eight cells.
    shape = {"K": k, "SLOTS": _block_for(k), "EXPERTS": experts, "BLOCK": block}
    run = _read_map.variant(4, dict.fromkeys(("routing_map", "stride"), vector), registers=128, **shape).bind(
        routing_map.device,
        "count routing_map probs weights ids",
        routing_map=INTEGER_OF_SIZE[routing_map.itemsize],
        probs=probs,
        weights=float32 if probs is None else probs.dtype,
        ids=int32,
        stride=routing_map.row_stride,
        probs_stride=0 if probs is None else probs.row_stride,
    )
    tile_tokens = _TILE.value // block

    def launch(routing_map: Tensor, probs: Tensor | None, weights: Tensor, ids: Tensor) -> None:
        count = ids.shape[0]
        run(-(-count // tile_tokens), count, routing_map, probs, weights, ids)

    return launch


def spread(experts: int, weights: Slots) -> SpreadLaunch:
    block, multiples = _block_for(experts), {"out": vector_width(weights.itemsize, experts)}
    run = _spread.variant(4, multiples, K=weights.shape[1], EXPERTS=experts, BLOCK=block).bind(
        weights.device, "count weights ids out", weights=weights, ids=int32, out=weights
    )
    tile_tokens = _TILE.value // block

    def launch(weights: Tensor, ids: Tensor, out: Tensor) -> None:
        count = ids.shape[0]
        run(-(-count // tile_tokens), count, weights, ids, out)

    return launch


def fill_experts(routing_map: Rows) -> FillExpertsLaunch:
    experts = routing_map.shape[1]
    run = _fill_experts.variant(8).bind(
        routing_map.device,
        "count capacity routing_map slot_to_row row_to_slot",
        routing_map=INTEGER_OF_SIZE[routing_map.itemsize],
        slot_to_row=int32,
        row_to_slot=int32,
        stride=routing_map.row_stride,
    )

    def launch(capacity: int, routing_map: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        run(experts, routing_map.shape[0], capacity, routing_map, slot_to_row, row_to_slot)

    return launch
