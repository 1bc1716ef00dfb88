"""Makes a model's routers weigh given experts in place of their own choice."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from moeroute.hf import mixins, taps
from moeroute.hf.formula import read_recipe
from moeroute.hf.layers import Layer, moe_layers
from moeroute.hf.routers import FusedRouter
from moeroute.hf.spans import Span
from moeroute.hf.tracing import Unrecognised
from moeroute.runtime.checks import INTEGER
from moeroute.runtime.errors import ArgumentError, invalid

_SHAPE = "[batch, positions, MoE layers, k]"


class _Replay(taps.Block):
    replays = True

    def __init__(self, ids: Tensor, routers: Mapping[nn.Module, int]) -> None:
        """`routers` gives each one's layer, and `ids` is theirs alone: [routers, batch, positions, k]."""
        super().__init__()
        self._ids, self._routers = ids, [*map(id, routers)]
        self._is_free = (ids < 0).all(3, keepdim=True)
        # On the host, so that no step waits for the device.
        self._has_free = self._is_free.any(3).any(1).any(0).tolist()

    def given(self, span: Span) -> Mapping[int, taps.Given]:
        _, batch, positions, _ = self._ids.shape
        if span.batch != batch:
            raise ArgumentError(
                f"expert_ids has a batch of {batch}, but the model was given one of {span.batch}: "
                "slice it like the inputs, or repeat its rows for beams and several returned sequences"
            )
        if span.start >= positions:
            return {}
        beyond = max(span.end - positions, 0)

        def by_router(table: Tensor, filler: int) -> tuple[Tensor, ...]:
            part = table[:, :, span.start : span.end]
            part = functional.pad(part, (0, 0, 0, beyond), value=filler) if beyond else part
            return part.flatten(1, 2).contiguous().unbind()

        has_free = beyond or any(self._has_free[span.start : span.end])
        is_free = by_router(self._is_free, True) if has_free else [None] * len(self._routers)
        return dict(zip(self._routers, map(taps.Given, by_router(self._ids, -1), is_free), strict=True))


def _is_replaced(layer: Layer) -> bool:
    return bool(layer.routers) and all(map(_recipe, layer.routers.values()))


def _recipe(router: nn.Module) -> Any:
    return mixins.recipe_of(router) if isinstance(router, FusedRouter) else None


def _refuse(layer: Layer, way_out: str) -> NoReturn:
    if not layer.routers:
        raise ArgumentError(f"replay_routing cannot serve {layer.name}: it has no router module{way_out}")
    name = next(name for name, router in layer.routers.items() if not _recipe(router))
    try:
        read_recipe(layer.routers[name])
    except Unrecognised as reason:
        raise ArgumentError(f"replay_routing cannot serve {name}, which patch skips: {reason}{way_out}") from None
    raise ArgumentError(f"{name} does not run on moeroute: call moeroute.hf.patch first")


def _check_ids(ids: Any, layers: list[Layer], routers: Mapping[nn.Module, int]) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in INTEGER.members:
        raise invalid("expert_ids", f"an integer tensor {_SHAPE}", getattr(ids, "dtype", type(ids).__name__))
    if ids.is_meta or ids.is_nested or ids.layout is not torch.strided:
        raise invalid("expert_ids", "a dense tensor with data", f"{ids.layout} on {ids.device}")
    for router in routers:
        if ids.shape[2:] != (shape := (len(layers), _recipe(router).formula.k)):
            raise invalid("expert_ids", f"{_SHAPE}, ending in {list(shape)}", list(ids.shape))
    if not ids.numel():
        return
    ids = ids if ids.is_signed() else ids.long()  # Most unsigned types have few operators.
    lowest, highest = ids.amin((0, 1, 3)).tolist(), ids.amax((0, 1, 3)).tolist()
    for index, (layer, low, high) in enumerate(zip(layers, lowest, highest, strict=True)):
        if low < -1 or high >= layer.num_experts:
            outside = low if low < -1 else high
            raise invalid("expert_ids", f"from -1 to {layer.num_experts - 1}", f"{outside} in MoE layer {index}")
        if high >= 0 and not _is_replaced(layer):
            _refuse(layer, f". Set expert_ids[:, :, {index}] to -1 to let it choose")
        if not layer.is_served and (ids[:, :, index] < 0).diff().any():
            raise ArgumentError(f"{layer.name} does not run on moeroute, so a token's ids must be all -1 or none")


@contextlib.contextmanager
def replay_routing(model: nn.Module, expert_ids: Tensor) -> Iterator[None]:
    """Make the routers weigh `expert_ids` [batch, positions, MoE layers, k] in this thread's passes inside the block.

    A pass starts at its cache's length. A position past the end, or whose ids are all -1, is routed as usual.
    Recomputation uses its forward pass's ids, even after the block has ended.
    """
    decoder, layers = moe_layers(model)
    routers = {router: i for i, layer in enumerate(layers) if _is_replaced(layer) for router in layer.routers.values()}
    if not routers:
        _refuse(layers[0], "")
    _check_ids(expert_ids, layers, routers)
    # A copy, since the caller may change theirs before a recomputation.
    ids = expert_ids.to(_device_of(decoder, expert_ids), torch.int32).permute(2, 0, 1, 3)[list(routers.values())]
    with taps.opened(_Replay(ids, routers), decoder, list(routers)):
        yield


def _device_of(decoder: nn.Module, default: Tensor) -> torch.device:
    return next((weight for weight in decoder.parameters() if not weight.is_meta), default).device
