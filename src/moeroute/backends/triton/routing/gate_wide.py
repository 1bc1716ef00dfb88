"""The gate in a few launches, for more experts or choices than a tile takes: rate, sort blocks, merge, normalise."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import GateInputs, GateLaunch, GateSpec
from moeroute.backends.triton.floats import load_float, sum_pairwise
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.choice import output_dtypes, pick_scores, store_choice
from moeroute.backends.triton.routing.ranking import EXCLUDED, column_of, sort_best, to_sort_keys, with_columns
from moeroute.backends.triton.routing.scores import RENORMALIZE_EPSILON, load_logits, raw_score, scan_max_and_sum
from moeroute.backends.triton.target import WARP, power_of_two
from moeroute.runtime.checks import MAX_EXPERTS
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Rows, contiguous

_MAX_BLOCK = 4096
_MAX_SLOTS = 1024
_LOGITS_PER_THREAD = 16
_IDS = tl.constexpr(MAX_EXPERTS)
_Selection = Callable[[int, Tensor, Tensor | None], Tensor]  # Takes T first, and returns [T, k].


@Kernel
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
    row_max, row_sum = scan_max_and_sum(row, SCORING, EXPERTS, BLOCK)
    for first in range(0, EXPERTS, BLOCK):
        expert = first + tl.arange(0, BLOCK)[None, :]
        real = expert < EXPERTS
        rating = raw_score(load_logits(row, expert, real), row_max, SCORING, False) * (1 / row_sum)
        if bias is not None:
            rating += load_float(bias + expert, real)
        tl.store(ratings + token * EXPERTS + expert, rating, real)


@Kernel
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
    keys = to_sort_keys(load_float(values + token * stride + column, real))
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


@Kernel
def _normalize(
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
    row_max, row_sum = scan_max_and_sum(row, SCORING, EXPERTS, BLOCK)
    if RENORMALIZE:
        picked_sum = tl.zeros((1, 1), tl.float64)
        for first in range(0, K, SLOTS):
            j = first + tl.arange(0, SLOTS)[None, :]
            chosen, valid = locate(choice + token * K + j, j < K, 0, EXPERTS)
            picked_sum += sum_pairwise(pick_scores(row, chosen, valid, row_max, SCORING))
        row_sum = picked_sum.to(tl.float32) + row_sum * RENORMALIZE_EPSILON
    for first in range(0, K, SLOTS):
        j = first + tl.arange(0, SLOTS)[None, :]
        chosen, valid = locate(choice + token * K + j, j < K, 0, EXPERTS)
        weight = pick_scores(row, chosen, valid, row_max, SCORING) / row_sum * scale
        store_choice(mask, finished, weights, ids, row_idx, count, token, j, weight, chosen, valid, EXPERTS, K)


def _blocking(columns: int) -> tuple[int, int]:
    """The columns that a program holds at a time, and its warps."""
    block = min(power_of_two(columns), _MAX_BLOCK)
    return block, max(block // _LOGITS_PER_THREAD // WARP, 1)


def _best_columns(values: Rows, vector: int, k: int, groups: int = 1) -> _Selection:
    """Each row's `k` best columns; with `groups`, among the equal runs of columns that `allowed` [T, groups] marks."""
    columns = values.shape[-1]
    (block, warps), blocks, kept = _blocking(columns), -(-columns // _MAX_BLOCK), min(k, _MAX_BLOCK)
    shape = {"COLUMNS": columns, "GROUPS": groups, "KEPT": kept, "SLOTS": power_of_two(kept), "BLOCK": block}
    sort_blocks = _sort_blocks.variant(warps, {"values": vector, "stride": vector}, **shape).bind(
        values.device,
        "values allowed best",
        values=values,
        allowed=torch.bool if groups > 1 else None,
        best=_choice_dtype(columns),
        stride=values.row_stride,
    )
    new_best = allocator(values.device, _choice_dtype(columns), blocks * kept)

    def select(tokens: int, values: Tensor, allowed: Tensor | None) -> Tensor:
        best = new_best(tokens)
        sort_blocks(tokens * blocks, values, allowed, best)
        # The keys are distinct, so topk has no ties to leave open.
        return best if blocks == 1 else ~best.topk(k).values & (MAX_EXPERTS - 1)

    return select


def _choose(spec: GateSpec, logits: Rows, bias: Fixed | None, vector: int) -> _Selection:
    """Each token's experts, given the logits and the bias."""
    if bias is None and spec.groups == 1:
        return _best_columns(logits, vector, spec.k)
    device, experts = logits.device, logits.shape[-1]
    (block, warps), multiples = _blocking(experts), dict.fromkeys(("logits", "bias", "ratings", "stride"), vector)
    rate = _rate.variant(warps, multiples, SCORING=spec.scoring, EXPERTS=experts, BLOCK=block).bind(
        device, "logits bias ratings", logits=logits, bias=bias, ratings=torch.float32, stride=logits.row_stride
    )
    new_ratings = allocator(device, torch.float32, experts)
    best_groups = _best_columns(contiguous(device, torch.float32, spec.groups), 1, spec.kept_groups)
    ranked = logits if bias is None else contiguous(device, torch.float32, experts)
    best_experts = _best_columns(ranked, vector, spec.k, spec.groups)

    def select(tokens: int, logits: Tensor, bias: Tensor | None) -> Tensor:
        ratings, allowed = new_ratings(tokens), None
        rate(tokens, logits, bias, ratings)
        if spec.groups > 1:
            group_ratings = ratings.unflatten(1, (spec.groups, -1)).topk(spec.group_top).values.sum(-1)
            kept = best_groups(tokens, group_ratings, None)
            allowed = torch.zeros_like(group_ratings, dtype=torch.bool).scatter_(1, kept.long(), True)
        return best_experts(tokens, logits if bias is None else ratings, allowed)

    return select


def _choice_dtype(columns: int) -> torch.dtype:
    return torch.int32 if columns <= _MAX_BLOCK else torch.int64


def gate_wide(spec: GateSpec, inputs: GateInputs, vector: int) -> GateLaunch:
    logits, experts = inputs.logits, inputs.logits.shape[-1]
    choose, (block, warps) = _choose(spec, logits, inputs.bias, vector), _blocking(experts)
    shape = {"K": spec.k, "SLOTS": min(power_of_two(spec.k), _MAX_SLOTS), "EXPERTS": experts, "BLOCK": block}
    multiples = {"logits": vector, "stride": vector}
    normalize = _normalize.variant(warps, multiples, SCORING=spec.scoring, RENORMALIZE=spec.renormalize, **shape).bind(
        logits.device,
        "count logits mask choice finished weights ids row_idx",
        logits=logits,
        mask=inputs.mask,
        choice=inputs.replay or _choice_dtype(experts),
        finished=inputs.finished,
        **output_dtypes(spec, inputs),
        stride=logits.row_stride,
        scale=spec.scale,
    )

    def launch(
        tokens: int,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        finished: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        row_idx: Tensor | None,
    ) -> None:
        choice = choose(tokens, logits, bias) if replay is None else replay
        normalize(tokens, tokens, logits, mask, choice, finished, weights, ids, row_idx)

    return launch
