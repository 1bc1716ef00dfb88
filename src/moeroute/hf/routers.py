"""Puts `gate` in the place of a router's own forward."""

from typing import Any

import torch
from torch import Tensor, nn

from moeroute.hf import mixins
from moeroute.hf.formula import PASSED, Formula, Recipe, read_recipe
from moeroute.hf.taps import Given, tap_of
from moeroute.ops.gate import gate
from moeroute.ops.linear import router_logits
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.private import parameter_of


class FusedRouter(mixins.Mixin):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        recipe: Recipe | None = mixins.recipe_of(self)
        given = None if (tap := tap_of(self)) is None else tap.given(self)
        if recipe is None:
            return self._run_own(given, hidden_states, *args, **kwargs)
        formula, float32_logits, float32_weights, flattens, arguments, settings = recipe
        weight_name, logit_bias, bias_name, k, scoring, renormalize, scale, groups, order = formula
        weight, shape = parameter_of(self, weight_name), hidden_states.shape
        as_traced = (
            (len(shape) == 2 or flattens)
            and len(args) + len(kwargs) == arguments
            and shape[-1:] == weight.shape[1:]
            and hidden_states.device == weight.device
            and hidden_states.dtype in FLOATING.members
            and weight.dtype in FLOATING.members
        )
        for name, value in settings:
            if getattr(self, name) != value:
                as_traced = False
        if not as_traced:
            return self._run_own(given, hidden_states, *args, **kwargs)

        tokens = hidden_states if len(shape) == 2 else hidden_states.reshape(-1, shape[-1])
        logits = router_logits(tokens, weight)
        if logit_bias is not None:
            logits = logits + getattr(self, logit_bias)
        if bias_name == PASSED:
            (bias,) = (*args, *kwargs.values())
        else:
            bias = None if bias_name is None else getattr(self, bias_name)
        dtype = torch.float32 if float32_weights else tokens.dtype
        ids = None if given is None else _replayed_ids(given, logits, formula, bias)
        weights, ids = gate(
            logits,
            k,
            scoring=scoring,
            renormalize=renormalize,
            scale=scale,
            bias=bias,
            groups=groups,
            expert_ids=ids,
            dtype=dtype,
        )
        results = (logits if float32_logits else logits.to(tokens.dtype), weights, ids.long())
        return results[order[0]], results[order[1]], results[order[2]]

    def _run_own(self, given: Given | None, /, *args: Any, **kwargs: Any) -> Any:
        if given is not None:
            raise ArgumentError("replay_routing cannot reach a router that has changed since patch: patch again")
        return mixins.own_forward(self, *args, **kwargs)


def _replayed_ids(given: Given, logits: Tensor, formula: Formula, bias: Tensor | None) -> Tensor:
    ids, is_free = given
    if ids.shape[0] != logits.shape[0]:
        raise ArgumentError(f"a router was given {logits.shape[0]} tokens to replay in a pass of {ids.shape[0]}")
    if ids.device != logits.device:
        ids = ids.to(logits.device)
    if is_free is None:
        return ids
    usual = gate(logits.detach(), formula.k, scoring=formula.scoring, bias=bias, groups=formula.groups)
    return usual.expert_ids.where(is_free.to(logits.device), ids)


def _new_fused_router(original: type) -> FusedRouter:
    """Stored models name this."""
    return mixins.new_mixed(FusedRouter, original)


def fuse(router: nn.Module) -> None:
    """Raises `Unrecognised`, and changes nothing, unless the router computes one of `gate`'s formulas."""
    mixins.mix_in(router, FusedRouter, read_recipe(router))
