"""The load-balancing loss and the z-loss: each token's term, their mean, and the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import Launch
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.scores import RENORMALIZE_EPSILON, load_logits, raw_score, scan_max, slope
from moeroute.backends.triton.target import power_of_two, vector_width
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Flat, Rows, Slots

_TILE = tl.constexpr(1024)


@Kernel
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

    row_max = scan_max(rows, EXPERTS, BLOCK) if SCORING == "softmax" else 0.0
    row_sum, weighted = tl.full((TOKENS, 1), RENORMALIZE_EPSILON, tl.float64), tl.zeros((TOKENS, 1), tl.float64)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        scores = raw_score(load_logits(rows, expert, expert < EXPERTS), row_max, SCORING, False).to(tl.float64)
        row_sum += tl.sum(scores, 1, keep_dims=True)
        if load is not None:
            weighted += tl.sum(scores * tl.load(load + expert, expert < EXPERTS, other=0), 1, keep_dims=True)
    # Both gradients are slope * (load - centre) / row_sum, the z-loss's with loads of 0.
    centre = -2 * (row_max + tl.log(row_sum)) if load is None else weighted / row_sum

    if grad is None:
        terms = centre * centre / 4 if load is None else centre
        tl.store(partials + 2 * tl.program_id(0).to(tl.int64), tl.sum(tl.where(real, terms, 0.0)))
        tl.store(partials + 2 * tl.program_id(0).to(tl.int64) + 1, tl.sum(real.to(tl.float64)))
    else:
        scale = tl.load(grad) * tl.load(factor) / row_sum
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            x = load_logits(rows, expert, expert < EXPERTS)
            pull = -centre if load is None else tl.load(load + expert, expert < EXPERTS, other=0) - centre
            gradient = slope(x, raw_score(x, row_max, SCORING, False), SCORING) * (pull * scale).to(tl.float32)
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


@Kernel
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


def _bind_terms(
    spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None, backward: bool
) -> tuple[Launch, int]:
    """The kernel, and the tokens that each of its programs takes."""
    experts = logits.shape[-1]
    block = min(power_of_two(experts), _TILE.value)
    vector = vector_width(logits.itemsize, logits.row_stride, experts)
    shape = {"K": spec.k, "EXPERTS": experts, "BLOCK": block, "TOKENS": _TILE.value // block}
    multiples = dict.fromkeys(("logits", "grad_logits", "stride"), vector)
    run = _token_terms.variant(4, multiples, SCORING=spec.scoring, **shape).bind(
        logits.device,
        "count logits ids mask load " + ("factor grad grad_logits" if backward else "partials"),
        logits=logits,
        ids=ids,
        mask=mask,
        load=None if ids is None else int32,
        partials=None if backward else torch.float64,
        factor=torch.float32 if backward else None,
        grad=torch.float32 if backward else None,
        grad_logits=logits.dtype if backward else None,
        stride=logits.row_stride,
    )
    return run, shape["TOKENS"]


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    token_terms, tile_tokens = _bind_terms(spec, logits, ids, mask, backward=False)
    average = _average.variant(8).bind(
        logits.device,
        "programs partials load loss factor",
        partials=torch.float64,
        load=None if ids is None else int32,
        loss=torch.float32,
        factor=torch.float32,
        experts=logits.shape[-1],
    )
    new_partials = allocator(logits.device, torch.float64, 2)

    def launch(
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        programs = -(-tokens // tile_tokens)
        partials = new_partials(programs)
        token_terms(programs, tokens, logits, ids, mask, load, partials)
        average(1, programs, partials, load, loss, factor)

    return launch


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    run, tile_tokens = _bind_terms(spec, logits, ids, mask, backward=True)

    def launch(
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        run(-(-tokens // tile_tokens), tokens, logits, ids, mask, load, factor, grad, grad_logits)

    return launch
