"""torch_npu's permute and unpermute for a [T, E] routing map, which follow Megatron's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.ascend.options import optional_flag
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.permute_by_map import MapSpec, permute_by_map, unpermute_padded
from moeroute.ops.projection import cast
from moeroute.ops.routing_map import check_map, choice_from_map
from moeroute.ops.unpermute import TopK, sum_rows
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    SLOTS,
    check_count,
    check_counts,
    check_int,
    check_matrix,
    check_readable,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Maybe, Rows, Slots

_Permuted = tuple[Tensor, Maybe, Tensor]


def npu_moe_token_permute_with_routing_map(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool | None = False,
) -> _Permuted:
    """The rows of `tokens` [T, H] by expert and then token, each row's share of `probs` [T, E], and `sorted_indices`.

    Every token has k = `num_out_tokens` / T experts in `routing_map` [T, E], and `sorted_indices[t*k + j]` is the row
    of its j-th lowest. With `drop_and_pad` every expert has `num_out_tokens` // E rows instead, for its own tokens and
    then the others, and `sorted_indices` gives each row's token.
    """
    if optional_flag("drop_and_pad", drop_and_pad):
        return _prepare_permute((None,), tokens, routing_map, probs, num_out_tokens)
    count, experts = check_matrix("routing_map", routing_map, None, "[T, E]")
    if num_out_tokens is None:
        k = _most_choices(routing_map)
    else:
        k = _choices("num_out_tokens", num_out_tokens, count, experts)
    return _prepare_permute((k,), tokens, routing_map, probs, None)


@prepared
def _prepare_permute(
    options: tuple[int | None], tokens: Rows, routing_map: Rows, probs: Rows | None
) -> Callable[[Tensor, Tensor, Maybe, int | None], _Permuted]:
    """The option is k, or None to drop and pad."""
    check_matrix("tokens", tokens, None, "[T, H]")
    experts = check_map(routing_map, probs, tokens)
    if routing_map.dtype.is_floating_point:
        return lambda tokens, routing_map, probs, size: _prepare_permute(
            options, tokens, cast("routing_map", routing_map, torch.bool), probs, size
        )
    k, pads = spec = MapSpec(experts, True) if options[0] is None else MapSpec(options[0], False)
    permute = permute_by_map.prepare(spec, tokens, routing_map, probs)

    def run(tokens: Tensor, routing_map: Tensor, probs: Maybe, size: int | None) -> _Permuted:
        count = tokens.shape[0]
        for name, tensor in ("routing_map", routing_map), ("probs", probs):
            if tensor is not None and tensor.shape != (count, experts):
                raise wrong_shape(name, tensor, (count, experts))
        check_count("the size of routing_map" if pads else SLOTS, count * k)
        size = check_int("num_out_tokens", size, 0, count * k + k - 1) // k * k if pads else count * k
        rows, row_probs, slot_to_row, row_to_slot, _ = permute(tokens, routing_map, probs, size)
        return rows, None if probs is None else row_probs.view(-1), row_to_slot // k if pads else slot_to_row.view(-1)

    return run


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
    if not isinstance(restore_shape, (list, tuple)) or len(restore_shape) != 2:
        raise invalid("restore_shape", "a pair (T, H)", repr(restore_shape))
    return _prepare_unpermute((drop_and_pad,), permuted_tokens, sorted_indices, probs, routing_map, *restore_shape)


@prepared
def _prepare_unpermute(
    options: tuple[bool | None], rows: Rows, index: Slots, probs: Rows | None
) -> Callable[..., Tensor]:
    _, hidden = check_matrix("permuted_tokens", rows, FLOATING, "[R, H]")
    if len(check_tensor("sorted_indices", index, INTEGER, rows)) != 1:
        raise wrong_shape("sorted_indices", index, ("R",))
    experts = MAX_EXPERTS if probs is None else check_matrix("probs", probs, FLOATING, "[T, E]", rows)[1]
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    pads = optional_flag("drop_and_pad", options[0])
    sum_padded = unpermute_padded.prepare(NO_OPTIONS, rows, index, probs) if pads else None

    def run(rows: Tensor, index: Tensor, probs: Maybe, routing_map: Any, tokens: int, width: int) -> Tensor:
        size, slots = rows.shape[0], index.shape[0]
        check_counts(slots, size)
        tokens = check_int("the first of restore_shape", tokens, 0, 2**63 - 1)
        check_count("the first of restore_shape", tokens)
        if width != hidden:
            raise invalid("restore_shape", f"(T, {hidden})", (tokens, width))
        if probs is not None and probs.shape[0] != tokens:
            raise wrong_shape("probs", probs, (tokens, experts), " to match restore_shape")
        if sum_padded is None:
            k = _choices("the length of sorted_indices", slots, tokens, experts)
            weights = None if probs is None else choice_from_map(routing_map, k, probs).weights
            return sum_rows(TopK(k), rows, index, weights, None, None, tokens, 0, size)
        if slots != size:
            raise wrong_shape("sorted_indices", index, (size,), " to match the rows")
        if probs is not None and (size % experts or size > tokens * experts):
            raise invalid("permuted_tokens", f"up to {tokens} rows for each of the {experts} experts", f"{size} rows")
        return sum_padded(rows, index, probs, tokens)[0]

    return run
