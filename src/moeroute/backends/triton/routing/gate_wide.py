"""The gate in a few launches, for more experts or choices than a tile takes: rate, sort blocks, merge, weigh."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import GateSpec
from moeroute.backends.triton.floats import load_float, sum_pairwise
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import WARP, Variant, await_inputs, empty, power_of_two
from moeroute.backends.triton.routing.choice import pick_scores, store_choice
from moeroute.backends.triton.routing.ranking import EXCLUDED, column_of, sort_best, to_keys, with_columns
from moeroute.backends.triton.routing.scores import RENORMALIZE_EPSILON, load_logits, raw_score, scan_normalizer
from moeroute.runtime.checks import MAX_EXPERTS

_MAX_BLOCK = 4096
_MAX_SLOTS = 1024
_LOGITS_PER_THREAD = 16
_IDS = tl.constexpr(MAX_EXPERTS)


@triton.jit
def _rate(
    logits: tl.tensor,
    bias: tl.tensor,
    ratings: tl.tensor,
    stride: tl.int64,
    SCORING: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), 1)[:, None]
    row = logits + token * stride
    peak, total = scan_normalizer(row, SCORING, EXPERTS, BLOCK)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        real = expert < EXPERTS
        rating = raw_score(load_logits(row, expert, real), peak, SCORING, False) * (1 / total)
        if bias is not None:
            rating += load_float(bias + expert, real)
        tl.store(ratings + token * EXPERTS + expert, rating, real)


@triton.jit
def _sort_blocks(
    values: tl.tensor,
    allowed: tl.tensor,
    best: tl.tensor,
    stride: tl.int64,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The KEPT best of each block of a row: their columns if it is the only block, or else keys to merge by."""
    await_inputs(OVERLAP)
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    token, column = program // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = column < COLUMNS
    keys = to_keys(load_float(values + token * stride + column, real))
    if allowed is not None:
        real &= tl.load(allowed + token * GROUPS + column // (COLUMNS // GROUPS), real, other=0) != 0
    keys = tl.where(real, keys, EXCLUDED)
    if BLOCKS == 1 and values.dtype.element_ty != tl.float32:
        result = column_of(sort_best(with_columns(keys), SLOTS), BLOCK)
    else:
        result = sort_best(keys.to(tl.int64) * _IDS | column_of(column, _IDS), SLOTS)
        if BLOCKS == 1:
            result = column_of(result, BLOCK)
    j = tl.arange(0, SLOTS)[None, :]
    tl.store(best + program * KEPT + j, result, j < KEPT)


@triton.jit
def _weigh(
    logits: tl.tensor,
    mask: tl.tensor,
    choice: tl.tensor,
    finished: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    row_idx: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    scale: tl.float32,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = block_of(tl.program_id(0), 1)[:, None]
    row = logits + token * stride
    peak, total = scan_normalizer(row, SCORING, EXPERTS, BLOCK)
    if RENORMALIZE:
        picked_total = tl.zeros((1, 1), tl.float64)
        for first in range(0, K, SLOTS):
            j = first + tl.arange(0, SLOTS)[None, :]
            chosen, valid = locate(choice + token * K + j, j < K, 0, EXPERTS)
            picked_total += sum_pairwise(pick_scores(row, chosen, valid, peak, SCORING))
        total = picked_total.to(tl.float32) + total * RENORMALIZE_EPSILON
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(choice + token * K + j, j < K, 0, EXPERTS)
        weight = pick_scores(row, chosen, valid, peak, SCORING) / total * scale
        store_choice(mask, finished, weights, ids, row_idx, count, token, j, weight, chosen, valid, EXPERTS, K)


def _blocking(columns: int) -> tuple[int, int]:
    """The columns that a program holds at a time, and its warps."""
    block = min(power_of_two(columns), _MAX_BLOCK)
    return block, max(block // _LOGITS_PER_THREAD // WARP, 1)


@functools.cache
def _rating(scoring: str, experts: int, vector: int) -> Variant:
    block, warps = _blocking(experts)
    multiples = dict.fromkeys(("logits", "bias", "ratings", "stride"), vector)
    return Variant(_rate, warps, multiples, SCORING=scoring, EXPERTS=experts, BLOCK=block)


@functools.cache
def _sorting(columns: int, groups: int, kept: int, vector: int) -> Variant:
    block, warps = _blocking(columns)
    shape = {"COLUMNS": columns, "GROUPS": groups, "KEPT": kept, "SLOTS": power_of_two(kept), "BLOCK": block}
    return Variant(_sort_blocks, warps, {"values": vector, "stride": vector}, **shape)


@functools.cache
def _weighing(scoring: str, renormalize: bool, k: int, experts: int, vector: int) -> Variant:
    block, warps = _blocking(experts)
    shape = {"K": k, "SLOTS": min(power_of_two(k), _MAX_SLOTS), "EXPERTS": experts, "BLOCK": block}
    multiples = {"logits": vector, "stride": vector}
    return Variant(_weigh, warps, multiples, SCORING=scoring, RENORMALIZE=renormalize, **shape)


def _best_columns(values: Tensor, vector: int, k: int, allowed: Tensor | None) -> Tensor:
    """Each row's `k` best columns, among the equal runs of columns that `allowed` [T, groups] marks."""
    count, columns = values.shape
    blocks, kept = math.ceil(columns / _MAX_BLOCK), min(k, _MAX_BLOCK)
    best = empty(values, (count, blocks * kept), torch.int32 if blocks == 1 else torch.int64)
    variant = _sorting(columns, 1 if allowed is None else allowed.shape[1], kept, vector)
    variant.launch(count * blocks, (values, allowed, best), values.stride(0))
    # The keys are distinct, so topk has no ties to leave open.
    return best if blocks == 1 else ~best.topk(k).values & (MAX_EXPERTS - 1)


def _choose(spec: GateSpec, vector: int, logits: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and spec.groups == 1:
        return _best_columns(logits, vector, spec.k, None)
    count, experts = logits.shape
    ratings, allowed = empty(logits, (count, experts), torch.float32), None
    _rating(spec.scoring, experts, vector).launch(count, (logits, bias, ratings), logits.stride(0))
    if spec.groups > 1:
        group_ratings = ratings.view(count, spec.groups, -1).topk(spec.group_top).values.sum(-1)
        kept = _best_columns(group_ratings, 1, spec.kept_groups, None)
        allowed = torch.zeros_like(group_ratings, dtype=torch.bool).scatter_(1, kept.long(), True)
    return _best_columns(logits if bias is None else ratings, vector, spec.k, allowed)


def gate_wide(
    spec: GateSpec,
    vector: int,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    *finished_and_outputs: Tensor | None,
) -> None:
    count, experts = logits.shape
    choice = _choose(spec, vector, logits, bias) if replay is None else replay
    variant = _weighing(spec.scoring, spec.renormalize, spec.k, experts, vector)
    variant.launch(count, (logits, mask, choice, *finished_and_outputs), count, logits.stride(0), spec.scale)
