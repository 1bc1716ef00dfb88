"""The experts' products, one matmul per expert. Reading the offsets waits for the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moeroute.backends import unfused
from moeroute.backends.protocol import (
    ExpertsLaunch,
    ExpertsSpec,
    GroupedLinearLaunch,
    GroupedOuterLaunch,
    RouterLogitsLaunch,
)
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.permute import permute
from moeroute.backends.reference.unpermute import unpermute
from moeroute.runtime.memory import Allocator, allocator
from moeroute.runtime.metadata import Fixed, Rows, Slots, Strided


def grouped_linear(rows: Rows, matrices: Strided, bias: Fixed | None) -> GroupedLinearLaunch:
    return launch_of(_grouped_linear, allocator(rows.device, rows.dtype, matrices.shape[1]))


def grouped_outer(experts: int, left: Rows, right: Rows) -> GroupedOuterLaunch:
    return launch_of(_grouped_outer, None)


def router_logits(tokens: Rows, weight: Strided) -> RouterLogitsLaunch:
    return launch_of(_router_logits, None)


def gated_experts(spec: ExpertsSpec, tokens: Rows, weights: Slots, gate_up: Strided, down: Strided) -> ExpertsLaunch:
    return unfused.gated_experts(permute, grouped_linear, unpermute, spec.activation, tokens, weights, gate_up, down)


def _runs(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    ends = offsets.tolist()
    return enumerate(map(slice, [0, *ends], ends))


def _grouped_linear(
    new_rows: Allocator, rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor
) -> Tensor:
    out, run = new_rows(rows.shape[0]), slice(0, 0)
    for expert, run in _runs(offsets):
        if run.start == run.stop:
            continue
        if bias is None:
            torch.mm(rows[run], matrices[expert].T, out=out[run])
        else:
            torch.addmm(bias[expert], rows[run], matrices[expert].T, out=out[run])
    out[run.stop :].zero_()
    return out


def _grouped_outer(_: None, left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
    for expert, run in _runs(offsets):
        torch.mm(left[run].T, right[run], out=out[expert])


def _router_logits(_: None, tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(tokens.to(out.dtype), weight.to(out.dtype).T, out=out)
