"""torch_npu's permute and unpermute for a [T, E] routing map, which follow Megatron's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.ascend.options import optional_flag
from moeroute.backends.protocol import PlanSpec
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.permute import scatter_rows
from moeroute.ops.plan import sort_by_expert
from moeroute.ops.projection import cast
from moeroute.ops.routing_map import check_map, choice_from_map, fill_experts
from moeroute.ops.unpermute import TopK, sum_by_owner, sum_rows
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    MAX_INDEX,
    check_count,
    check_counts,
    check_int,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid


def npu_moe_token_permute_with_routing_map(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool | None = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The rows of `tokens` [T, H] by expert and then token, each row's share of `probs` [T, E], and `sorted_indices`.

    Every token has k = `num_out_tokens` / T experts in `routing_map` [T, E], and `sorted_indices[t*k + j]` is the row
    of its j-th lowest. With `drop_and_pad` every expert has `num_out_tokens` // E rows instead, for its own tokens and
    then the others, and `sorted_indices` gives each row's token.
    """
    count, _ = check_matrix("tokens", tokens, None, "[T, H]")
    experts = check_map(routing_map, probs)
    check_shape("routing_map", routing_map, None, (count, experts), tokens)
    if optional_flag("drop_and_pad", drop_and_pad):
        if probs is not None:
            check_shape("probs", probs, None, (count, experts), tokens)
        capacity = check_int("num_out_tokens", num_out_tokens, 0, (count + 1) * experts - 1) // experts
        check_count("the size of routing_map", count * experts)
        if routing_map.is_floating_point():
            routing_map = cast("routing_map", routing_map, torch.bool)
        (slot_to_row, row_to_slot), k, weights = fill_experts(NO_OPTIONS, routing_map, capacity), experts, probs
        sorted_indices = row_to_slot // experts
    else:
        k = (
            _most_choices(routing_map)
            if num_out_tokens is None
            else _choices("num_out_tokens", num_out_tokens, count, experts)
        )
        weights, ids = choice_from_map(routing_map, k, probs)
        slot_to_row, row_to_slot, _, _ = sort_by_expert(PlanSpec(0, experts), ids, MAX_INDEX)
        sorted_indices = slot_to_row.view(-1)
    size = row_to_slot.shape[0]
    rows = scatter_rows(TopK(k), tokens, slot_to_row, row_to_slot, None, None, count, 0, size)
    if probs is None or weights is None:
        return rows, None, sorted_indices
    check_readable("probs", probs)
    row_probs = scatter_rows(
        TopK(1), weights.reshape(-1, 1), slot_to_row.view(-1), row_to_slot, None, None, count * k, 0, size
    )
    return rows, row_probs.view(-1), sorted_indices


def _most_choices(routing_map: Tensor) -> int:
    """This waits for the device."""
    if torch.compiler.is_compiling() or routing_map.is_meta:
        raise invalid("num_out_tokens", "given where routing_map cannot be read, as under torch.compile", None)
    check_readable("routing_map", routing_map)
    return max(int(routing_map.bool().sum(1).max()), 1) if routing_map.shape[0] else 1


def _choices(name: str, slots: Any, tokens: int, most: int) -> int:
    """Return k."""
    slots = check_int(name, slots, tokens, tokens * most)
    if tokens != 0 and slots % tokens:
        raise invalid(name, f"a multiple of the {tokens} tokens", slots)
    return 1 if tokens == 0 else slots // tokens


def npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool | None = False,
) -> Tensor:
    """Sum each token's rows, times its `probs` [T, E] at their experts, into `restore_shape`, which is (T, H).

    `sorted_indices` is what the permute gave for the same `drop_and_pad`. Without that, `probs` need `routing_map`.
    """
    rows, index = permuted_tokens, sorted_indices
    size, hidden = check_matrix("permuted_tokens", rows, FLOATING, "[R, H]")
    if len(check_tensor("sorted_indices", index, INTEGER, rows)) != 1:
        raise wrong_shape("sorted_indices", index, ("R",))
    if not isinstance(restore_shape, (list, tuple)) or len(restore_shape) != 2 or restore_shape[1] != hidden:
        raise invalid("restore_shape", f"(T, {hidden})", repr(restore_shape))
    tokens, slots, experts = (
        check_int("the first of restore_shape", restore_shape[0], 0, 2**63 - 1),
        index.shape[0],
        MAX_EXPERTS,
    )
    check_counts(slots, size)
    if probs is not None:
        _, experts = check_matrix("probs", probs, FLOATING, "[T, E]", rows)
        if probs.shape[0] != tokens or experts == 0:
            raise wrong_shape("probs", probs, (tokens, "E"), " to match restore_shape")
    if optional_flag("drop_and_pad", drop_and_pad):
        if slots != size:
            raise wrong_shape("sorted_indices", index, (size,), " to match the rows")
        check_count("the number of tokens", tokens)
        return sum_by_owner(NO_OPTIONS, rows, index, None if probs is None else _probs_by_row(probs, index), tokens)
    k, weights = _choices("the length of sorted_indices", slots, tokens, experts), None
    if probs is not None:
        weights, _ = choice_from_map(routing_map, k, probs)  # type: ignore[arg-type]  # It refuses None.
    return sum_rows(TopK(k), rows, index, weights, None, None, tokens, 0, size)


def _probs_by_row(probs: Tensor, owners: Tensor) -> Tensor:
    """[E*C, 1]. The sum skips a row whose token is out of range, so any weight will do for it."""
    (tokens, experts), size = probs.shape, owners.shape[0]
    if size % experts or size > tokens * experts:
        raise invalid("permuted_tokens", f"up to {tokens} rows for each of the {experts} experts", f"{size} rows")
    check_readable("probs", probs)
    nearest = cast("sorted_indices", owners, torch.int64).clamp(0, tokens - 1)
    return probs.T.gather(1, nearest.view(experts, size // experts)).view(-1, 1)
