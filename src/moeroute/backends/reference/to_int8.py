"""Rounding rows to int8."""

import torch
from torch import Tensor

from moeroute.backends.protocol import ToInt8Launch
from moeroute.backends.reference.launch import launch_of
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows


def to_int8(rows: Rows, factors: Fixed | None, groups: Flat | None) -> ToInt8Launch:
    return launch_of(_to_int8, None)


def factors_by_row(factors: Tensor, groups: Maybe) -> Tensor:
    return factors if groups is None else factors.index_select(0, groups)


def _to_int8(_: None, rows: Tensor, factors: Maybe, groups: Maybe, out: Tensor, steps: Tensor) -> None:
    values = rows.to(steps.dtype) if factors is None else rows * factors_by_row(factors, groups)
    steps.copy_(values.abs().amax(1, keepdim=True) / 127)
    out.copy_((values / steps.clamp(min=torch.finfo(steps.dtype).tiny)).round_().nan_to_num_(0))
