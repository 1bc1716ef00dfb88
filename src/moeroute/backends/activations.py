"""The experts' activations in PyTorch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from moeroute.backends.protocol import CLAMPED, Activation

_aten = torch.ops.aten
# Each function, and its derivative times an incoming gradient.
_FUNCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (functional.silu, _aten.silu_backward),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "relu": (functional.relu, functools.partial(_aten.threshold_backward, threshold=0)),
    "relu2": (lambda x: x.relu().square(), lambda grad, x: 2 * x.relu() * grad),
}


def activate(activation: Activation, rows: Tensor) -> Tensor:
    gate, up = _split(activation, rows)
    value = _gate(activation, gate)
    return value if up is None else value * _factor(activation, up)


def activate_backward(activation: Activation, rows: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """`dtype` is the one in which `rows` were kept."""
    (gate, up), limit = _split(activation, rows), torch.tensor(activation.limit, dtype=dtype).item()
    grad_gate = grad if up is None else grad * _factor(activation, up)
    if activation.name == CLAMPED:
        grad_gate = _aten.silu_backward(grad_gate, activation.alpha * gate).masked_fill(gate > limit, 0)
    else:
        grad_gate = _FUNCTIONS[activation.name][1](grad_gate, gate)
    if up is None:
        return grad_gate
    grad_up = (grad * _gate(activation, gate)).masked_fill(up.abs() > limit, 0)
    return torch.stack([grad_gate, grad_up], -1 if activation.gate == "interleaved" else -2).flatten(-2)


def _split(activation: Activation, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    if activation.gate == "interleaved":
        return rows[:, ::2], rows[:, 1::2]
    width = rows.shape[1] // 2
    return (rows[:, :width], rows[:, width:]) if activation.gate == "halves" else (rows, None)


def _gate(activation: Activation, gate: Tensor) -> Tensor:
    if activation.name != CLAMPED:
        return _FUNCTIONS[activation.name][0](gate)
    clamped = _widened(gate).clamp(max=activation.limit)
    return clamped * torch.sigmoid(activation.alpha * clamped)


def _factor(activation: Activation, up: Tensor) -> Tensor:
    if activation.name != CLAMPED:
        return up
    return _widened(up).clamp(-activation.limit, activation.limit) + activation.shift


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
