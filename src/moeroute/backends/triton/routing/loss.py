"""The load-balancing loss and the z-loss: each token's term, their mean, and the gradient."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import LossInputs
from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.launch import Variant, await_inputs, empty, power_of_two, vector_width
from moeroute.backends.triton.routing.scores import RENORMALIZE_EPSILON, load_logits, raw_score, scan_peak, slope

_TILE = tl.constexpr(1024)


@triton.jit
def _token_terms(
    logits: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    load: tl.tensor,
    partials: tl.tensor,
    factor: tl.tensor,
    grad: tl.tensor,
    grad_logits: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    SCORING: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write this program's sum of terms and number of real tokens or, with `grad`, the gradient."""
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), TOKENS)[:, None]
    exists = token < count
    rows, real = logits + tl.minimum(token, count - 1) * stride, exists
    if mask is not None:
        real = tl.load(mask + token, exists, other=0) != 0
    if load is not None:
        real = token < 0
        for j in range(K):
            real |= tl.load(ids + token * K + j, exists, other=-1) != -1

    peak = scan_peak(rows, EXPERTS, BLOCK) if SCORING == "softmax" else 0.0
    mass, weighted = tl.full((TOKENS, 1), RENORMALIZE_EPSILON, tl.float64), tl.zeros((TOKENS, 1), tl.float64)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        scores = raw_score(load_logits(rows, expert, expert < EXPERTS), peak, SCORING, False).to(tl.float64)
        mass += tl.sum(scores, 1, keep_dims=True)
        if load is not None:
            weighted += tl.sum(scores * tl.load(load + expert, expert < EXPERTS, other=0), 1, keep_dims=True)
    # Both gradients are slope * (load - centre) / mass, the z-loss's with loads of 0.
    centre = -2 * (peak + tl.log(mass)) if load is None else weighted / mass

    if grad is None:
        terms = centre * centre / 4 if load is None else centre
        tl.store(partials + 2 * tl.program_id(0).to(tl.int64), tl.sum(tl.where(real, terms, 0.0)))
        tl.store(partials + 2 * tl.program_id(0).to(tl.int64) + 1, tl.sum(real.to(tl.float64)))
    else:
        scale = tl.load(grad) * tl.load(factor) / mass
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            x = load_logits(rows, expert, expert < EXPERTS)
            pull = -centre if load is None else tl.load(load + expert, expert < EXPERTS, other=0) - centre
            gradient = slope(x, raw_score(x, peak, SCORING, False), SCORING) * (pull * scale).to(tl.float32)
            cells = grad_logits + token * EXPERTS + expert
            store_float(cells, tl.where(real, gradient, 0.0), exists & (expert < EXPERTS))


@triton.jit
def _sum_every(values: tl.tensor, step: tl.constexpr, count: tl.tensor) -> tl.tensor:
    sums, first = tl.zeros((_TILE,), tl.float64), 0
    while first < count:
        position = first + tl.arange(0, _TILE).to(tl.int64)
        sums += tl.load(values + step * position, position < count, other=0)
        first += _TILE
    return tl.sum(sums)


@triton.jit
def _average(
    partials: tl.tensor,
    load: tl.tensor,
    loss: tl.tensor,
    factor: tl.tensor,
    programs: tl.int32,
    experts: tl.int32,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    share = 1 / tl.maximum(_sum_every(partials + 1, 2, programs), 1)
    if load is not None:
        share *= experts / tl.maximum(_sum_every(load, 1, experts), 1)
    tl.store(loss, _sum_every(partials, 2, programs) * share)
    tl.store(factor, share)


_AVERAGING = Variant(_average, 8)


@functools.cache
def _variant(scoring: str, k: int, experts: int, vector: int) -> Variant:
    block = min(power_of_two(experts), _TILE.value)
    multiples = dict.fromkeys(("logits", "grad_logits", "stride"), vector)
    shape = {"K": k, "EXPERTS": experts, "BLOCK": block, "TOKENS": _TILE.value // block}
    return Variant(_token_terms, 4, multiples, SCORING=scoring, **shape)


def _prepare(inputs: LossInputs) -> tuple[Variant, int, tuple[Tensor | None, ...], tuple[int, int]]:
    """The variant, its number of programs, its leading tensors and its scalars."""
    count, experts = inputs.logits.shape
    logits, stride = dense_rows(inputs.logits)
    ids = None if inputs.ids is None else dense_index(inputs.ids)
    vector = vector_width(logits.itemsize, stride | experts)
    variant = _variant(inputs.scoring, 0 if ids is None else ids.shape[1], experts, vector)
    programs = -(-count // variant.constants["TOKENS"])
    return variant, programs, (logits, ids, dense(inputs.mask), inputs.load), (count, stride)


def router_loss(inputs: LossInputs, loss: Tensor, factor: Tensor) -> None:
    variant, programs, tensors, scalars = _prepare(inputs)
    partials = empty(loss, (programs, 2), torch.float64)
    variant.launch(programs, (*tensors, partials, None, None, None), *scalars)
    _AVERAGING.launch(1, (partials, inputs.load, loss, factor), programs, inputs.logits.shape[1])


def router_loss_backward(inputs: LossInputs, factor: Tensor, grad: Tensor, grad_logits: Tensor) -> None:
    variant, programs, tensors, scalars = _prepare(inputs)
    variant.launch(programs, (*tensors, None, factor, grad, grad_logits), *scalars)
