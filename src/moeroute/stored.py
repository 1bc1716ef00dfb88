"""The names by which stored files refer to our classes.

A pickle names a class by its module, so a class that moves must still answer at the place that it left.
"""

import sys
from types import ModuleType

import torch

from moeroute.backends.formats import Format
from moeroute.nn.layer import MoE, Routing
from moeroute.ops.activation import ClampedSwiGLU
from moeroute.ops.gate import Choice, Groups
from moeroute.ops.plan import Plan
from moeroute.ops.quantized import QuantizedWeight
from moeroute.ops.route import Route
from moeroute.runtime.errors import ArgumentError

_FORMER_MODULES: dict[str, list[type]] = {
    "moeroute.errors": [ArgumentError],
    "moeroute.gating": [Choice, Groups],
    "moeroute.layer": [MoE, Routing],
    "moeroute.plan": [Plan],
    "moeroute.routing": [Route],
}


def register() -> None:
    """Let pickle find each class where it used to be, and let `weights_only=True` build those that hold only data."""
    torch.serialization.add_safe_globals([ClampedSwiGLU, Format, QuantizedWeight])
    for former, classes in _FORMER_MODULES.items():
        # Python looks here again once it has imported the package, and then binds no attribute on the package.
        module = sys.modules[former] = ModuleType(former)
        for cls in classes:
            setattr(module, cls.__name__, cls)
            if issubclass(cls, tuple):  # Building one runs no code.
                paths = (f"{home}.{cls.__name__}" for home in (former, cls.__module__))
                torch.serialization.add_safe_globals([(cls, path) for path in paths])
