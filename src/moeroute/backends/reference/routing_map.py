"""Reading a [T, E] routing map."""

import torch
from torch import Tensor

from moeroute.backends.protocol import FillExpertsLaunch, ReadMapLaunch, SpreadLaunch
from moeroute.backends.reference.indexing import locate
from moeroute.backends.reference.launch import launch_of
from moeroute.runtime.metadata import Rows, Slots


def read_map(k: int, routing_map: Rows, probs: Rows | None) -> ReadMapLaunch:
    return launch_of(_read_map, k)


def spread(experts: int, weights: Slots) -> SpreadLaunch:
    return launch_of(_spread, experts)


def fill_experts(routing_map: Rows) -> FillExpertsLaunch:
    return launch_of(_fill_experts, routing_map.shape[1])


def _read_map(k: int, routing_map: Tensor, probs: Tensor | None, weights: Tensor, ids: Tensor) -> None:
    is_set, experts = (part[:, :k] for part in routing_map.bool().sort(dim=1, descending=True, stable=True))
    ids.copy_(experts.where(is_set, -1))
    weights.copy_(is_set if probs is None else probs.gather(1, experts).where(is_set, 0))


def _spread(experts: int, weights: Tensor, ids: Tensor, out: Tensor) -> None:
    columns, _ = locate(0, experts, ids)
    out.copy_(weights.new_zeros(ids.shape[0], experts + 1).scatter_(1, columns, weights)[:, :experts])


def _fill_experts(experts: int, capacity: int, routing_map: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
    tokens = routing_map.bool().argsort(dim=0, descending=True, stable=True)[:capacity]
    row_to_slot.copy_((tokens * experts + torch.arange(experts, device=tokens.device)).T.flatten())
    rows = torch.arange(experts * capacity, dtype=torch.int32, device=tokens.device)
    slot_to_row.fill_(-1).view(-1)[row_to_slot] = rows
