"""The experts' activations in PyTorch, on rows whose first half is the gate."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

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
}


def gated_activation(activation: str, rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, -1)
    return _FUNCTIONS[activation][0](gate) * up


def gated_activation_backward(activation: str, rows: Tensor, grad: Tensor) -> Tensor:
    (function, derivative), (gate, up) = _FUNCTIONS[activation], rows.chunk(2, -1)
    return torch.cat([derivative(grad * up, gate), grad * function(gate)], -1)
