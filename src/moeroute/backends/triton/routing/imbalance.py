"""Which experts are below the mean load, and which above."""

import torch
import triton
import triton.language as tl

from moeroute.backends.protocol import ImbalanceLaunch
from moeroute.backends.triton.floats import load_float
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.runtime.metadata import Fixed

_BLOCK = 512


@triton.jit
def _wide(load: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if load.dtype.element_ty.is_floating():
        values = load_float(load, mask).to(tl.float64)
    else:
        values = tl.load(load, mask, other=0).to(tl.int64)
    return values


@Kernel
def _imbalance(
    load: tl.tensor, signs: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    lane = tl.arange(0, BLOCK)
    sums = _wide(load + lane, lane < EXPERTS)
    for first in range(BLOCK, EXPERTS, BLOCK):
        sums += _wide(load + first + lane, first + lane < EXPERTS)
    total = tl.sum(sums)
    for first in range(0, EXPERTS, BLOCK):
        scaled = _wide(load + first + lane, first + lane < EXPERTS) * EXPERTS
        sign = (total > scaled).to(tl.float32) - (total < scaled).to(tl.float32)
        tl.store(signs + first + lane, sign, first + lane < EXPERTS)


def imbalance(load: Fixed) -> ImbalanceLaunch:
    run = _imbalance.variant(4, EXPERTS=load.shape[0], BLOCK=_BLOCK).bind(
        load.device, "load signs", load=load, signs=torch.float32
    )
    return lambda load, signs: run(1, load, signs)
