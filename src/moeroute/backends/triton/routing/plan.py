"""The plan, as a stable counting sort of slots by expert."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense_index
from moeroute.backends.protocol import PlanSpec
from moeroute.backends.triton.floats import log2
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import Variant, await_inputs, empty, power_of_two
from moeroute.backends.triton.routing.ranking import sort_best
from moeroute.runtime.checks import MAX_INDEX
from moeroute.runtime.shortcut import step

MAX_BINS = 1024  # The experts that a program holds counts of at a time.
_SWEPT_SLOTS = 1024  # Up to here, one launch with a program per expert, each reading every id, is the quickest.
_TILE = 512
_COUNTS_PER_SLOT = 32  # Tiles grow with the number of experts, so that the table of counts stays within this.
_FEW_TILES = 16  # Up to here, every program adds up the table itself, which saves a launch.
_SCANNED_CELLS = 1024
_COUNTED_SLOTS = 1024


@triton.jit
def _sweep(
    ids: tl.tensor,
    slot_to_row: tl.tensor,
    row_to_slot: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.int32,
    first_expert: tl.int32,
    experts: tl.int32,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program per expert. With no capacity or padding, its rows start after the slots of all lower experts.

    The skipped slots form one more expert, whose rows are the unused ones at the end.
    """
    await_inputs(OVERLAP)
    me, slot = tl.program_id(0), tl.arange(0, SLOTS)
    expert, local = locate(ids + slot, slot < slots, first_expert, experts)
    expert = tl.where(local, expert, experts)
    mine = (expert == me) & (slot < slots)
    both = tl.sum(tl.where(expert < me, 1 << 16, mine.to(tl.int32)))  # One sum for two counts.
    start, count = both >> 16, both & 0xFFFF
    row = start + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(slot_to_row + slot, tl.where(me < experts, row, -1), mine)
    tl.store(row_to_slot + row, tl.where(me < experts, slot, -1), mine)
    tl.store(counts + me, count, me < experts)
    tl.store(offsets + me, start + count, me < experts)


@triton.jit
def clear_rows(row_to_slot: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr) -> None:
    """Mark this program's share of the rows as holding no slot."""
    first = tl.program_id(0).to(tl.int64) * SIZE
    while first < rows:
        row = first + tl.arange(0, SIZE)
        tl.store(row_to_slot + row, -1, row < rows)
        first += tl.num_programs(0).to(tl.int64) * SIZE


@triton.jit
def lay_out(totals: tl.tensor, capacity: tl.tensor, align: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the slots that each expert is offered: those it keeps, and the start and the end of its padded run."""
    kept = tl.minimum(totals, capacity)
    padded = kept
    if align > 1:
        padded = tl.where(kept > 0, ((kept - 1) // align + 1) * align, 0)
    ends = tl.cumsum(padded, 0)
    return kept, ends - padded, ends


@triton.jit
def store_rows(
    slot_to_row: tl.tensor, row_to_slot: tl.tensor, slot: tl.tensor, slots: tl.tensor, row: tl.tensor, kept: tl.tensor
) -> None:
    tl.store(slot_to_row + slot, tl.where(kept, row, -1), slot < slots)
    tl.store(row_to_slot + row, slot, kept)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _sort_tiles(
    ids: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    row_to_slot: tl.tensor,
    slots: tl.int32,
    rows: tl.int32,
    first_expert: tl.int32,
    experts: tl.int32,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """table[tile, e] = the tile's slots for expert e; places[slot] = how many of those come before this one."""
    await_inputs(OVERLAP)
    tile, position = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    left = tl.minimum(slots - tile * TILE, TILE).to(tl.int32)
    expert, local = locate(ids + tile * TILE + position, position < left, first_expert, experts)
    clear_rows(row_to_slot, rows, TILE)
    table += tile * experts
    first = 0
    while first < experts:
        column = first + tl.arange(0, BINS)
        tl.store(table + column, 0, column < experts)
        first += BINS
    keys = tl.where(local, expert, experts) * TILE + position
    keys = ~tl.reshape(sort_best(~keys[None, :], TILE), (TILE,))
    expert = keys >> log2(TILE)
    before = tl.gather(expert, tl.maximum(position - 1, 0), 0)
    after = tl.gather(expert, tl.minimum(position + 1, TILE - 1), 0)
    place = position - tl.associative_scan(tl.where(expert == before, 0, position), 0, _larger)
    tl.store(places + tile * TILE + (keys & (TILE - 1)), place, expert < experts)
    tl.debug_barrier()
    tl.store(table + expert, place + 1, (expert < experts) & ((expert != after) | (position == TILE - 1)))


@triton.jit
def _scan_tiles(
    table: tl.tensor,
    tiles: tl.int32,
    experts: tl.int32,
    TILES: tl.constexpr,
    EXPERTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Replace each count by the sum of those above it, and put each expert's total in one more row."""
    await_inputs(OVERLAP)
    expert = block_of(tl.program_id(0), EXPERTS)[None, :]
    total, first = tl.zeros((1, EXPERTS), tl.int32), 0
    while first <= tiles:
        tile = first + tl.arange(0, TILES)[:, None]
        cells = table + tile.to(tl.int64) * experts + expert
        offered = tl.load(cells, (tile < tiles) & (expert < experts), other=0)
        tl.store(cells, total + tl.cumsum(offered, 0) - offered, (tile <= tiles) & (expert < experts))
        total += tl.sum(offered, 0, keep_dims=True)
        first += TILES


@triton.jit
def _place(
    ids: tl.tensor,
    table: tl.tensor,
    slot_to_row: tl.tensor,
    row_to_slot: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.int32,
    tiles: tl.int32,
    first_expert: tl.int32,
    experts: tl.int32,
    capacity: tl.int32,
    align: tl.int32,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    UNSCANNED_TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A slot's row is its expert's start, plus that expert's slots in earlier tiles, plus its place in its own."""
    await_inputs(OVERLAP)
    tile = tl.program_id(0)
    slot = block_of(tile, TILE)
    expert, local = locate(ids + slot, slot < slots, first_expert, experts)
    place = tl.load(slot_to_row + slot, slot < slots, other=0)
    start, earlier, used, first = tl.zeros_like(place), tl.zeros_like(place), 0, 0
    while first < experts:
        column = first + tl.arange(0, BINS)
        real = column < experts
        if UNSCANNED_TILES:
            above, totals = tl.zeros_like(column), tl.zeros_like(column)
            for other in tl.static_range(UNSCANNED_TILES):
                offered = tl.load(
                    table + other * experts + column, column < tl.where(other < tiles, experts, 0), other=0
                )
                above += tl.where(other < tile, offered, 0)
                totals += offered
        else:
            above = tl.load(table + tile.to(tl.int64) * experts + column, real, other=0)
            totals = tl.load(table + tiles.to(tl.int64) * experts + column, real, other=0)
        kept, starts, ends = lay_out(totals, capacity, align)
        start = tl.where(expert >= first, used + tl.gather(starts, expert & (BINS - 1), 0), start)
        earlier = tl.where(expert >= first, tl.gather(above, expert & (BINS - 1), 0), earlier)
        tl.store(counts + column, kept, column < tl.where(tile == 0, experts, 0))
        tl.store(offsets + column, used + ends, column < tl.where(tile == 0, experts, 0))
        used += tl.max(ends)
        first += BINS
    place += earlier
    store_rows(slot_to_row, row_to_slot, slot, slots, start + place, local & (place < capacity))


@triton.jit
def _count(
    ids: tl.tensor,
    counts: tl.tensor,
    slots: tl.int32,
    experts: tl.int32,
    SLOTS: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    slot = block_of(tl.program_id(0), SLOTS)
    expert, valid = locate(ids + slot, slot < slots, 0, experts)
    if BINS is None:
        tl.atomic_add(counts + expert, 1, valid, sem="relaxed")
    else:  # Additions to a few counters would queue up, so add up this program's first.
        found = tl.histogram(tl.where(valid, expert, 0), BINS, mask=valid)
        tl.atomic_add(counts + tl.arange(0, BINS), found, found > 0, sem="relaxed")


def bins_for(experts: int) -> int:
    return min(max(power_of_two(experts), 32), MAX_BINS)


def plan_scalars(spec: PlanSpec) -> tuple[int, int, int, int]:
    return spec.first_expert, spec.experts, MAX_INDEX if spec.capacity is None else spec.capacity, spec.align


_SWEEPING = Variant(_sweep, 8, SLOTS=_SWEPT_SLOTS)


@functools.cache
def _tiled(width: int, few: bool) -> tuple[Variant, Variant, Variant]:
    """The three kernels for up to `width` experts."""
    tile, scanned = max(_TILE, width // _COUNTS_PER_SLOT), max(width // 256, 4)
    bins = bins_for(width)
    return (
        Variant(_sort_tiles, min(tile // 128, 8), {"ids": 4}, registers=128, TILE=tile, BINS=bins),
        Variant(_scan_tiles, 4, TILES=_SCANNED_CELLS // scanned, EXPERTS=scanned),
        Variant(_place, 8, TILE=tile, BINS=bins, UNSCANNED_TILES=_FEW_TILES if few else 0),
    )


@functools.cache
def _counting(bins: int | None) -> Variant:
    return Variant(_count, 4, SLOTS=_COUNTED_SLOTS, BINS=bins)


def make_plan(
    spec: PlanSpec, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
) -> None:
    first_expert, experts, capacity, align = spec
    ids, slots = dense_index(ids), ids.numel()
    if slots <= _SWEPT_SLOTS and experts <= MAX_BINS and capacity is None and align == 1:
        _SWEEPING.launch(experts + 1, (ids, slot_to_row, row_to_slot, counts, offsets), slots, first_expert, experts)
        return
    few = slots <= _FEW_TILES * _TILE and experts <= MAX_BINS
    sort_tiles, scan_tiles, place = _tiled(power_of_two(experts), few)
    tiles = -(-slots // place.constants["TILE"])
    table = empty(ids, (tiles + 1, experts), torch.int32)
    sort_tiles.launch(tiles, (ids, table, slot_to_row, row_to_slot), slots, row_to_slot.shape[0], first_expert, experts)
    if not few:
        scan_tiles.launch(-(-experts // scan_tiles.constants["EXPERTS"]), (table,), tiles, experts)
    place.launch(tiles or 1, (ids, table, slot_to_row, row_to_slot, counts, offsets), slots, tiles, *plan_scalars(spec))


def count_slots(ids: Tensor, counts: Tensor, totals: Tensor | None = None) -> None:
    slots, experts = ids.numel(), counts.shape[0]
    variant = _counting(bins_for(experts) if experts <= MAX_BINS else None)
    step(Tensor.zero_, counts)
    variant.launch(-(-slots // _COUNTED_SLOTS), (dense_index(ids), counts), slots, experts)
    if totals is not None:
        step(lambda counts, totals: torch.cumsum(counts, 0, dtype=torch.int32, out=totals), counts, totals)
