"""The experts' products, one matmul per expert. Reading the offsets waits for the device."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from moeroute.backends import formats, unfused
from moeroute.backends.activations import activate, activate_backward
from moeroute.backends.protocol import (
    Activation,
    ActivationBackwardLaunch,
    ActivationBackwardSpec,
    GemmInputs,
    GemmLaunch,
    GemmSpec,
    OuterLaunch,
    OuterSpec,
)
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.permute import permute
from moeroute.backends.reference.scores import widest_float
from moeroute.backends.reference.unpermute import unpermute
from moeroute.runtime.memory import Allocator, allocator
from moeroute.runtime.metadata import Fixed, Maybe, Rows, Slots


def gemm(spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch:
    return unfused.gemm(permute, by_matmul(spec, inputs), unpermute, spec, inputs)


def by_matmul(spec: GemmSpec, inputs: GemmInputs) -> unfused.Product:
    n, _ = formats.matrix_shape(spec.format, inputs.weight, spec.transposes)
    new_rows = allocator(inputs.rows.device, torch.float32 if spec.widens else inputs.rows.dtype, n)
    return launch_of(_product, (spec, new_rows))


def outer(spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed | None) -> OuterLaunch:
    return launch_of(_outer, spec)


def activation_backward(
    spec: ActivationBackwardSpec, pre_activations: Rows, grad: Rows | None, weights: Slots | None
) -> ActivationBackwardLaunch:
    return launch_of(_activation_backward, spec.activation)


def _runs(offsets: Maybe, rows: int) -> Iterator[tuple[tuple[int, ...], slice]]:
    """Each expert, as an index into its weights, and its rows."""
    if offsets is None:
        return iter([((), slice(0, rows))])
    ends = [*itertools.accumulate((min(end, rows) for end in offsets.tolist()), max, initial=0)]
    return (((expert,), slice(*bounds)) for expert, bounds in enumerate(itertools.pairwise(ends)))


def _product(
    options: tuple[GemmSpec, Allocator],
    rows: Tensor,
    weight: Tensor,
    bias: Maybe,
    low: Maybe,
    lora: Maybe,
    offsets: Maybe,
) -> Tensor:
    spec, new_rows = options
    out, run = new_rows(rows.shape[0]), slice(0, 0)
    dtype = widest_float(rows) if spec.format.is_packed else out.dtype

    def factor(matrix: Tensor) -> Tensor:
        return (matrix if spec.transposes else matrix.T).to(dtype)

    for expert, run in _runs(offsets, rows.shape[0]):
        if run.start == run.stop:
            continue
        matrix = formats.dequantize(spec.format, weight[expert]) if spec.format.is_packed else weight[expert]
        sums = out[run] if out.dtype == dtype else torch.empty_like(out[run], dtype=dtype)
        start, beta = (sums, 0) if bias is None else (bias[expert].to(dtype), 1)
        torch.addmm(start, rows[run].to(dtype), factor(matrix), beta=beta, alpha=spec.scale, out=sums)
        if low is not None and lora is not None:
            sums.addmm_(low[run].to(dtype), factor(lora[expert]))
        if out.dtype != dtype:
            out[run] = sums
    out[run.stop :].zero_()
    return out


def _outer(spec: OuterSpec, left: Tensor, right: Tensor, offsets: Maybe, row_to_slot: Maybe, out: Tensor) -> None:
    def rows_of(side: Tensor, gathers: bool, run: slice) -> Tensor:
        return side[row_to_slot[run] // spec.k] if gathers and row_to_slot is not None else side[run]

    for expert, run in _runs(offsets, (right if spec.gathers_left else left).shape[0]):
        factors = rows_of(left, spec.gathers_left, run).T, rows_of(right, spec.gathers_right, run)
        if out.dtype == left.dtype:
            torch.mm(*factors, out=out[expert])
        else:
            out[expert] = torch.mm(*factors, out=left.new_empty(out.shape[-2:]))


def _activation_backward(
    activation: Activation,
    pre_activations: Tensor,
    grad: Maybe,
    offsets: Maybe,
    row_to_slot: Maybe,
    weights: Maybe,
    grad_pre_activations: Maybe,
    weighted: Maybe,
    grad_weights: Maybe,
) -> None:
    used, dtype = slice(None if offsets is None else int(offsets[-1:].sum())), widest_float(pre_activations)
    before = pre_activations[used].to(dtype)
    slots = None if row_to_slot is None else row_to_slot[used].long()
    shares = before.new_ones(()) if weights is None else weights.flatten()[slots].unsqueeze(1)
    after = activate(activation, before)
    if grad is not None and grad_pre_activations is not None:
        slopes = activate_backward(activation, before, grad[used].to(dtype), grad.dtype)
        grad_pre_activations[used] = (slopes * shares).where(shares != 0, 0)
    if weighted is not None:
        weighted[used] = (after * shares).where(shares != 0, 0)
    if grad is not None and grad_weights is not None:
        grad_weights.view(-1)[slots] = (grad[used] * after).sum(1).to(grad_weights.dtype)
