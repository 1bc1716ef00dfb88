"""What PyTorch's optimisers and gradient scaler need before they can be trusted with sharded experts."""

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from moeroute.runtime import private
from moeroute.runtime.errors import ArgumentError

replacements = WeakTensorKeyDictionary()
"""Each whole parameter that is still alive, and the sharded one that took its place."""
_watches: WeakSet["StepWatch"] = WeakSet()


def check_not_replaced(holder: str, parameters: Iterable[Tensor]) -> None:
    if replacements and any(parameter.requires_grad and parameter in replacements for parameter in parameters):
        raise ArgumentError(f"{holder} holds experts that shard_experts has since replaced: build it after sharding")


class StepWatch:
    """Notices optimiser steps on one layer's experts."""

    def __init__(self) -> None:
        self.parameters: set[int] = set()
        self.has_stepped = False
        _watches.add(self)
        _install()

    def restart(self, parameters: Iterable[Tensor]) -> bool:
        """Watch these from now on, and return whether there has been a step since the last call."""
        has_stepped, self.has_stepped, self.parameters = self.has_stepped, False, set(map(id, parameters))
        return has_stepped


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    private.wrap_dtensor_handler(torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default, _unscale)


def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    for group in optimizer.param_groups:
        check_not_replaced("the optimiser", group["params"])
        held = set(map(id, group["params"]))
        if watches := [watch for watch in _watches if not held.isdisjoint(watch.parameters)]:
            _check_not_mixed(group)
        for watch in watches:
            watch.has_stepped = True


def _check_not_mixed(group: dict[str, Any]) -> None:
    plain = next((p for p in group["params"] if p.grad is not None and not isinstance(p, DTensor)), None)
    if plain is None:
        return
    is_foreach_by_default = plain.is_cuda and group.get("foreach", False) is None and group.get("fused") is None
    if group.get("foreach") or group.get("fused") or is_foreach_by_default:
        raise ArgumentError(
            "a foreach or fused optimiser cannot have sharded experts and plain tensors in one parameter group: "
            "give moeroute.expert_parameters(model) a group of their own"
        )


def _unscale(handle: Callable[..., None], operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """`GradScaler` passes all gradients at once, where DTensor's handler takes those of one mesh and placement."""
    grads, *scalars = arguments
    kinds: dict[Any, list[Tensor]] = {}
    for grad in grads:
        kinds.setdefault((grad.device_mesh, grad.placements) if isinstance(grad, DTensor) else None, []).append(grad)
    if plain := kinds.pop(None, None):
        operator(plain, *scalars, **options)
    for alike in kinds.values():
        handle(operator, (alike, *scalars), options)
