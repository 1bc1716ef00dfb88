"""Choosing and launching the gate's kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moeroute.backends.cpu import limits
from moeroute.backends.cpu.launch import FLOAT_CODES, kernel, parts, workspace
from moeroute.backends.layout import dense_index, dense_rows
from moeroute.backends.protocol import GateSpec

# Roughly what waking another thread costs, in logits. A token costs as much as this many more, for its k outputs.
_LOGITS_PER_THREAD = 32_768
_TOKEN_OVERHEAD = 24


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
    logits, stride = dense_rows(logits)
    launch, grain, options = _choose_kernel(spec, experts, logits.dtype, bias is not None, replay is not None)
    if bias is not None:
        bias = bias.float().contiguous()
    if mask is not None:
        mask = mask.contiguous()
    if finished is not None:
        finished = finished.contiguous()
    arguments = (logits, stride, tokens, bias, mask, finished, weights, ids, row_idx, *options)
    if grain:
        launch(-(-tokens // limits.TOKENS_PER_TASK), grain, *arguments)
        return
    if replay is not None:
        replay = dense_index(replay)
    count = min(tokens, parts(tokens * (experts + 16 * spec.k), _LOGITS_PER_THREAD // 2))
    size = (4 * (experts + spec.groups) + 32 * max(spec.k, spec.groups) + 1024) & -limits.LINE
    launch(count, 1, *arguments, replay, 0 if replay is None else replay.itemsize, count, workspace(count, size), size)


@functools.lru_cache(maxsize=1024)
def _choose_kernel(
    spec: GateSpec, experts: int, dtype: torch.dtype, biased: bool, replayed: bool
) -> tuple[Callable[..., None], int, tuple[float, ...]]:
    """The kernel, its grain (0 for the one that takes a row at a time), and the arguments that follow from the options.

    The number of tokens has no say, so that a token's results are the same in every batch.
    """
    k, scoring, renormalize, scale, groups, kept_groups, group_top, weights_dtype = spec
    options = (experts, k, renormalize, scale, groups, kept_groups, group_top, FLOAT_CODES[weights_dtype])
    grouped = groups > 1
    most_experts = limits.LANE_GATE_GROUPED_EXPERTS if grouped else limits.LANE_GATE_EXPERTS
    if replayed or k > limits.LANE_GATE_CHOICES or experts > most_experts or groups > limits.LANE_GATE_GROUPS:
        return kernel("gate_rows", dtype, scoring, biased, grouped), 0, options
    work = limits.TOKENS_PER_TASK * (experts + _TOKEN_OVERHEAD) * (4 if biased else 1)
    width = 1 << (k - 1).bit_length()
    return kernel("gate_lanes", dtype, width, scoring, biased, grouped), max(1, _LOGITS_PER_THREAD // work), options


def gate_backward(spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
    tokens, experts = logits.shape
    count = min(tokens, parts(tokens * (experts + 32 * spec.k), _LOGITS_PER_THREAD))
    size = (8 * (experts + spec.k) + 256) & -limits.LINE
    kernel("gate_backward", logits.dtype, spec.scoring)(
        *(count, 1, *dense_rows(logits), tokens, experts, spec.k, spec.renormalize, spec.scale),
        *(ids.int().contiguous(), grad_weights.contiguous(), FLOAT_CODES[grad_weights.dtype], grad_logits),
        *(count, workspace(count, size), size),
    )
