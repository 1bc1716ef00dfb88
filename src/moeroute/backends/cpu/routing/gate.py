"""Choosing and launching the gate's kernels."""

from typing import Any

from torch import Tensor, float32

from moeroute.backends.cpu import limits
from moeroute.backends.cpu.launch import FLOAT_CODES, Kernel, parts, workspace
from moeroute.backends.protocol import GateBackwardLaunch, GateInputs, GateLaunch, GateSpec
from moeroute.runtime.metadata import Rows, Slots

# Roughly what waking another thread costs, in logits. A token costs as much as this many more, for its k outputs.
_LOGITS_PER_THREAD = 32_768
_TOKEN_OVERHEAD = 24
_EXPERTS_PER_LONE_TOKEN = 192  # One pass of the lanes over this many takes as long as one token does on its own.
_TENSORS = "logits bias mask finished weights ids row_idx"


def gate(spec: GateSpec, inputs: GateInputs) -> GateLaunch:
    logits, bias, _, replay, _, _ = inputs
    k, scoring, renormalize, scale, groups, kept_groups, group_top, weights_dtype = spec
    experts, biased, grouped = logits.shape[-1], bias is not None, groups > 1
    fixed: dict[str, Any] = {
        "stride": logits.row_stride,
        "experts": experts,
        "k": k,
        "renormalize": renormalize,
        "scale": scale,
        "groups": groups,
        "kept_groups": kept_groups,
        "group_top": group_top,
        "bias_code": FLOAT_CODES[float32 if bias is None else bias.dtype],
        "weights_code": FLOAT_CODES[weights_dtype],
    }
    # Both kernels give the same bits. A few tokens would leave most of the lanes of the first one idle.
    most_experts = (
        limits.LANE_GATE_SPILLED_EXPERTS if grouped or biased or logits.itemsize == 4 else limits.LANE_GATE_EXPERTS
    )
    fits_lanes = k <= limits.LANE_GATE_CHOICES and experts <= most_experts and groups <= limits.LANE_GATE_GROUPS
    fewest_tokens = experts * (2 if biased or logits.itemsize == 4 else 1) // _EXPERTS_PER_LONE_TOKEN + 1
    lane_work = (experts + _TOKEN_OVERHEAD) * (4 if biased else 1)
    row_work = 8 * (experts + 16 * k + 256)
    # A key for each expert and group, then what `select` or `few_of_many` needs, and the padding of them all.
    size = (4 * (experts + groups) + max(32 * k, 32 * groups, 2 * experts) + 1024) & -limits.LINE
    new_workspace, by_lanes, by_rows = workspace(size), None, None
    if fits_lanes and replay is None:
        variant = logits.dtype, 1 << (k - 1).bit_length(), scoring, biased, grouped
        by_lanes = Kernel("routing.kernels.gate_lanes", *variant).bind(_TENSORS, "count", **fixed)
    if by_lanes is None or fewest_tokens > 1:
        by_rows = Kernel("routing.kernels.gate_rows", logits.dtype, scoring, biased, grouped).bind(
            f"{_TENSORS} replay workspace",
            "count",
            replay_itemsize=0 if replay is None else replay.itemsize,
            workspace_size=size,
            **fixed,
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
        if by_lanes is not None and tokens >= fewest_tokens:
            threads = parts(tokens * lane_work, _LOGITS_PER_THREAD // 2)
            by_lanes(threads, logits, bias, mask, finished, weights, ids, row_idx, tokens)
        elif by_rows is not None:
            threads = min(tokens, parts(tokens * row_work, _LOGITS_PER_THREAD))
            scratch = new_workspace and new_workspace(threads)
            by_rows(threads, logits, bias, mask, finished, weights, ids, row_idx, replay, scratch, tokens)

    return launch


def gate_backward(spec: GateSpec, grad_weights: Slots, logits: Rows) -> GateBackwardLaunch:
    experts = logits.shape[-1]
    work, method, size = experts + 16 * spec.k, "", (8 * (experts + spec.k) + 256) & -limits.LINE
    if spec.k <= limits.LANE_GATE_CHOICES:
        method, size = "_lanes", limits.LINE * (experts + 15 & -16) if spec.scoring == "softmax" else 0
    new_workspace = workspace(size)
    kernel = Kernel(f"routing.kernels.gate_backward{method}", logits.dtype, spec.scoring).bind(
        "logits ids grad_weights grad_logits workspace",
        "count",
        stride=logits.row_stride,
        experts=experts,
        k=spec.k,
        renormalize=spec.renormalize,
        scale=spec.scale,
        grad_code=FLOAT_CODES[grad_weights.dtype],
        workspace_size=size,
    )

    def launch(tokens: int, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
        threads = parts(tokens * work, _LOGITS_PER_THREAD)
        kernel(threads, logits, ids, grad_weights, grad_logits, new_workspace and new_workspace(threads), tokens)

    return launch
