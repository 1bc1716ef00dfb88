"""The experts' activations and their slopes, in float32. NaN passes through every clamp."""

import dataclasses
import math

import torch
import triton
import triton.language as tl

from moeroute.backends import protocol

_CLAMPED = tl.constexpr(protocol.CLAMPED)
_INFINITY = tl.constexpr(math.inf)
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(u)) / 2 = sigmoid(2u), where 2u = _LINEAR * x + _CUBIC * x^3.
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@dataclasses.dataclass(frozen=True)
class Activation:
    """The protocol's, as a kernel's constant."""

    name: tl.constexpr  # Triton passes no bare string from one function to another.
    gate: tl.constexpr
    limit: float
    alpha: float
    shift: float
    kept_limit: float  # In the pre-activations' type.

    @classmethod
    def of(cls, activation: protocol.Activation, dtype: torch.dtype) -> "Activation":
        name, gate, *numbers = activation
        limit, alpha, shift = torch.tensor(numbers, dtype=torch.float32, device="cpu").tolist()
        kept_limit = torch.tensor(activation.limit, dtype=dtype, device="cpu").item()
        return cls(tl.constexpr(name), tl.constexpr(gate), limit, alpha, shift, kept_limit)


@triton.jit
def _share(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The smooth activations are x times this."""
    if A.name == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    elif A.name == "gelu_tanh":
        share = tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        share = tl.sigmoid(A.alpha * x)
    return share


@triton.jit
def gate_value(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.name == _CLAMPED:
        x = tl.where(x > A.limit, A.limit, x)
    if A.name == "relu":
        value = tl.where(x < 0, 0.0, x)
    elif A.name == "relu2":
        value = tl.where(x < 0, 0.0, x * x)
    else:
        value = x * _share(x, A)
    return value


@triton.jit
def gate_backward(x: tl.tensor, grad: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.name == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    elif A.name == "relu2":
        grad *= tl.where(x < 0, 0.0, 2 * x)
    else:
        share = _share(x, A)
        if A.name == "gelu":
            rise = _NORMAL_PEAK * tl.exp(-0.5 * x * x)
        elif A.name == "gelu_tanh":
            rise = share * (1 - share) * (_LINEAR + 3 * _CUBIC * x * x)
        else:
            rise = share * (1 - share) * A.alpha
        grad *= share + x * rise
    return tl.where(x > A.kept_limit, 0.0, grad) if A.name == _CLAMPED else grad


@triton.jit
def up_value(x: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.name == _CLAMPED:
        x = tl.where(x > A.limit, A.limit, tl.where(x < -A.limit, -A.limit, x)) + A.shift
    return x


@triton.jit
def up_backward(x: tl.tensor, grad: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return tl.where(tl.abs(x) > A.kept_limit, 0.0, grad) if A.name == _CLAMPED else grad


@triton.jit
def as_kept(x: tl.tensor, is_up: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Clamped values become infinite, so that rounding cannot bring them within the limit."""
    if A.name == _CLAMPED:
        x = tl.where((x > A.limit) | (is_up & (x < -A.limit)), x * _INFINITY, x)
    return x
