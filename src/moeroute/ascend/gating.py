"""torch_npu's gates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.ascend.cann import check_gate_sizes, check_softmax_gate, moe_gating_top_k_softmax
from moeroute.ascend.options import optional_flag, optional_int
from moeroute.backends.protocol import RENORMALIZE_EPSILON
from moeroute.ops.gate import check_extras, check_gate, choose_experts
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    check_int,
    check_matrix,
    check_number,
    check_readable,
    check_shape,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows

_Results = tuple[Tensor, Tensor, Tensor]


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int | None = 1) -> _Results:
    """`moeroute.moe_gating_top_k_softmax`."""
    return moe_gating_top_k_softmax(x, finished, 1 if k is None else k)


def npu_moe_gating_top_k_softmax_v2(
    x: Tensor,
    *,
    k: int | None = 1,
    finished: Tensor | None = None,
    renorm: int | None = 0,
    output_softmax: bool | None = False,
) -> _Results:
    """`y` and `expert_idx` as in the first version, and with `output_softmax` the whole softmax in float32.

    `renorm=1` takes the softmax of the chosen k instead. The third result is then empty, as it is by default.
    """
    return _prepare_softmax((1 if k is None else k, renorm, output_softmax), x, finished)


@prepared
def _prepare_softmax(options: tuple[Any, ...], x: Rows, finished: Flat | None) -> Callable[[Tensor, Maybe], _Results]:
    renormalizes = optional_int("renorm", options[1], 0, 0, 1) == 1
    spec, experts = check_softmax_gate(options[0], renormalizes, x, finished), x.shape[-1]
    has_softmax = optional_flag("output_softmax", options[2]) and not renormalizes
    choose, wide = choose_experts.prepare(spec, x, None, None, None), torch.promote_types(x.dtype, torch.float32)

    def run(x: Tensor, finished: Maybe) -> _Results:
        y, ids = choose(x, None, None, None, check_gate_sizes(spec.k, x, finished))
        if finished is not None:
            check_readable("finished", finished)
            ids = ids.masked_fill(finished.unsqueeze(-1), experts)
        return y, ids, x.softmax(-1, dtype=wide) if has_softmax else x.new_empty(0, dtype=wide)

    return run


def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int | None = 1,
    group_count: int | None = 1,
    group_select_mode: int | None = 0,
    renorm: int | None = 0,
    norm_type: int | None = 0,
    out_flag: bool | None = False,
    routed_scaling_factor: float = 1.0,
    eps: float = RENORMALIZE_EPSILON,
) -> _Results:
    """`y` in x's dtype, `expert_idx`, and with `out_flag` every expert's float32 score, for `x` [N, E].

    `norm_type` 0 is a softmax, renormalised if `renorm` is 1, and 1 a sigmoid that always is. A token keeps `k_group`
    of `group_count` groups, which `group_select_mode` 0 rates by their best expert and 1 by their best two.
    With `input_ids` [N] and `tid2eid` [V, k], token n takes the experts `tid2eid[input_ids[n]]` instead.
    """
    options = (k, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, routed_scaling_factor, eps)
    return _prepare_top_k(options, x, bias, input_ids, tid2eid)


@prepared
def _prepare_top_k(
    options: tuple[Any, ...], x: Rows, bias: Fixed | None
) -> Callable[[Tensor, Maybe, Maybe, Maybe], _Results]:
    k, k_group, group_count, group_select_mode, renorm, norm_type, out_flag, scale, eps = options
    _, experts = check_matrix("x", x, FLOATING, "[N, E]")
    is_sigmoid = optional_int("norm_type", norm_type, 0, 0, 1) == 1
    renormalizes = optional_int("renorm", renorm, 0, 0, 1) == 1 or is_sigmoid
    count = optional_int("group_count", group_count, 1, 1, max(experts, 1))
    keep = optional_int("k_group", k_group, 1, 1, count)
    top = optional_int("group_select_mode", group_select_mode, 0, 0, 1) + 1
    k, scale, eps = check_int("k", k, 1), check_number("routed_scaling_factor", scale), check_number("eps", eps)
    has_scores, wide = optional_flag("out_flag", out_flag), torch.promote_types(x.dtype, torch.float32)
    if experts % count:
        raise invalid("group_count", f"a divisor of the {experts} experts", count)
    has_own_epsilon = renormalizes and eps != RENORMALIZE_EPSILON
    weighing = (False, 1.0, wide) if has_own_epsilon else (renormalizes, scale, x.dtype)
    scoring = (k, "sigmoid" if is_sigmoid else "softmax", *weighing)
    spec = check_gate((*scoring, count, keep, min(top, experts // count)), x, bias, None, None)
    choose, replaying = choose_experts.prepare(spec, x, bias, None, None), check_gate(scoring, x, None, None, None)

    def run(x: Tensor, bias: Maybe, input_ids: Maybe, tid2eid: Maybe) -> _Results:
        tokens = check_gate_sizes(k, x, None)
        if input_ids is None and tid2eid is None:
            y, ids = choose(x, None if bias is None else check_extras(k, x, bias, None, None), None, None, tokens)
        else:
            chosen, is_known = _look_up(x, k, input_ids, tid2eid)
            y, ids = choose_experts(replaying, x, None, is_known, chosen, tokens)
        if has_own_epsilon:
            y = (y * (scale / (y.sum(-1, keepdim=True) + eps))).to(x.dtype)
        if not has_scores:
            return y, ids, x.new_empty(0, dtype=wide)
        return y, ids, x.to(wide).sigmoid() if is_sigmoid else x.softmax(-1, dtype=wide)

    return run


def _look_up(x: Tensor, k: int, input_ids: Any, tid2eid: Any) -> tuple[Tensor, Tensor]:
    """Each token's experts, and whether the table has a row for it."""
    check_shape("input_ids", input_ids, INTEGER, x.shape[:1], x)
    vocabulary, width = check_matrix("tid2eid", tid2eid, INTEGER, "[V, k]", x)
    if width != k or vocabulary == 0:
        raise wrong_shape("tid2eid", tid2eid, ("V", k), " and not empty")
    check_readable("input_ids", input_ids)
    check_readable("tid2eid", tid2eid)
    input_ids = input_ids.long()
    nearest = input_ids.clamp(0, vocabulary - 1)
    return tid2eid.index_select(0, nearest), nearest == input_ids
