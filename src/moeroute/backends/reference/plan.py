"""Sorting, counting and inverting indices."""

import torch
from torch import Tensor

from moeroute.backends import unfused
from moeroute.backends.protocol import (
    CountLaunch,
    GateInputs,
    GateSpec,
    InvertIndexLaunch,
    KeepHighestLaunch,
    PlanLaunch,
    PlanSpec,
    RouteLaunch,
    SortLaunch,
)
from moeroute.backends.reference.gate import best, gate
from moeroute.backends.reference.indexing import locate
from moeroute.backends.reference.launch import launch_of
from moeroute.runtime.metadata import Flat, Slots


def make_plan(spec: PlanSpec, ids: Slots) -> PlanLaunch:
    return launch_of(_make_plan, spec)


def keep_highest(experts: int, priority: Slots) -> KeepHighestLaunch:
    return launch_of(_keep_highest, experts)


def route(gating: GateSpec, planning: PlanSpec, inputs: GateInputs) -> RouteLaunch:
    return unfused.route(gate(gating, inputs), launch_of(_make_plan, planning))


def count_slots(experts: int, running: bool, ids: Flat) -> CountLaunch:
    return launch_of(_count_slots, running)


def sort_slots(ids: Slots) -> SortLaunch:
    return launch_of(_sort_slots, None)


def invert_index(index: Slots) -> InvertIndexLaunch:
    return launch_of(_invert_index, None)


def _make_plan(
    spec: PlanSpec,
    capacity: int,
    ids: Tensor,
    slot_to_row: Tensor,
    row_to_slot: Tensor,
    counts: Tensor,
    offsets: Tensor,
) -> None:
    rows = row_to_slot.shape[0]
    # Skipped slots form one more expert, which sorts last and keeps nothing.
    buckets, _ = locate(spec.first_expert, spec.first_expert + spec.experts, ids.flatten())
    bucket, slot = buckets.sort(stable=True)
    sizes = _histogram(buckets, spec.experts + 1)
    kept = sizes.clamp(max=capacity)
    kept[-1:].zero_()
    padded = (kept + spec.align - 1) // spec.align * spec.align
    if spec.pads_to_capacity:
        padded[:-1] = capacity
    ends = padded.cumsum(0)
    place = torch.arange(slot.shape[0], device=ids.device) - (sizes.cumsum(0) - sizes)[bucket]
    row = ((ends - padded)[bucket] + place).where(place < kept[bucket], rows)
    slot_to_row.view(-1)[slot] = row.where(row < rows, -1).int()
    row_to_slot.copy_(slot.new_full((rows + 1,), -1).scatter_(0, row, slot)[:rows])
    counts.copy_(kept[:-1])
    offsets.copy_(ends[:-1])


def _keep_highest(
    experts: int, capacity: int, priority: Tensor, row_to_slot: Tensor, offsets: Tensor, ids: Tensor
) -> None:
    slots = ids.numel()
    row = torch.arange(slots, dtype=torch.int32, device=ids.device)
    expert = torch.searchsorted(offsets, row, right=True)  # Rows past the last run form one more.
    by_priority = best(priority.flatten()[row_to_slot][None], slots)[0]
    order = by_priority[expert[by_priority].argsort(stable=True)]
    is_kept = (row - torch.nn.functional.pad(offsets, (1, 0))[expert] < capacity) & (expert < experts)
    result = torch.nn.functional.pad(ids.view(-1), (0, 1))  # A row that holds no slot writes to the last.
    result[row_to_slot[order]] = expert.where(is_kept, -1).int()
    ids.view(-1).copy_(result[:slots])


def _count_slots(running: bool, ids: Tensor, counts: Tensor) -> None:
    buckets, _ = locate(0, counts.shape[0], ids.flatten())
    found = _histogram(buckets, counts.shape[0] + 1)[:-1]
    counts.copy_(found.cumsum(0) if running else found)


def _sort_slots(_: None, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
    keys = ids.flatten().long()
    order = (keys - 1).where(keys >= 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    row_to_slot.copy_(order)
    slot_to_row[order] = torch.arange(order.shape[0], dtype=torch.int32, device=ids.device)


def _invert_index(_: None, start: int, end: int, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
    rows = row_to_slot.shape[0]
    target, named = locate(start, end, index.flatten())
    row, slot = target.where(named, rows).sort(stable=True)
    continued = (row[1:] == row[:-1]) & (row[1:] < rows)
    next_slot.fill_(-1)[slot[:-1]] = slot[1:].where(continued, -1).int()
    row[1:].masked_fill_(continued, rows)
    row_to_slot.copy_(slot.new_full((rows + 1,), -1).scatter_(0, row, slot)[:rows])


def _histogram(buckets: Tensor, size: int) -> Tensor:
    """`bincount` would wait for the device."""
    return buckets.new_zeros(size).scatter_add_(0, buckets, torch.ones_like(buckets))
