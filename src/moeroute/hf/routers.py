"""Puts `gate` in the place of a router's own forward."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moeroute.hf.formula import PASSED, Recipe, read_recipe
from moeroute.ops.gate import gate
from moeroute.ops.linear import router_logits
from moeroute.runtime.checks import FLOATING


class FusedRouter(nn.Module):
    """Mixed in ahead of a router's class, which it keeps: transformers finds the auxiliary loss's logits by class."""

    _original_class: type

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        recipe: Recipe | None = getattr(self, "_recipe", None)
        if recipe is None:  # Restored, but another library has kept this method or subclassed this class.
            return _own_forward(self, hidden_states, *args, **kwargs)
        formula, float32_logits, float32_weights, flattens, arguments, settings = recipe
        weight_name, logit_bias, bias_name, k, scoring, renormalize, scale, groups, order = formula
        weight, shape = getattr(self, weight_name), hidden_states.shape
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
            return _own_forward(self, hidden_states, *args, **kwargs)

        tokens = hidden_states if len(shape) == 2 else hidden_states.reshape(-1, shape[-1])
        logits = router_logits(tokens, weight)
        if logit_bias is not None:
            logits = logits + getattr(self, logit_bias)
        if bias_name == PASSED:
            (bias,) = (*args, *kwargs.values())
        else:
            bias = None if bias_name is None else getattr(self, bias_name)
        dtype = torch.float32 if float32_weights else tokens.dtype
        weights, ids = gate(
            logits, k, scoring=scoring, renormalize=renormalize, scale=scale, bias=bias, groups=groups, dtype=dtype
        )
        results = (logits if float32_logits else logits.to(tokens.dtype), weights, ids.long())
        return results[order[0]], results[order[1]], results[order[2]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_fused_router, (self._original_class,), self.__getstate__()  # Pickle cannot name a made class.


def _own_forward(router: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(router, "_original_class", type(router)).forward(router, *args, **kwargs)


@functools.cache
def _fused_class(original: Any) -> Any:
    return type(original.__name__, (FusedRouter, original), {"_original_class": original})


def _new_fused_router(original: type) -> FusedRouter:
    return object.__new__(_fused_class(original))


def fuse(router: Any) -> None:
    """Raises `Unrecognised`, and changes nothing, unless the router computes one of `gate`'s formulas."""
    router._recipe = read_recipe(router)
    if not isinstance(router, FusedRouter):
        router.__class__ = _fused_class(router.__class__)


def restore(router: Any) -> None:
    if isinstance(router, FusedRouter):
        vars(router).pop("_recipe", None)
        if type(router) is _fused_class(router._original_class):  # A parametrization lives in a subclass.
            router.__class__ = router._original_class
