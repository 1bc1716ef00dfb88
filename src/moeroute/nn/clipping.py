"""Gradient clipping over plain and distributed parameters together."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.linalg import vector_norm

from moeroute.nn.layer import is_distributed
from moeroute.runtime.checks import check_number, check_tensor
from moeroute.runtime.errors import invalid


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """PyTorch's, over any mix of plain, FSDP and expert parameters. Returns the norm that one process would.

    Every rank must call it. Plain gradients are taken to be the same on all, as they are under DDP.
    """
    max_norm, norm_type = _check_size("max_norm", max_norm), _check_size("norm_type", norm_type)
    if norm_type == 0:
        raise invalid("norm_type", "positive", norm_type)
    if not isinstance(parameters, Tensor | Iterable):
        raise invalid("parameters", "a tensor or an iterable of them", type(parameters).__name__)
    tensors: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not tensors:
        return torch.tensor(0.0)

    # A parameter without a gradient counts here too, since it may have one on another rank.
    splits: dict[tuple[str, ...], tuple[list[Any], list[Tensor]]] = {}
    for parameter in tensors:
        check_tensor("each parameter", parameter, None)
        groups = _splitting_groups(parameter if parameter.grad is None else parameter.grad)
        _, grads = splits.setdefault(tuple(group.group_name for group in groups), (groups, []))
        if (grad := parameter.grad) is not None:
            grads.append(grad.to_local() if is_distributed(grad) else grad)

    dtypes = {tensor.dtype.to_real() for tensor in tensors if tensor.requires_grad or tensor.grad is not None}
    dtype = functools.reduce(torch.promote_types, dtypes or {torch.float32})
    zero = torch.zeros((), dtype=torch.promote_types(dtype, torch.float32), device=tensors[0].device)
    # Sorted, because a set of parameters has another order on each rank.
    total = _combined([_norm(*splits[names], norm_type, zero) for names in sorted(splits)], norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is non-finite, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for _, grads in splits.values():
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return total.to(dtype)


def _check_size(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    size = math.inf if value in (math.inf, "inf") else check_number(name, value)
    if size < 0:
        raise invalid(name, "at least 0", value)
    return size


def _splitting_groups(tensor: Any) -> list[Any]:
    if not is_distributed(tensor):
        return []
    if any(placement.is_partial() for placement in tensor.placements):
        raise invalid("each gradient", "sharded or replicated", f"placed as {tensor.placements}")
    return [tensor.device_mesh.get_group(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()]


def _norm(groups: list[Any], grads: list[Tensor], order: float, zero: Tensor) -> Tensor:
    """Of gradients that are split over `groups`, in the type and on the device of `zero`."""
    norms = [vector_norm(g, order, dtype=torch.promote_types(g.dtype, zero.dtype)).to(zero) for g in grads if g.numel()]
    norm = _combined([zero, *norms], order)
    for group in groups:
        parts = [torch.empty_like(norm) for _ in range(group.size())]
        distributed.all_gather(parts, norm, group)
        norm = _combined(parts, order)
    return norm


def _combined(norms: list[Tensor], order: float) -> Tensor:
    """The same bits in whatever order they come, or the copies of a parameter would drift apart."""
    return vector_norm(torch.stack(norms).sort().values, order)
