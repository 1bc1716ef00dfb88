"""torch_npu's second `init_routing`: a plan for a range of experts, its rows, and their rounding to 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moeroute.ascend.options import optional_flag, optional_int, refuse_unserved
from moeroute.backends.protocol import PlanSpec
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.permute import scatter_rows
from moeroute.ops.plan import check_plan_sizes, count_ids, sort_by_expert, sort_slots
from moeroute.ops.projection import cast
from moeroute.ops.to_int8 import to_int8
from moeroute.ops.unpermute import TopK
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    MAX_INDEX,
    check_int,
    check_matrix,
    check_readable,
    check_tensor,
    count_tokens,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Flat, Maybe, Rows, Slots

_Results = tuple[Tensor, Tensor, Tensor, Tensor]
_COPY, _STATIC, _DYNAMIC = -1, 0, 1  # quant_mode
_RUNNING, _PLAIN, _PAIRS = 0, 1, 2  # expert_tokens_num_type


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int | None = -1,
    expert_capacity: int | None = -1,
    expert_num: int | None = -1,
    drop_pad_mode: int | None = 0,
    expert_tokens_num_type: int | None = 0,
    expert_tokens_num_flag: bool | None = False,
    quant_mode: int | None = -1,
    active_expert_range: Sequence[int] | None = (),
    row_idx_type: int | None = 0,
    x_dtype: None = None,
) -> _Results:
    """Sort the slots of `expert_idx` [T, k] and copy `x` [T, H] to them. Gives rows, row_idx, counts and row_scale.

    Args:
        active_expert_range: (start, end) of the ids whose slots are live, all by default. Other rows are 0 and last.
        active_num: if positive, the most rows to give.
        row_idx_type: 0 gives each slot's row, or -1. 1 gives each row's slot, and then the other slots.
        expert_tokens_num_type: with `expert_tokens_num_flag`, 0 gives running totals of the range's experts, 1 their
            counts, and 2 the (id, count) of those that have any.
        drop_pad_mode: 1 gives rows [expert_num, expert_capacity, H], of each expert's earliest slots.
        quant_mode: -1 copies, and `scale` [T] follows its token. 0 gives int8 `x * scale + offset`. 1 gives int8
            `x * scale / row_scale`, where `scale` is [1, H] or has a row for each expert, and row_scale = max / 127.
    """
    refuse_unserved(x_dtype=x_dtype)
    bounds = () if active_expert_range is None else active_expert_range
    if not isinstance(bounds, (list, tuple)) or len(bounds) not in (0, 2):
        raise invalid("active_expert_range", "a pair (start, end) or empty", repr(bounds))
    modes = (drop_pad_mode, expert_tokens_num_type, expert_tokens_num_flag, quant_mode, row_idx_type)
    return _prepare((*modes, expert_num, *bounds), x, expert_idx, scale, offset, active_num, expert_capacity)


@prepared
def _prepare(
    options: tuple[Any, ...], x: Rows, ids: Slots, scale: Flat | None, offset: Flat | None
) -> Callable[[Tensor, Tensor, Maybe, Maybe, int | None, int | None], _Results]:
    pads = optional_int("drop_pad_mode", options[0], 0, 0, 1) == 1
    count_type = optional_int("expert_tokens_num_type", options[1], _RUNNING, _RUNNING, _PAIRS)
    has_counts = optional_flag("expert_tokens_num_flag", options[2])
    quant_mode = optional_int("quant_mode", options[3], _COPY, _COPY, _DYNAMIC)
    lists_slots = optional_int("row_idx_type", options[4], 0, 0, 1) == 1
    experts = optional_int("expert_num", options[5], -1, -1, MAX_EXPERTS)
    spec = _plan_spec(experts, options[6:], pads)
    if pads and lists_slots:
        raise invalid("row_idx_type", "0 in drop_pad_mode 1", 1)
    if has_counts and (spec is None or (count_type == _PAIRS and experts <= 0)):
        raise invalid("expert_num", "given with expert_tokens_num_flag", experts)
    _, hidden = check_matrix("x", x, None if quant_mode == _COPY else FLOATING, "[T, H]")
    _, k = check_matrix("expert_idx", ids, INTEGER, "[T, k]", x)
    _check_factors(quant_mode, x, scale, offset)
    sort = None if spec is None else sort_by_expert.prepare(spec, ids)
    first, local = (0, 1) if spec is None else spec[:2]
    wide = torch.float64 if x.dtype is torch.float64 else torch.float32

    def run(x: Tensor, ids: Tensor, scale: Any, offset: Maybe, active_num: int | None, capacity: Any) -> _Results:
        tokens = count_tokens("expert_idx", ids, x)
        _check_factor_sizes(quant_mode, tokens, local, hidden, scale, offset)
        most = optional_int("active_num", active_num, -1, -1, 2**63 - 1)
        if spec is None or sort is None:
            slot_to_row, row_to_slot = _sort_without_bound(ids)
        else:
            capacity = check_plan_sizes(spec, 0, check_int("expert_capacity", capacity, 0)) if pads else MAX_INDEX
            slot_to_row, row_to_slot, kept, ends = sort(ids, capacity)
        count = min(most, row_to_slot.shape[0]) if most > 0 and not pads else row_to_slot.shape[0]

        def permute(values: Tensor) -> Tensor:
            return scatter_rows(TopK(k), values, slot_to_row, row_to_slot, None, None, tokens, 0, count)

        row_scale: Maybe
        if quant_mode == _DYNAMIC and scale is not None and scale.shape[0] > 1:
            row = torch.arange(count, dtype=torch.int32, device=x.device)
            expert = torch.searchsorted(ends[:-1], row, right=True, out_int32=True)
            rows, row_scale = to_int8(NO_OPTIONS, permute(x), cast("scale", scale, wide), expert)
        elif quant_mode == _COPY:
            check_readable("scale", scale)
            rows, row_scale = permute(x), None if scale is None else permute(scale.unsqueeze(1))
        else:  # Each token is rounded once, rather than once for each of its rows.
            values, token_scale = _round(quant_mode, wide, x, scale, offset)
            rows, row_scale = permute(values), None if token_scale is None else permute(token_scale)

        if not has_counts:
            counts = ids.new_empty(0, dtype=torch.int64)
        elif pads:
            counts = count_ids(("expert_idx", "expert_num", experts, count_type == _RUNNING), ids).long()
        else:
            counts = (ends if count_type == _RUNNING else kept).long()
        return (
            rows.view(experts, capacity, hidden) if pads else rows,
            _slots_by_id(ids, first) if lists_slots else slot_to_row.view(-1),
            _as_pairs(counts, first, experts) if has_counts and count_type == _PAIRS else counts,
            x.new_empty(0, dtype=wide) if row_scale is None else row_scale.view(-1),
        )

    return run


def _plan_spec(experts: int, bounds: Sequence[Any], pads: bool) -> PlanSpec | None:
    """None where nothing bounds the ids."""
    if pads and experts <= 0:
        raise invalid("expert_num", "given in drop_pad_mode 1", experts)
    if not bounds:
        return PlanSpec(0, experts, pads, 1, pads) if experts > 0 else None
    limit = experts if experts > 0 else MAX_EXPERTS
    start = check_int("the start of active_expert_range", bounds[0], 0, limit)
    end = check_int("the end of active_expert_range", bounds[1], start, limit)
    if pads and end - start != experts:
        raise invalid("active_expert_range", "all the experts in drop_pad_mode 1", [start, end])
    return PlanSpec(start, end - start, pads, 1, pads)


def _check_factors(quant_mode: int, x: Rows, scale: Flat | None, offset: Flat | None) -> None:
    if scale is not None or quant_mode == _STATIC:
        check_tensor("scale", scale, FLOATING, x)
    if offset is not None:
        check_tensor("offset", offset, FLOATING, x)
        if quant_mode != _STATIC:
            raise invalid("offset", "None unless quant_mode is 0", "a tensor")
    if quant_mode == _DYNAMIC and x.shape[1] == 0:
        raise invalid("x", "of one column or more in quant_mode 1", list(x.shape))


def _check_factor_sizes(quant_mode: int, tokens: int, experts: int, hidden: int, scale: Maybe, offset: Maybe) -> None:
    if scale is None:
        return
    shape = (tokens,) if quant_mode == _COPY else (1,) if quant_mode == _STATIC else (1, hidden)
    if scale.shape != shape and not (quant_mode == _DYNAMIC and experts > 1 and scale.shape == (experts, hidden)):
        other = ", or have a row for each expert of the range," * (quant_mode == _DYNAMIC)
        raise wrong_shape("scale", scale, shape, f"{other} in quant_mode {quant_mode}")
    if offset is not None and offset.shape != shape:
        raise wrong_shape("offset", offset, shape)


def _sort_without_bound(ids: Tensor) -> tuple[Tensor, Tensor]:
    """A plan's two tables, in which only negative ids are skipped."""
    slot_to_row, row_to_slot = sort_slots(NO_OPTIONS, ids)
    is_skipped = ids.long().flatten() < 0
    is_vacant = is_skipped.index_select(0, row_to_slot)
    return slot_to_row.masked_fill(is_skipped, -1), row_to_slot.masked_fill(is_vacant, -1)


def _slots_by_id(ids: Tensor, first: int) -> Tensor:
    """Ids below `first` tie for last place, as negative ones do."""
    return sort_slots(NO_OPTIONS, functional.threshold(ids.long(), first - 1, -1) if first else ids)[1]


def _as_pairs(counts: Tensor, first: int, experts: int) -> Tensor:
    """[experts, 2]: the id and count of each expert that has any, then zeros."""
    is_empty, order = (counts == 0).sort(stable=True)
    pairs = torch.stack([(order + first).masked_fill(is_empty, 0), counts.index_select(0, order)], 1)
    return functional.pad(pairs, (0, 0, 0, experts - counts.shape[0]))


def _round(quant_mode: int, wide: torch.dtype, x: Tensor, scale: Maybe, offset: Maybe) -> tuple[Tensor, Maybe]:
    """The int8 tokens, and any scales [T, 1] that they have."""
    if quant_mode == _DYNAMIC:
        return to_int8(NO_OPTIONS, x, cast("scale", scale, wide), None)
    scaled = cast("x", x, wide) * cast("scale", scale, wide)
    if offset is not None:
        scaled += cast("offset", offset, wide)
    return scaled.detach().round_().clamp_(-128, 127).to(torch.int8), None
