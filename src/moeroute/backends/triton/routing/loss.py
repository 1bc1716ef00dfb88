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
from moeroute.backends.triton.routing.count import count_by_sequence
from moeroute.backends.triton.routing.scores import RENORMALIZE_EPSILON, load_logits, raw_score, scan_max, slope
from moeroute.backends.triton.target import power_of_two, vector_width
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Flat, Rows, Slots

_TILE = tl.constexpr(1024)
_AVERAGED_SEQUENCES = 16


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
    length: tl.int32,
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
    blocks = (length - 1) // TOKENS + 1  # Programs a sequence.
    sequence, place = (tl.program_id(0) // blocks).to(tl.int64), block_of(tl.program_id(0) % blocks, TOKENS)[:, None]
    token, exists = sequence * length + tl.minimum(place, length - 1), place < length
    rows, real = logits + token * stride, exists
    if mask is not None:
        real = tl.load(mask + token, exists, other=0) != 0
    if load is not None:
        load += sequence * EXPERTS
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
        scale = tl.load(grad) * tl.load(factor + sequence) / row_sum
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            x = load_logits(rows, expert, expert < EXPERTS)
            pull = -centre if load is None else tl.load(load + expert, expert < EXPERTS, other=0) - centre
            gradient = slope(x, raw_score(x, row_max, SCORING, False), SCORING) * (pull * scale).to(tl.float32)
            cells = grad_logits + token * EXPERTS + expert
            store_float(cells, tl.where(real, gradient, 0.0), exists & (expert < EXPERTS))


@triton.jit
def _sum_rows(values: tl.tensor, step: tl.constexpr, row: tl.tensor, rows: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The sums of some rows, given as a column, of a matrix whose elements are `step` apart."""
    COLUMNS: tl.constexpr = _TILE // row.shape[0]
    sums, first = tl.zeros((row.shape[0], COLUMNS), tl.float64), 0
    while first < width:
        column = first + tl.arange(0, COLUMNS)[None, :]
        sums += tl.load(values + step * (row.to(tl.int64) * width + column), (row < rows) & (column < width), other=0)
        first += COLUMNS
    return tl.sum(sums, 1, keep_dims=True)


@Kernel
def _average(
    partials: tl.tensor,
    load: tl.tensor,
    loss: tl.tensor,
    factor: tl.tensor,
    sequences: tl.int32,
    blocks: tl.int32,
    experts: tl.int32,
    SEQUENCES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Over each sequence's real tokens, and then over the sequences that have any."""
    await_inputs(OVERLAP)
    occupied, first = 0, 0
    while first < tl.where(sequences > 1, sequences, 0):  # One sequence needs no counting.
        sequence = first + tl.arange(0, SEQUENCES)[:, None]
        occupied += tl.sum((_sum_rows(partials + 1, 2, sequence, sequences, blocks) > 0).to(tl.int32))
        first += SEQUENCES
    means, first = tl.zeros((SEQUENCES, 1), tl.float64), 0
    while first < sequences:
        sequence = first + tl.arange(0, SEQUENCES)[:, None]
        share = 1 / (tl.maximum(_sum_rows(partials + 1, 2, sequence, sequences, blocks), 1) * tl.maximum(occupied, 1))
        if load is not None:
            share *= experts / tl.maximum(_sum_rows(load, 1, sequence, sequences, experts), 1)
        means += _sum_rows(partials, 2, sequence, sequences, blocks) * share
        tl.store(factor + sequence, share, sequence < sequences)
        first += SEQUENCES
    tl.store(loss, tl.sum(means))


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
        "length logits ids mask load " + ("factor grad grad_logits" if backward else "partials"),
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
    average = _average.variant(8, SEQUENCES=_AVERAGED_SEQUENCES if spec.per_sequence else 1).bind(
        logits.device,
        "sequences blocks partials load loss factor",
        partials=torch.float64,
        load=None if ids is None else int32,
        loss=torch.float32,
        factor=torch.float32,
        experts=logits.shape[-1],
    )
    new_partials = allocator(logits.device, torch.float64, 2)
    count = None if ids is None else count_by_sequence(logits.shape[-1], ids)

    def launch(
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        sequences, blocks = factor.numel(), -(-length // tile_tokens)
        if count is not None and ids is not None and load is not None:
            count(sequences, length * spec.k, ids, load)
        partials = new_partials(sequences * blocks)
        token_terms(sequences * blocks, length, logits, ids, mask, load, partials)
        average(1, sequences, blocks, partials, load, loss, factor)

    return launch


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    run, tile_tokens = _bind_terms(spec, logits, ids, mask, backward=True)

    def launch(
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        run(factor.numel() * -(-length // tile_tokens), length, logits, ids, mask, load, factor, grad, grad_logits)

    return launch
