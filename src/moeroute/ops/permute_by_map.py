"""Megatron's permute and unpermute, which take a [T, E] routing map in the place of a plan."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend, PlanSpec, UnpermuteBackwardSpec
from moeroute.ops.dispatch import Derivative, NoOptions, operator
from moeroute.ops.permute import tokens_gradient
from moeroute.ops.plan import slot_planner
from moeroute.ops.routing_map import Width, map_reader, spread
from moeroute.ops.unpermute import TopK, both_gradients, sum_rows, unpermute_backward
from moeroute.runtime.checks import MAX_INDEX, check_readable
from moeroute.runtime.metadata import Maybe, Rows, Slots, contiguous

_Permuted = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class MapSpec(NamedTuple):
    k: int
    pads: bool  # Then k is E: every cell is a slot, and an expert's spare rows go to tokens that did not choose it.


def _save_tables(ctx: Any, tensors: Sequence[Any], outputs: _Permuted) -> None:
    ctx.set_materialize_grads(False)
    ctx.width = Width(tensors[1].shape[1])
    ctx.save_for_backward(outputs[2], outputs[4])


def _permute_backward(ctx: Any, grad_rows: Maybe, grad_row_probs: Maybe, *_: None) -> tuple[Maybe, ...]:
    (slot_to_row, ids), (k, pads), (rows,) = ctx.saved_tensors, ctx.spec, ctx.sizes
    count, grad_tokens, grad_probs = slot_to_row.shape[0], None, None
    if ctx.needs_input_grad[0] and grad_rows is not None:
        grad_tokens = tokens_gradient(TopK(k), grad_rows, slot_to_row, count, 0, rows)
    if ctx.needs_input_grad[2] and grad_row_probs is not None:
        grad_weights = tokens_gradient(TopK(1), grad_row_probs, slot_to_row.view(-1), count * k, 0, rows).view(count, k)
        grad_probs = grad_weights if pads else spread(ctx.width, grad_weights, ids)
    return grad_tokens, None, grad_probs


@operator("permute_by_map", ["rows"], Derivative(_save_tables, _permute_backward))
def permute_by_map(
    backend: Backend, spec: MapSpec, tokens: Rows, routing_map: Rows, probs: Slots | None
) -> Callable[[Tensor, Tensor, Maybe, int], _Permuted]:
    """The rows, their probs [R, 1], a plan's two tables, and the ids [T, k]. What there is none of is empty."""
    (k, pads), device, experts = spec, tokens.device, routing_map.shape[1]
    slots, flat = contiguous(device, int32, k), contiguous(device, int32)
    dtype = torch.float32 if probs is None else probs.dtype
    if pads:
        fill = backend.fill_experts(routing_map)
    else:
        read, make_plan = (
            map_reader(backend, TopK(k), routing_map, probs),
            slot_planner(backend, PlanSpec(0, experts), slots),
        )
    scatter = backend.permute(k, tokens, slots, flat, None)
    scatter_probs = None if probs is None else backend.permute(1, contiguous(device, dtype, 1), flat, flat, None)
    new_rows, new_probs = backend.allocator(device, tokens.dtype, tokens.shape[1]), backend.allocator(device, dtype, 1)
    new_slots, new_flat = backend.allocator(device, int32, k), backend.allocator(device, int32)

    def run(tokens: Tensor, routing_map: Tensor, probs: Any, rows: int) -> _Permuted:
        count = tokens.shape[0]
        if pads:
            slot_to_row, row_to_slot, weights, ids = new_slots(count), new_flat(rows), probs, new_slots(0)
            fill(rows // experts, routing_map, slot_to_row, row_to_slot)
        else:
            weights, ids = read(routing_map, probs)
            slot_to_row, row_to_slot, _, _ = make_plan(ids, MAX_INDEX)
        out, row_probs = new_rows(rows), new_probs(0 if probs is None else rows)
        scatter(count, 0, rows, tokens, slot_to_row, row_to_slot, None, out)
        if scatter_probs is not None:
            if pads:
                check_readable("probs", probs)
            scatter_probs(count * k, 0, rows, weights.view(-1, 1), slot_to_row, row_to_slot, None, row_probs)
        return out, row_probs, slot_to_row, row_to_slot, ids

    return run


def _save_terms(ctx: Any, tensors: Sequence[Maybe], outputs: Sequence[Tensor]) -> None:
    (rows, owners, probs), (_, weights, places), for_probs = tensors, outputs, ctx.needs_input_grad[2]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(owners, None if probs is None else weights, *(rows, places) if for_probs else (None, None))


def _unpermute_backward(ctx: Any, grad: Maybe, grad_weights: Maybe, _: None) -> tuple[Maybe, ...]:
    """The weights have a gradient of their own only in a second derivative."""
    (owners, weights, rows, places), (tokens,), grad_rows = ctx.saved_tensors, ctx.sizes, None
    window = owners.shape[0], 0, tokens
    if grad is not None and ctx.needs_input_grad[0]:
        grad_rows = sum_rows(TopK(1), grad, owners, weights, None, None, *window)
    if grad is not None and rows is not None:
        spec = UnpermuteBackwardSpec(1, False, weights.dtype)
        dots = unpermute_backward(spec, rows, grad, owners, None, None, *window, tokens)[1]
        grad_weights = dots if grad_weights is None else dots + grad_weights
    if grad_weights is None or places is None:
        return (grad_rows,)
    terms = grad_weights.reshape(places.shape).T
    return grad_rows, None, terms.new_zeros(tokens, places.shape[0]).scatter_add_(0, places.T, terms)


@operator("unpermute_padded", ["tokens"], Derivative(_save_terms, _unpermute_backward))
def unpermute_padded(
    backend: Backend, spec: NoOptions, rows: Rows, owners: Slots, probs: Rows | None
) -> Callable[[Tensor, Tensor, Maybe, int], tuple[Tensor, Tensor, Tensor]]:
    """out[t] = the sum of probs[t, e] * rows[r], over the rows r of each expert e whose owner is t.

    That is the rows' gradient of an unpermute with k = 1, and so has its kernel. For backward it also gives each row's
    weight [R, 1] and the token that this was read at [E, C], which are empty without `probs`.
    """
    device, experts = rows.device, 0 if probs is None else probs.shape[1]
    weights = None if probs is None else contiguous(device, probs.dtype, 1)
    total = both_gradients(backend, UnpermuteBackwardSpec(1, True, None), rows, None, owners, weights, None)
    new_places = backend.allocator(device, int32)

    def run(rows: Tensor, owners: Tensor, probs: Maybe, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        count = rows.shape[0]
        if probs is None:
            return *total(rows, None, owners, None, None, count, 0, tokens, tokens), new_places(0)
        check_readable("sorted_indices", owners)
        check_readable("probs", probs)
        # A row whose token is out of range is skipped, so any token's weight will do for it.
        places = owners.view(experts, count // experts).clamp(0, tokens - 1)
        weights = probs.T.gather(1, places).view(count, 1)
        return total(rows, None, owners, weights, None, count, 0, tokens, tokens)[0], weights, places

    return run
