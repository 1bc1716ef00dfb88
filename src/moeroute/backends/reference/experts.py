"""The experts' products, one matmul per expert. Reading the offsets waits for the device."""

from collections.abc import Iterator
from types import NotImplementedType

import torch
from torch import Tensor

from moeroute.runtime.shortcut import abandon_recording


def _runs(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    abandon_recording()  # Other back ends fall back on this module, with outputs that they have reported.
    ends = offsets.tolist()
    return enumerate(map(slice, [0, *ends], ends))


def grouped_linear(
    rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor | None = None
) -> Tensor:
    out = rows.new_empty(rows.shape[0], matrices.shape[1]) if out is None else out
    run = slice(0, 0)
    for expert, run in _runs(offsets):
        if run.start == run.stop:
            continue
        if bias is None:
            torch.mm(rows[run], matrices[expert].T, out=out[run])
        else:
            torch.addmm(bias[expert], rows[run], matrices[expert].T, out=out[run])
    out[run.stop :].zero_()
    return out


def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor | None = None) -> Tensor:
    out = left.new_empty(offsets.shape[0], left.shape[1], right.shape[1]) if out is None else out
    for expert, run in _runs(offsets):
        torch.mm(left[run].T, right[run], out=out[expert])
    return out


def router_logits(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    abandon_recording()
    torch.mm(tokens.to(out.dtype), weight.to(out.dtype).T, out=out)


def gated_experts(activation: str, *tensors: Tensor) -> Tensor | NotImplementedType:
    return NotImplemented
