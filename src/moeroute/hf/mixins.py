"""Gives a module another forward pass by putting a class ahead of its own.

A forward set on the instance would refer back to it, so its weights would outlive `del model`.
"""

import functools
from types import MethodType
from typing import Any

from torch import nn

from moeroute.hf import private

RESTORED = {"_recipe": None}
"""The attributes with which a module runs its own forward, whether or not it has a mixin."""


class Mixin(nn.Module):
    """The module keeps its class as a base, and that class's name: transformers and PEFT find modules by both.

    Its `_recipe` is what the new forward needs to know. A module without one has been restored, though another library
    may have kept the method or subclassed the class since.
    """

    _mixin: type
    _original_class: Any
    _original_forward: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_mixed, (self._mixin, self._original_class), self.__getstate__()  # Pickle cannot name a made class.


def new_mixed(mixin: type, original: Any) -> Any:
    return object.__new__(_mixed_class(mixin, original, original.forward))


@functools.cache
def _mixed_class(mixin: Any, original: Any, forward: Any) -> Any:
    members = {"_mixin": mixin, "_original_class": original, "_original_forward": forward}
    return type(original.__name__, (mixin, original), members)


def recipe_of(module: Mixin) -> Any:
    """None if the module must run its own forward: it has been restored, or its class has been given another."""
    kind = type(module)
    return getattr(module, "_recipe", None) if kind._original_class.forward is kind._original_forward else None


def original_class(module: nn.Module) -> Any:
    return module._original_class if isinstance(module, Mixin) else type(module)


def own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return original_class(module).forward(module, *args, **kwargs)


def runs_its_class(module: nn.Module) -> bool:
    """Whether a call ends in the forward of the module's class, directly or by way of accelerate's hook."""
    kept = vars(module).get(private.innermost_forward(module))
    return kept is None or getattr(kept, "__func__", None) is type(module).forward


def mix_in(module: Any, mixin: Any, recipe: Any = ()) -> None:
    module._recipe = recipe
    if not isinstance(module, mixin):
        _change_class(module, _mixed_class(mixin, module.__class__, module.__class__.forward))


def restore(module: nn.Module) -> None:
    if isinstance(module, Mixin):
        vars(module).pop("_recipe", None)
        if "_mixin" in vars(type(module)):  # A parametrization is a subclass.
            _change_class(module, module._original_class)


def _change_class(module: nn.Module, new: Any) -> None:
    kept = private.innermost_forward(module)
    if kept in vars(module) and runs_its_class(module):
        vars(module)[kept] = MethodType(new.forward, module)
    module.__class__ = new
