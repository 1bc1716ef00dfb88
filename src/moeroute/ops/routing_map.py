"""Routing that is given as a [T, E] mask, as Megatron and TransformerEngine give it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend
from moeroute.ops.dispatch import Derivative, operator
from moeroute.ops.gate import Choice
from moeroute.ops.projection import cast
from moeroute.ops.unpermute import TopK
from moeroute.runtime.cache import maker, prepared
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    SLOTS,
    Dtypes,
    check_count,
    check_int,
    check_matrix,
    wrong_shape,
)
from moeroute.runtime.metadata import Maybe, Meta, Rows, Slots

_MAP_TYPES = Dtypes(BOOL.members | INTEGER.members | FLOATING.members, "bool, or of an integer or floating type")


def choice_from_map(routing_map: Tensor, k: int, probs: Tensor | None = None) -> Choice:
    """The weights and int32 ids [T, k] of the experts that `routing_map` [T, E], bool or 0 and 1, gives each token.

    A token's ids rise, and end in -1 if it has fewer than `k`; of more, the first `k` count. The weights are `probs`
    [T, E] at those ids, or a float32 1 without them, and 0 at -1.
    """
    return _prepare_choice((k,), routing_map, probs)


@prepared
def _prepare_choice(options: tuple[int], routing_map: Rows, probs: Rows | None) -> Callable[[Tensor, Maybe], Choice]:
    k = check_int("k", options[0], 1, check_map(routing_map, probs))
    if routing_map.dtype.is_floating_point:
        return lambda routing_map, probs: _prepare_choice(options, cast("routing_map", routing_map, torch.bool), probs)
    read, as_choice = _read_map.prepare(TopK(k), routing_map, probs), maker(Choice)

    def run(routing_map: Tensor, probs: Maybe) -> Choice:
        shape = routing_map.shape
        check_count(SLOTS, shape[0] * k)
        if probs is not None and probs.shape != shape:
            raise wrong_shape("probs", probs, shape)
        return as_choice(read(routing_map, probs))

    return run


def check_map(routing_map: Rows, probs: Rows | None, like: Meta | None = None) -> int:
    """Validate all but that the two have one shape, and return E."""
    _, experts = check_matrix("routing_map", routing_map, _MAP_TYPES, "[T, E]", like)
    if probs is not None:
        check_matrix("probs", probs, FLOATING, "[T, E]", routing_map)
    return check_int("the number of experts", experts, 1, MAX_EXPERTS)


def _save_ids(ctx: Any, tensors: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.width = Width(tensors[0].shape[1])
    ctx.save_for_backward(outputs[1])


def _probs_gradient(ctx: Any, grad: Maybe, _: None) -> tuple[Maybe, ...]:
    return None, None if grad is None else spread(ctx.width, grad, *ctx.saved_tensors)


def map_reader(
    backend: Backend, spec: TopK, routing_map: Rows, probs: Rows | None
) -> Callable[[Tensor, Maybe], tuple[Tensor, Tensor]]:
    launch, dtype = backend.read_map(spec.k, routing_map, probs), torch.float32 if probs is None else probs.dtype
    new_weights, new_ids = (backend.allocator(routing_map.device, kind, spec.k) for kind in (dtype, int32))

    def run(routing_map: Tensor, probs: Maybe) -> tuple[Tensor, Tensor]:
        tokens = routing_map.shape[0]
        weights, ids = new_weights(tokens), new_ids(tokens)
        launch(routing_map, probs, weights, ids)
        return weights, ids

    return run


_read_map = operator("read_map", derivative=Derivative(_save_ids, _probs_gradient))(map_reader)


class Width(NamedTuple):
    experts: int


@operator("read_map_backward")
def spread(backend: Backend, spec: Width, grad_weights: Slots, ids: Slots) -> Callable[[Tensor, Tensor], Tensor]:
    launch = backend.spread(spec.experts, grad_weights)
    new_gradient = backend.allocator(ids.device, grad_weights.dtype, spec.experts)

    def run(grad_weights: Tensor, ids: Tensor) -> Tensor:
        grad_probs = new_gradient(ids.shape[0])
        launch(grad_weights, ids, grad_probs)
        return grad_probs

    return run
