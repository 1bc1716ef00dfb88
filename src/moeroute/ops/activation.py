"""What lies between an expert's two projections."""

import math
from typing import Any, NamedTuple

from moeroute.backends.protocol import ACTIVATIONS, CLAMPED, Activation
from moeroute.runtime.checks import check_flag, check_number
from moeroute.runtime.errors import invalid


class ClampedSwiGLU(NamedTuple):
    """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + shift), where g = min(gate, limit).

    gpt-oss has (7, 1.702, 1), and DeepSeek-V4 (its limit, 1, 0). The limit may be infinite.
    """

    limit: float
    alpha: float = 1.0
    shift: float = 0.0


def check_limit(name: str, limit: Any) -> float:
    if not (isinstance(limit, float) and limit == math.inf) and check_number(name, limit) <= 0:
        raise invalid(name, "positive", limit)
    return float(limit)


def activation_spec(activation: Any, gated: bool = True, interleaved: bool = False) -> Activation:
    """Validate the options of `apply_experts`."""
    gated, interleaved = check_flag("gated", gated), check_flag("interleaved", interleaved)
    if interleaved and not gated:
        raise invalid("interleaved", "False where there is no gate", True)
    gate = "interleaved" if interleaved else "halves" if gated else "none"
    if isinstance(activation, ClampedSwiGLU):
        limit, alpha, shift = activation
        limit = check_limit("activation.limit", limit)
        alpha, shift = check_number("activation.alpha", alpha), check_number("activation.shift", shift)
        return Activation(CLAMPED, gate, limit, alpha, shift)
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise invalid("activation", f"one of {', '.join(map(repr, ACTIVATIONS))}, or a ClampedSwiGLU", repr(activation))
    return Activation(ACTIVATIONS[ACTIVATIONS.index(activation)], gate)  # It may be a member of an enum.
