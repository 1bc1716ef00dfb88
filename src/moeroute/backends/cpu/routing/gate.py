"""Choosing and launching the gate's kernels."""

from torch import Tensor

from moeroute.backends.cpu import limits
from moeroute.backends.cpu.launch import FLOAT_CODES, kernel, parts, workspace
from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import GateSpec

# Roughly what waking another thread costs, in logits. A token costs as much as this many more, for its k outputs.
_LOGITS_PER_THREAD = 32_768
_TOKEN_OVERHEAD = 24
_EXPERTS_PER_LONE_TOKEN = 192  # One pass of the lanes over this many takes as long as one token does on its own.


def gate(
    spec: GateSpec,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    finished: Tensor | None = None,
    row_idx: Tensor | None = None,
) -> None:
    tokens, experts = logits.shape
    k, scoring, renormalize, scale, groups, kept_groups, group_top, weights_dtype = spec
    biased, grouped = bias is not None, groups > 1
    arguments = (
        *(*dense_rows(logits), tokens, None if bias is None else bias.float().contiguous()),
        *(dense(mask), dense(finished), weights, ids, row_idx),
        *(experts, k, renormalize, scale, groups, kept_groups, group_top, FLOAT_CODES[weights_dtype]),
    )
    # Both kernels give the same bits. A few tokens would leave most of the lanes of the first one idle.
    most_experts = limits.LANE_GATE_GROUPED_EXPERTS if grouped else limits.LANE_GATE_EXPERTS
    fits_lanes = k <= limits.LANE_GATE_CHOICES and experts <= most_experts and groups <= limits.LANE_GATE_GROUPS
    fewest_tokens = experts * (2 if biased or logits.itemsize == 4 else 1) // _EXPERTS_PER_LONE_TOKEN + 1
    by_lanes = by_rows = None
    if fits_lanes and replay is None:
        by_lanes = kernel(
            "routing.kernels.gate_lanes", logits.dtype, 1 << (k - 1).bit_length(), scoring, biased, grouped
        )
    if by_lanes is None or fewest_tokens > 1:  # Whether or not this batch needs it, so that no later one has to wait.
        by_rows = kernel("routing.kernels.gate_rows", logits.dtype, scoring, biased, grouped)

    if by_lanes is not None and (by_rows is None or tokens >= fewest_tokens):
        work = limits.TOKENS_PER_TASK * (experts + _TOKEN_OVERHEAD) * (4 if biased else 1)
        by_lanes(-(-tokens // limits.TOKENS_PER_TASK), max(1, _LOGITS_PER_THREAD // work), *arguments)
    elif by_rows is not None:
        replay = None if replay is None else dense_index(replay)
        count = min(tokens, parts(tokens * (experts + 16 * k + 256), _LOGITS_PER_THREAD // 8))
        size = (4 * (experts + groups) + 32 * max(k, groups) + 1024) & -limits.LINE
        itemsize = 0 if replay is None else replay.itemsize
        by_rows(count, 1, *arguments, replay, itemsize, count, workspace(count, size), size)


def gate_backward(spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
    tokens, experts = logits.shape
    count = min(tokens, parts(tokens * (experts + 32 * spec.k), _LOGITS_PER_THREAD))
    size = (8 * (experts + spec.k) + 256) & -limits.LINE
    kernel("routing.kernels.gate_backward", logits.dtype, spec.scoring)(
        *(count, 1, *dense_rows(logits), tokens, experts, spec.k, spec.renormalize, spec.scale),
        *(ids.int().contiguous(), grad_weights.contiguous(), FLOAT_CODES[grad_weights.dtype], grad_logits),
        *(count, workspace(count, size), size),
    )
