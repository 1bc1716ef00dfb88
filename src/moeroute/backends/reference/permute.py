"""Copying tokens to their rows."""

import torch
from torch import Tensor

from moeroute.backends.protocol import PermuteLaunch
from moeroute.backends.reference.indexing import locate
from moeroute.backends.reference.launch import launch_of
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots


def permute(k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None) -> PermuteLaunch:
    return launch_of(_permute, k)


def _permute(
    k: int,
    count: int,
    start: int,
    end: int,
    tokens: Tensor,
    index: Tensor,
    row_to_slot: Tensor | None,
    offsets: Tensor | None,
    out: Tensor,
) -> None:
    if out.numel() == 0:
        return
    target, _ = locate(start, end, index.flatten())
    owners = torch.arange(count, device=out.device).repeat_interleave(k, output_size=count * k)
    source = target.new_full((out.shape[0] + 1,), count).scatter_(0, target, owners)[:-1]
    # As bytes, because float8 has few operators. The appended token of zeros fills the rows that no slot names.
    padded = tokens.new_zeros(count + 1, tokens.shape[1])
    padded[:count] = tokens
    rows, destination = padded.view(torch.uint8).index_select(0, source), out.view(torch.uint8)
    if offsets is not None:
        written = torch.arange(out.shape[0], device=out.device) < offsets[-1:].sum()
        rows = rows.where(written[:, None], destination)
    destination.copy_(rows)
