"""Sorting, counting and linking slots."""

import torch
from torch import Tensor

from moeroute.backends.protocol import PlanSpec, RouteSpec, Window
from moeroute.backends.reference.gate import gate
from moeroute.backends.reference.indexing import locate


def make_plan(
    spec: PlanSpec, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
) -> None:
    rows = row_to_slot.shape[0]
    # Skipped slots form one more expert, which sorts last and keeps nothing.
    buckets, _ = locate(Window(spec.first_expert, spec.first_expert + spec.experts), ids.flatten())
    bucket, slot = buckets.sort(stable=True)
    sizes = _histogram(buckets, spec.experts + 1)
    kept = sizes.clamp(max=spec.capacity) if spec.capacity is not None else sizes.clone()
    kept[-1:].zero_()
    padded = (kept + spec.align - 1) // spec.align * spec.align
    ends = padded.cumsum(0)
    place = torch.arange(slot.shape[0], device=ids.device) - (sizes.cumsum(0) - sizes)[bucket]
    row = ((ends - padded)[bucket] + place).where(place < kept[bucket], rows)
    slot_to_row.view(-1)[slot] = row.where(row < rows, -1).int()
    row_to_slot.copy_(slot.new_full((rows + 1,), -1).scatter_(0, row, slot)[:rows])
    counts.copy_(kept[:-1])
    offsets.copy_(ends[:-1])


def route(
    spec: RouteSpec,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    *plan: Tensor,
) -> None:
    gate(spec.gate, logits, bias, mask, replay, weights, ids)
    make_plan(spec.plan, ids, *plan)


def count_slots(ids: Tensor, counts: Tensor, totals: Tensor | None) -> None:
    buckets, _ = locate(Window(0, counts.shape[0]), ids.flatten())
    counts.copy_(_histogram(buckets, counts.shape[0] + 1)[:-1])
    if totals is not None:
        totals.copy_(counts.cumsum(0))


def sort_slots(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
    keys = ids.flatten().long()
    order = (keys - 1).where(keys >= 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    row_to_slot.copy_(order)
    slot_to_row.view(-1)[order] = torch.arange(order.shape[0], dtype=torch.int32, device=ids.device)


def link_slots(window: Window, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
    rows = row_to_slot.shape[0]
    target, named = locate(window, index.flatten())
    row, slot = target.where(named, rows).sort(stable=True)
    continued = (row[1:] == row[:-1]) & (row[1:] < rows)
    next_slot.fill_(-1).view(-1)[slot[:-1]] = slot[1:].where(continued, -1).int()
    row[1:].masked_fill_(continued, rows)
    row_to_slot.copy_(slot.new_full((rows + 1,), -1).scatter_(0, row, slot)[:rows])


def _histogram(buckets: Tensor, size: int) -> Tensor:
    """`bincount` would wait for the device."""
    return buckets.new_zeros(size).scatter_add_(0, buckets, torch.ones_like(buckets))
