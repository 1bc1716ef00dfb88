"""Switching a whole model to moeroute and back."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from moeroute.hf import private, routers
from moeroute.hf.experts import NAME
from moeroute.hf.tracing import Unrecognised
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError, invalid
from moeroute.runtime.private import WRAPPED_MODULES

_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_WRAPPED = re.compile(rf"(\.(base_layer|{'|'.join(WRAPPED_MODULES)}))+$")  # The first is PEFT's.
_PREVIOUS = "_experts_implementation_before_moeroute"  # On modules, since a config's attributes are saved.


@dataclass
class Report:
    """What `patch` did, by module name."""

    experts: list[str] = field(default_factory=list)
    """The experts modules that now run on moeroute."""
    patched: list[str] = field(default_factory=list)
    """The routers that were replaced."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The routers that keep their own code, and why."""

    def __str__(self) -> str:
        routers = len(self.patched) + len(self.skipped)
        lines = [f"moeroute runs {len(self.experts)} experts modules and {len(self.patched)} of {routers} routers."]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, (first, *others) in by_reason.items():
            lines.append(f"Skipped {first}{f' and {len(others)} more' if others else ''}: {reason}.")
        return "\n".join(lines)


def patch(model: nn.Module) -> Report:
    """Run the experts of a transformers model on moeroute, and each router that computes one of `gate`'s formulas.

    This works in place and copies no weight. If the experts cannot be served it raises, and changes nothing.
    """
    experts = list(_servable_experts(model))
    report = Report(experts=[name for name in experts if private.exposes_its_steps(model.get_submodule(name))])
    _select_moeroute(model)
    for block_name in dict.fromkeys(_WRAPPED.sub("", name).rpartition(".")[0] for name in experts if name):
        found = list(_routers_in(model.get_submodule(block_name), block_name))
        if not found:
            report.skipped[block_name] = "it has no router module"
        for name, router in found:
            routers.restore(router)  # Its settings may have changed since an earlier call.
            try:
                routers.fuse(router)
                report.patched.append(name)
            except Unrecognised as reason:
                report.skipped[name] = str(reason)
    return report


def unpatch(model: nn.Module) -> None:
    """Give the routers their own code back, and the experts the implementation that they had before `patch`."""
    _check_model(model)
    module: Any
    for module in model.modules():
        if _PREVIOUS in vars(module):
            previous = vars(module).pop(_PREVIOUS)
            if private.experts_implementation(module) == NAME:  # A choice made since `patch` stands.
                private.select_experts_implementation(module, previous)
        routers.restore(module)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not any(isinstance(module, PreTrainedModel) for module in model.modules()):
        raise invalid("model", "a transformers model, or a module that holds one", type(model).__name__)


def _is_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in _LAYOUT_FLAGS)


def _servable_experts(model: nn.Module) -> Iterator[str]:
    _check_model(model)
    refusal = f"moeroute cannot serve this {type(model).__name__}"
    experts = {name: module for name, module in model.named_modules() if _is_experts(module)}
    if not experts:
        others = sorted({kind for module in model.modules() if "Expert" in (kind := type(module).__name__)})
        if others:
            raise ArgumentError(f"{refusal}: {', '.join(others)} does not use transformers' experts interface")
        raise ArgumentError(f"{refusal}: it has no experts that use transformers' experts interface")
    for name, module in experts.items():
        for projection in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            if (stored_as := _quantised_type(getattr(module, projection, None))) is not None:
                raise ArgumentError(f"{refusal}: {name}.{projection} is quantised ({stored_as}); load it dequantised")
        yield name


def _quantised_type(weight: Any) -> str | None:
    """torchao's tensors and their like report a floating dtype, and keep their values in other tensors."""
    if (dtype := getattr(weight, "dtype", None)) not in FLOATING.members:
        return str(dtype)
    is_wrapper = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return type(weight).__name__ if is_wrapper and not hasattr(weight, "device_mesh") else None  # FSDP gathers its own.


def _select_moeroute(model: nn.Module) -> None:
    readers: list[Any] = [m for m in model.modules() if isinstance(m, PreTrainedModel) or _is_experts(m)]
    for module in readers:  # All are noted before any changes, because they share configs.
        if (current := private.experts_implementation(module)) != NAME:
            vars(module)[_PREVIOUS] = current
    for module in readers:
        private.select_experts_implementation(module, NAME)


def _routers_in(block: nn.Module, block_name: str) -> Iterator[tuple[str, nn.Module]]:
    """Names only nominate a module. Its trace decides."""
    for name, child in block.named_children():
        if name in ("gate", "router") or type(child).__name__.endswith("Router"):
            yield f"{block_name}.{name}".removeprefix("."), child
