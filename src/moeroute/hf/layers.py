"""Finds a model's MoE layers and their routers, and the decoder that runs them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from moeroute.hf import llama4, private
from moeroute.hf.experts import NAME, is_experts
from moeroute.runtime.errors import ArgumentError, invalid
from moeroute.runtime.private import WRAPPED_MODULES

_WRAPPED = re.compile(rf"(\.({'|'.join([*private.WRAPPED_BY_PEFT, *WRAPPED_MODULES])}))+$")


class Layer(NamedTuple):
    """It has several experts modules or routers where PEFT trains copies of them."""

    name: str
    experts: list[Any]
    routers: dict[str, nn.Module]

    @property
    def num_experts(self) -> int:
        return self.experts[0].down_proj.shape[0]

    @property
    def is_served(self) -> bool:
        return all(
            isinstance(module, llama4.SparseExperts) or private.experts_implementation(module) == NAME
            for module in self.experts
        )


def moe_layers(model: nn.Module) -> tuple[nn.Module, list[Layer]]:
    """The innermost transformers model that holds the layers, and those in its order."""
    check_model(model)
    modules = dict(model.named_modules())
    models = [name for name, module in modules.items() if isinstance(module, PreTrainedModel)]
    by_path = defaultdict(list)
    for name, module in modules.items():
        if is_experts(module) or isinstance(module, llama4.SparseExperts):
            by_path[_unwrapped_name(name)].append(module)
    layers = [
        Layer(name, experts, dict(routers_in(modules[block_of(name)], block_of(name))))
        for name, experts in by_path.items()
    ]
    decoders = {
        max((name for name in models if not name or layer.name.startswith(f"{name}.")), key=len, default="")
        for layer in layers
    }
    if not decoders:
        raise ArgumentError(f"this {type(model).__name__} has no experts on moeroute: call moeroute.hf.patch first")
    if len(decoders) > 1:
        raise invalid("model", "one stack of MoE layers", f"made of {sorted(decoders)}: pass one of those")
    return modules[decoders.pop()], layers


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not any(isinstance(module, PreTrainedModel) for module in model.modules()):
        raise invalid("model", "a transformers model, or a module that holds one", type(model).__name__)


def block_of(experts_name: str) -> str:
    return _unwrapped_name(experts_name).rpartition(".")[0]


def _unwrapped_name(name: str) -> str:
    return _WRAPPED.sub("", name)


def routers_in(block: nn.Module, block_name: str) -> Iterator[tuple[str, nn.Module]]:
    """Names only nominate a module. Its trace decides."""
    for name, child in block.named_children():
        for router in map(private.unadapted, private.versions_of(child)):
            if name in ("gate", "router") or type(router).__name__.endswith("Router"):
                path = next(path for path, module in child.named_modules(prefix=name) if module is router)
                yield f"{block_name}.{path}".removeprefix("."), router
