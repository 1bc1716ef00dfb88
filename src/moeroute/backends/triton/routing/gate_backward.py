"""The gate's gradient."""

import triton
import triton.language as tl
from torch import Tensor, int32, int64

from moeroute.backends.protocol import GateBackwardLaunch, GateSpec
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import check_memory
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.choice import pick_scores
from moeroute.backends.triton.routing.scores import (
    RENORMALIZE_EPSILON,
    exp_below,
    exp_in_sum,
    load_logits,
    raw_score,
    scan_max,
    slope,
)
from moeroute.backends.triton.target import power_of_two, vector_width
from moeroute.runtime.metadata import Rows, Slots

_TILE = 1024
_MAX_SLOTS = 128


@triton.jit
def _slot_gradients(grad_weights: tl.tensor, order: tl.tensor, j: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_float(grad_weights + (j if order is None else tl.load(order + j, mask, other=0)), mask)


@Kernel
def _gate_backward(
    logits: tl.tensor,
    grad_weights: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    grad_logits: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    scale: tl.float32,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With raw scores r and weights r[id] / divisor, expert e's gradient is

        slope(e) * (sum of its slots' gradients - mean * d divisor / d r[e]) / divisor

    where `mean` is the weights' dot product with their gradients. That difference cancels when one expert dominates,
    so the sums are in float64.

    With more slots than one pass takes, `ids` are sorted and `order` has the slot of each.
    """
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), TOKENS)[:, None]
    exists = token < count
    rows, results = logits + tl.minimum(token, count - 1) * stride, grad_logits + token * EXPERTS
    ids, grad_weights = ids + token * K, grad_weights + token * K
    if order is not None:
        order += token * K

    row_max, row_sum = 0.0, tl.full((TOKENS, 1), 1, tl.float64)
    if SCORING == "softmax":
        row_max, row_sum = scan_max(rows, EXPERTS, BLOCK), tl.zeros_like(row_sum)
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            raw = exp_in_sum(load_logits(rows, expert, expert < EXPERTS), row_max)
            row_sum += tl.sum(raw.to(tl.float64), 1, keep_dims=True)

    picked_sum, dot, slots = tl.zeros_like(row_sum), tl.zeros_like(row_sum), tl.zeros((TOKENS, 1), tl.int32)
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(ids + j, exists & (j < K), 0, EXPERTS)
        picked = pick_scores(rows, chosen, valid, row_max, SCORING).to(tl.float64)
        picked_sum += tl.sum(picked, 1, keep_dims=True)
        dot += tl.sum(picked * _slot_gradients(grad_weights, order, j, valid), 1, keep_dims=True)
        slots += tl.sum(valid.to(tl.int32), 1, keep_dims=True)
    inverse = 1 / (picked_sum + row_sum * RENORMALIZE_EPSILON if RENORMALIZE else row_sum)
    mean, factor = dot * inverse, inverse * scale
    through_sum = mean * RENORMALIZE_EPSILON if RENORMALIZE else mean

    # Write every expert's gradient as if it had no slot, then overwrite the few that have one.
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        gradient = tl.zeros((TOKENS, BLOCK), tl.float32)
        if SCORING == "softmax":
            raw = exp_below(load_logits(rows, expert, expert < EXPERTS), row_max, False)
            gradient = tl.where(slots > 0, raw * (-through_sum * factor).to(tl.float32), 0.0)
        store_float(results + expert, gradient, exists & (expert < EXPERTS))
    tl.debug_barrier()
    last_chosen, last_pull = tl.full((TOKENS, 1), -1, tl.int32), tl.zeros((TOKENS, 1), tl.float64)
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(ids + j, exists & (j < K), 0, EXPERTS)
        # Replayed ids can repeat. Each repeat works out the whole sum, and they all store the same value.
        pull = tl.where(chosen == last_chosen, last_pull, 0.0)
        for step in tl.range(min(K, SLOTS), loop_unroll_factor=min(K, 8)):
            other = first + step
            is_slot = exists & (other < K)
            term = _slot_gradients(grad_weights, order, other, is_slot).to(tl.float64)
            if RENORMALIZE:
                term -= mean
            pull += tl.where(tl.load(ids + other, is_slot, other=-1) == chosen, term, 0.0)
        if order is not None:  # The last id's repeats may go on in the next pass, which then stores their sum.
            is_last = j == first + SLOTS - 1
            last_chosen = tl.sum(tl.where(is_last, chosen, 0), 1, keep_dims=True)
            last_pull = tl.sum(tl.where(is_last, pull, 0.0), 1, keep_dims=True)
            valid &= chosen != tl.load(ids + first + SLOTS, exists & (first + SLOTS < K), other=-1)
        if SCORING == "softmax":
            pull -= through_sum
        x = load_float(rows + chosen, valid)
        steepness = slope(x, raw_score(x, row_max, SCORING, True), SCORING)
        store_float(results + chosen, (pull * factor * steepness).to(tl.float32), valid)


def gate_backward(spec: GateSpec, grad_weights: Slots, logits: Rows) -> GateBackwardLaunch:
    k, experts = spec.k, logits.shape[-1]
    block, slots = min(power_of_two(experts), _TILE), min(power_of_two(k), _MAX_SLOTS)
    tile_tokens = min(_TILE // block, _MAX_SLOTS // slots)
    vector = vector_width(logits.itemsize, logits.row_stride, experts)
    shape = {"K": k, "SLOTS": slots, "EXPERTS": experts, "BLOCK": block, "TOKENS": tile_tokens}
    multiples = dict.fromkeys(("logits", "grad_logits", "stride"), vector)
    warps = 1 if experts <= _TILE and k <= _MAX_SLOTS else 4  # Threads without a slot would repeat the others' work.
    run = _gate_backward.variant(warps, multiples, SCORING=spec.scoring, RENORMALIZE=spec.renormalize, **shape).bind(
        logits.device,
        "count grad_weights logits ids order grad_logits",
        grad_weights=grad_weights,
        logits=logits,
        ids=int32,
        order=int64 if k > slots else None,
        grad_logits=logits.dtype,
        stride=logits.row_stride,
        scale=spec.scale,
    )

    def launch(tokens: int, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
        order = None
        if k > slots:
            check_memory(ids=ids)
            ids, order = ids.sort(stable=True)
        run(-(-tokens // tile_tokens), tokens, grad_weights, logits, ids, order, grad_logits)

    return launch
