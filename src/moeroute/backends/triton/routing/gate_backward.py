"""The gate's gradient."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense_index, dense_rows
from moeroute.backends.protocol import GateSpec
from moeroute.backends.triton.floats import load_float, store_float
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import Variant, await_inputs, power_of_two, vector_width
from moeroute.backends.triton.routing.choice import pick_scores
from moeroute.backends.triton.routing.scores import (
    RENORMALIZE_EPSILON,
    exp_below,
    load_logits,
    raw_score,
    scan_peak,
    slope,
)

_TILE = 1024
_MAX_SLOTS = 128


@triton.jit
def _gate_backward(
    logits: tl.tensor,
    grad_weights: tl.tensor,
    ids: tl.tensor,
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
    """
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), TOKENS)[:, None]
    exists = token < count
    rows, results = logits + tl.minimum(token, count - 1) * stride, grad_logits + token * EXPERTS
    ids, grad_weights = ids + token * K, grad_weights + token * K

    peak, total = 0.0, tl.full((TOKENS, 1), 1, tl.float64)
    if SCORING == "softmax":
        peak, total = scan_peak(rows, EXPERTS, BLOCK), tl.zeros_like(total)
        for first in range(0, EXPERTS, BLOCK):
            expert = first + tl.arange(0, BLOCK)[None, :]
            raw = exp_below(load_logits(rows, expert, expert < EXPERTS), peak, False)
            total += tl.sum(raw.to(tl.float64), 1, keep_dims=True)

    picked_total, dot, slots = tl.zeros_like(total), tl.zeros_like(total), tl.zeros((TOKENS, 1), tl.int32)
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(ids + j, exists & (j < K), 0, EXPERTS)
        picked = pick_scores(rows, chosen, valid, peak, SCORING).to(tl.float64)
        picked_total += tl.sum(picked, 1, keep_dims=True)
        dot += tl.sum(picked * load_float(grad_weights + j, valid), 1, keep_dims=True)
        slots += tl.sum(valid.to(tl.int32), 1, keep_dims=True)
    inverse = 1 / (picked_total + total * RENORMALIZE_EPSILON if RENORMALIZE else total)
    mean, factor = dot * inverse, inverse * scale
    through_total = mean * RENORMALIZE_EPSILON if RENORMALIZE else mean

    # Write every expert's gradient as if it had no slot, then overwrite the few that have one.
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        gradient = tl.zeros((TOKENS, BLOCK), tl.float32)
        if SCORING == "softmax":
            raw = exp_below(load_logits(rows, expert, expert < EXPERTS), peak, False)
            gradient = tl.where(slots > 0, raw * (-through_total * factor).to(tl.float32), 0.0)
        store_float(results + expert, gradient, exists & (expert < EXPERTS))
    tl.debug_barrier()
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(ids + j, exists & (j < K), 0, EXPERTS)
        # Replayed ids can repeat. Each repeat works out the whole sum, and they all store the same value.
        pull = tl.zeros((TOKENS, SLOTS), tl.float64)
        for other in tl.range(K, loop_unroll_factor=min(K, 8)):
            term = load_float(grad_weights + other, exists).to(tl.float64)
            if RENORMALIZE:
                term -= mean
            pull += tl.where(tl.load(ids + other, exists, other=-1) == chosen, term, 0.0)
        if SCORING == "softmax":
            pull -= through_total
        x = load_float(rows + chosen, valid)
        steepness = slope(x, raw_score(x, peak, SCORING, True), SCORING)
        store_float(results + chosen, (pull * factor * steepness).to(tl.float32), valid)


@functools.cache
def _variant(scoring: str, renormalize: bool, k: int, experts: int, vector: int) -> Variant:
    block, slots = min(power_of_two(experts), _TILE), min(power_of_two(k), _MAX_SLOTS)
    tokens = min(_TILE // block, _MAX_SLOTS // slots)
    shape = {"K": k, "SLOTS": slots, "EXPERTS": experts, "BLOCK": block, "TOKENS": tokens}
    multiples = dict.fromkeys(("logits", "grad_logits", "stride"), vector)
    warps = 1 if experts <= _TILE and k <= _MAX_SLOTS else 4  # Threads without a slot would repeat the others' work.
    return Variant(_gate_backward, warps, multiples, SCORING=scoring, RENORMALIZE=renormalize, **shape)


def gate_backward(spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
    count, experts = logits.shape
    if count == 0:
        return
    logits, stride = dense_rows(logits)
    vector = vector_width(logits.itemsize, stride | experts)
    variant = _variant(spec.scoring, spec.renormalize, spec.k, experts, vector)
    tensors = (logits, grad_weights.contiguous(), dense_index(ids), grad_logits)
    variant.launch(-(-count // variant.constants["TOKENS"]), tensors, count, stride, spec.scale)
