"""torch_npu's functions that sort tokens by expert ids, and sum their rows again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moeroute.ascend.cann import (
    MAX_WEIGHTED_K,
    check_unpermute,
    check_unpermute_sizes,
    refuse_padding,
)
from moeroute.ascend.options import optional_int
from moeroute.ops.permute import sort_and_scatter, sort_and_scatter_sources
from moeroute.ops.plan import count_ids
from moeroute.ops.unpermute import TopK, sum_rows, sum_rows_with_addends
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    check_counts,
    check_int,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    count_tokens,
    dtype_of,
    wrong_shape,
)
from moeroute.runtime.metadata import Fixed, Maybe, Rows, Slots


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """`tokens` [T, H] sorted by `indices` [T] or [T, k], and each slot's position in that order.

    `num_out_tokens` keeps that many rows if it is positive, and drops that many from the end if it is negative.
    """
    refuse_padding(padded_mode)
    return _prepare_permute((), tokens, indices, num_out_tokens)


@prepared
def _prepare_permute(
    options: tuple[()], tokens: Rows, indices: Slots
) -> Callable[[Tensor, Tensor, int | None], tuple[Tensor, Tensor]]:
    check_matrix("tokens", tokens, None, "[T, H]")
    is_flat = len(check_tensor("indices", indices, INTEGER, tokens)) == 1
    k = 1 if is_flat else check_matrix("indices", indices, None, "[T] or [T, k]")[1]
    scatter = sort_and_scatter.prepare(TopK(k), tokens, indices)

    def run(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
        count = count_tokens("indices", indices, tokens)
        limit = optional_int("num_out_tokens", num_out_tokens, 0, -(2**63), 2**63 - 1)
        return scatter(tokens, indices, count, 0, min(limit, count * k) if limit > 0 else max(count * k + limit, 0))

    return run


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: object = None,
) -> Tensor:
    """Each token's rows times its `probs` [T, k], summed. Without `probs`, k is 1. `restore_shape` is ignored."""
    refuse_padding(padded_mode)
    return _prepare_unpermute((), permuted_tokens, sorted_indices, probs)


@prepared
def _prepare_unpermute(
    options: tuple[()], rows: Rows, index: Slots, probs: Slots | None
) -> Callable[[Tensor, Tensor, Maybe], Tensor]:
    k = 1 if probs is None else check_matrix("probs", probs, FLOATING, "[T, k]")[1]
    check_unpermute(check_int("the second axis of probs", k, 1, MAX_WEIGHTED_K), rows, index, probs, None)
    total = sum_rows.prepare(TopK(k), rows, index, probs, None, None)

    def run(rows: Tensor, index: Tensor, probs: Maybe) -> Tensor:
        tokens, _, _ = check_unpermute_sizes(k, rows, index, probs, None, None)
        return total(rows, index, probs, None, None, tokens, 0, rows.shape[0])

    return run


def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the gate's [N, k] choices by expert.

    Returns the first `min(N, active_num) * k` rows, the position of each `row_idx` value, and the sorted ids.
    """
    return _prepare_init((), x, expert_idx, row_idx, active_num)


@prepared
def _prepare_init(
    options: tuple[()], x: Rows, ids: Slots, row_idx: Slots
) -> Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]:
    check_matrix("x", x, None, "[N, H]")
    _, k = check_matrix("expert_idx", ids, INTEGER, "[N, k]", x)
    check_tensor("row_idx", row_idx, INTEGER, x)
    scatter = sort_and_scatter_sources.prepare(TopK(k), x, ids, row_idx)

    def run(x: Tensor, ids: Tensor, row_idx: Tensor, active_num: int) -> tuple[Tensor, Tensor, Tensor]:
        count = count_tokens("expert_idx", ids, x)
        if row_idx.shape != (count, k):
            raise wrong_shape("row_idx", row_idx, (count, k))
        active = min(count, check_int("active_num", active_num, 0, 2**63 - 1))
        return scatter(x, ids, row_idx, count, 0, active * k)[:3]

    return run


def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """int32 [E]: entry e is the number of ids in 0..e."""
    return count_ids(("sorted_expert_for_source_row", "num_expert", num_expert, True), sorted_expert_for_source_row)


def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    """out[n] = skip1[n] + skip2[n] + the sum over j of scales[n, j] * (rows[i] + bias[expert[n, j]]), in one pass.

    i is entry j*N + n of `expanded_src_to_dst_row` in modes 0 and 1, and n*k + j in modes 2 and 3. Modes 1 and 3 take
    rows [E, C, H]. An i of -1 reads zeros, and an expert outside 0..E-1 adds no bias. `k` applies without `scales`.
    """
    rows, index, ids = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    mode = optional_int("drop_pad_mode", drop_pad_mode, 0, 0, 3)
    if mode % 2:
        if len(check_tensor("expanded_permuted_rows", rows, FLOATING)) != 3:
            raise wrong_shape("expanded_permuted_rows", rows, "ECH", f" in drop_pad_mode {mode}")
        check_readable("expanded_permuted_rows", rows)
        rows = rows.flatten(0, 1)
    return _prepare_finalize((mode, k), rows, index, scales, skip1, skip2, bias, ids)


@prepared
def _prepare_finalize(
    options: tuple[Any, ...],
    rows: Rows,
    index: Slots,
    scales: Slots | None,
    skip1: Slots | None,
    skip2: Slots | None,
    bias: Fixed | None,
    ids: Slots | None,
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe], Tensor]:
    mode, k = options[0], optional_int("k", options[1], 1, 1)
    _, hidden = check_matrix("expanded_permuted_rows", rows, FLOATING, f"[R, H] in drop_pad_mode {mode}")
    check_tensor("expanded_src_to_dst_row", index, INTEGER, rows)
    k = k if scales is None else check_matrix("scales", scales, FLOATING, "[N, k]", rows)[1]
    for name, skip in ("skip1", skip1), ("skip2", skip2):
        if skip is not None:
            check_tensor(name, skip, dtype_of(rows), rows)
    if bias is not None:
        experts, _ = check_matrix("bias", bias, dtype_of(rows), "[E, H]", rows)
        check_shape("bias", bias, None, (experts, hidden), rows)
    if bias is not None or ids is not None:
        check_tensor("export_for_source_row", ids, INTEGER, rows)
    total = sum_rows_with_addends.prepare(
        TopK(k), rows, index, scales, skip1, skip2, bias, None if bias is None else ids
    )

    def run(rows: Tensor, index: Tensor, scales: Maybe, skip1: Maybe, skip2: Maybe, bias: Maybe, ids: Maybe) -> Tensor:
        count, tokens = rows.shape[0], index.numel() // k if scales is None else scales.shape[0]
        check_counts(tokens * k, count)
        for name, tensor, shape in (
            ("expanded_src_to_dst_row", index, (tokens * k,)),
            ("skip1", skip1, (tokens, hidden)),
            ("skip2", skip2, (tokens, hidden)),
            ("export_for_source_row", ids, (tokens, k)),
        ):
            if tensor is not None and tensor.shape != shape:
                raise wrong_shape(name, tensor, shape)
        if mode < 2 and k != 1 and tokens != 1:
            check_readable("expanded_src_to_dst_row", index)
            index = index.view(k, tokens).T.flatten()
        return total(rows, index, scales, skip1, skip2, bias, None if bias is None else ids, tokens, count)

    return run
