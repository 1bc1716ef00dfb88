"""Plain linear layers on our product."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moeroute.hf import mixins
from moeroute.ops.linear import linear, serves
from moeroute.runtime.private import parameter_of


class Dense(mixins.Mixin):
    def forward(self, input: Tensor) -> Tensor:
        if mixins.recipe_of(self) is None:
            return mixins.own_forward(self, input)
        return linear(input, parameter_of(self, "weight"), parameter_of(self, "bias"))


def servable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, layer) for name, layer in plain_layers(model) if serves(layer.weight))


def plain_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """An adapter's own layers are left out: some only hold a weight, and are never called."""
    if getattr(getattr(nn.Linear.forward, "__code__", None), "co_qualname", None) != "Linear.forward":
        return  # It has been replaced for the whole class.
    adapters = {
        layer
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
        if isinstance(holder := getattr(module, name, None), nn.Module)
        for layer in holder.modules()
    }
    for name, module in model.named_modules():
        is_plain = mixins.original_class(module) is nn.Linear and mixins.runs_its_class(module)
        if is_plain and module not in adapters:
            yield name, module
