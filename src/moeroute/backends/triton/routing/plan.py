"""The plan, as a stable counting sort of slots by expert."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import PlanLaunch, PlanSpec
from moeroute.backends.triton.floats import log2
from moeroute.backends.triton.indexing import block_of, locate, running_max
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.ranking import sort_best
from moeroute.backends.triton.target import ALL_REGISTERS, power_of_two
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Slots

MAX_BINS = 1024  # The experts that a program holds counts of at a time.
_SWEPT_SLOTS = 1024  # Up to here, one launch with a program per expert, each reading every id, is the quickest.
_TILE = 512
_COUNTS_PER_SLOT = 32  # Tiles grow with the number of experts, so that the table of counts stays within this.
_FEW_TILES = 16  # Up to here, every program adds up the table itself, which saves a launch.
_SCANNED_CELLS = 1024


@Kernel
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
def lay_out(
    totals: tl.tensor, capacity: tl.tensor, align: tl.tensor, pads_to_capacity: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the slots that each expert is offered: those it keeps, and the start and the end of its padded run."""
    kept = tl.minimum(totals, capacity)
    padded = tl.maximum(kept, capacity * pads_to_capacity)
    if align > 1:
        padded = tl.where(padded > 0, ((padded - 1) // align + 1) * align, 0)
    ends = tl.cumsum(padded, 0)
    return kept, ends - padded, ends


@triton.jit
def store_rows(
    slot_to_row: tl.tensor, row_to_slot: tl.tensor, slot: tl.tensor, slots: tl.tensor, row: tl.tensor, kept: tl.tensor
) -> None:
    tl.store(slot_to_row + slot, tl.where(kept, row, -1), slot < slots)
    tl.store(row_to_slot + row, slot, kept)


@Kernel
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
    place = position - running_max(tl.where(expert == before, 0, position))
    tl.store(places + tile * TILE + (keys & (TILE - 1)), place, expert < experts)
    tl.debug_barrier()
    tl.store(table + expert, place + 1, (expert < experts) & ((expert != after) | (position == TILE - 1)))


@Kernel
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


@Kernel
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
    pads_to_capacity: tl.int32,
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
        kept, starts, ends = lay_out(totals, capacity, align, pads_to_capacity)
        start = tl.where(expert >= first, used + tl.gather(starts, expert & (BINS - 1), 0), start)
        earlier = tl.where(expert >= first, tl.gather(above, expert & (BINS - 1), 0), earlier)
        tl.store(counts + column, kept, column < tl.where(tile == 0, experts, 0))
        tl.store(offsets + column, used + ends, column < tl.where(tile == 0, experts, 0))
        used += tl.max(ends)
        first += BINS
    place += earlier
    store_rows(slot_to_row, row_to_slot, slot, slots, start + place, local & (place < capacity))


def bins_for(experts: int) -> int:
    return min(max(power_of_two(experts), 32), MAX_BINS)


def plan_arguments(spec: PlanSpec) -> dict[str, Any]:
    """What every kernel that fills a plan is bound to."""
    fields = dict.fromkeys(("slot_to_row", "row_to_slot", "counts", "offsets"), int32)
    return {**fields, "first_expert": spec.first_expert, "experts": spec.experts}


def make_plan(spec: PlanSpec, ids: Slots) -> PlanLaunch:
    by_tiles, programs = _plan_by_tiles(spec, ids), spec.experts + 1
    if spec.experts > MAX_BINS or spec.has_capacity or spec.align != 1:
        return by_tiles
    sweep = _sweep.variant(8, SLOTS=_SWEPT_SLOTS).bind(
        ids.device, "slots ids slot_to_row row_to_slot counts offsets", ids=ids, **plan_arguments(spec)
    )

    def launch(
        capacity: int, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        if (slots := ids.numel()) <= _SWEPT_SLOTS:
            sweep(programs, slots, ids, slot_to_row, row_to_slot, counts, offsets)
        else:
            by_tiles(capacity, ids, slot_to_row, row_to_slot, counts, offsets)

    return launch


def _plan_by_tiles(spec: PlanSpec, ids: Slots) -> PlanLaunch:
    device, experts, width = ids.device, spec.experts, power_of_two(spec.experts)
    tile, scanned, bins = max(_TILE, width // _COUNTS_PER_SLOT), max(width // 256, 4), bins_for(experts)
    sort_tiles = _sort_tiles.variant(min(tile // 128, 8), {"ids": 4}, registers=128, TILE=tile, BINS=bins).bind(
        device,
        "slots rows ids table places row_to_slot",
        ids=ids,
        table=int32,
        places=int32,
        row_to_slot=int32,
        first_expert=spec.first_expert,
        experts=experts,
    )
    scan_tiles = _scan_tiles.variant(4, TILES=_SCANNED_CELLS // scanned, EXPERTS=scanned).bind(
        device, "tiles table", table=int32, experts=experts
    )
    registers = ALL_REGISTERS if bins == MAX_BINS else None
    place_unscanned, place_scanned = (
        _place.variant(8, registers=registers, TILE=tile, BINS=bins, UNSCANNED_TILES=unscanned).bind(
            device,
            "slots tiles capacity ids table slot_to_row row_to_slot counts offsets",
            ids=ids,
            table=int32,
            align=spec.align,
            pads_to_capacity=int(spec.pads_to_capacity),
            **plan_arguments(spec),
        )
        for unscanned in (_FEW_TILES, 0)
    )
    new_table, scanning_programs = allocator(device, int32, experts), -(-experts // scanned)

    def launch(
        capacity: int, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        slots, place = ids.numel(), place_unscanned
        tiles = -(-slots // tile)
        table = new_table(tiles + 1)
        sort_tiles(tiles or 1, slots, row_to_slot.shape[0], ids, table, slot_to_row, row_to_slot)
        if tiles > _FEW_TILES or experts > MAX_BINS:
            scan_tiles(scanning_programs, tiles, table)
            place = place_scanned
        place(tiles or 1, slots, tiles, capacity, ids, table, slot_to_row, row_to_slot, counts, offsets)

    return launch
