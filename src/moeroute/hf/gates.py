"""Which of our activations, if any, an experts module computes between its two projections."""

import dis
import functools
import itertools
import math
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import functional
from transformers import activations

from moeroute.hf import private
from moeroute.hf.tracing import CASES, TOKENS, Term, Unrecognised, found_once, trace
from moeroute.ops.activation import ClampedSwiGLU
from moeroute.runtime.private import may_have_hooks, submodule_of

Fused = tuple[str | ClampedSwiGLU, bool]
"""An activation, and whether gate and up rows are interleaved."""
_Reading = tuple[str | tuple[float, float, float], bool]  # The same in literals, which torch.compile can take.
_Settings = tuple[tuple[str, Any], ...]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}
# By exact class: a subclass, or a config's name for one, may compute anything.
_CLASSES = {
    kind: (name, kind.forward)
    for name, kinds in {
        "silu": [activations.SiLUActivation, nn.SiLU],
        "gelu": [activations.GELUActivation],
        "gelu_tanh": [activations.GELUTanh, activations.NewGELUActivation],
        "relu": [nn.ReLU],
        "relu2": [activations.ReLUSquaredActivation],
    }.items()
    for kind in kinds
}


def activation_name(function: Any) -> str | None:
    """Our name for an `act_fn`, unless it has to be called."""
    name = formula_name(function)
    return None if name is None or (function is not functional.silu and may_have_hooks(function)) else name


def formula_name(function: Any) -> str | None:
    """Our name for what an `act_fn` computes when it has no hook."""
    if function is functional.silu:
        return "silu"
    name, forward = _CLASSES.get(type(function), (None, None))
    # By way of the attribute, since torch.compile does not guard on a key's absence from `__dict__`.
    if name is None or not isinstance(function.forward, MethodType) or function.forward.__func__ is not forward:
        return None
    return None if _has_another_act(function, name) else name


def _has_another_act(module: Any, name: str) -> bool:
    """transformers' GELUs only call their attribute `act`."""
    if type(module) not in (activations.GELUActivation, activations.GELUTanh):
        return False
    act = module.act
    if isinstance(act, MethodType):  # The class's own formula in Python.
        return act.__func__ is not getattr(type(module), act.__func__.__name__, None)
    if isinstance(act, functools.partial):
        return name != "gelu_tanh" or act.func is not functional.gelu or act.keywords != {"approximate": "tanh"}
    return name != "gelu" or act is not functional.gelu


def fused_gate(experts: Any, width: int) -> Fused | None:
    """What the module computes at this moment on rows of `width` values, if we have it."""
    if not experts.has_gate or private.has_default_gate(experts):
        name = activation_name(submodule_of(experts, "act_fn"))
        return None if name is None else (name, experts.has_gate and not experts.is_concatenated)
    gate = private.gate_of_class(experts)
    names = _attributes_read(gate) if isinstance(gate, FunctionType) else None
    if names is None:
        return None
    settings = []
    for name in names:
        try:
            value = submodule_of(experts, name)
        except AttributeError:  # It may be read on a branch that this module never takes.
            continue
        if isinstance(value, (int, float)):
            value = guard_scalar(value) if torch.compiler.is_compiling() else value
        elif (known := activation_name(value)) is not None:
            value = (known,)
        elif value is not None and not isinstance(value, str):
            return None
        settings.append((name, value))
    reading = _read_gate(gate, guard_scalar(width) if torch.compiler.is_compiling() else width, tuple(settings))
    if reading is None:
        return None
    activation, interleaved = reading
    return activation if isinstance(activation, str) else ClampedSwiGLU(*activation), interleaved


def own_gate(experts: Any) -> Callable[[Tensor], Tensor]:
    if not experts.has_gate:
        return experts.act_fn
    if private.has_default_gate(experts) and not experts.is_concatenated:
        return lambda rows: experts.act_fn(rows[..., ::2]) * rows[..., 1::2]
    return private.gate_of(experts)


@found_once
def _attributes_read(method: FunctionType) -> tuple[str, ...] | None:
    """The attributes of `self` that a method reads; None if it may depend on anything else that can change."""
    if method.__closure__ or not method.__code__.co_argcount:
        return None
    this, names = method.__code__.co_varnames[0], []
    for step, following in itertools.pairwise(dis.get_instructions(method)):
        operands = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # One step may load two names.
        if step.opname == "LOAD_GLOBAL" and step.argval in method.__globals__:
            found = method.__globals__[step.argval]
            home = getattr(found, "__module__", None) or getattr(found, "__name__", "")
            if home.partition(".")[0] not in ("torch", "math"):
                return None
        elif this in operands:
            if this in operands[:-1] or following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                return None
            names.append(following.argval)
    return tuple(dict.fromkeys(names))


@found_once
def _read_gate(method: FunctionType, width: int, settings: _Settings) -> _Reading | None:
    """Traces the method on a stand-in that has only `settings`, where a 1-tuple names an activation."""
    stand_in = type("Gate", (nn.Module,), {"forward": method})()
    stubs = {name: _FUNCTIONS[value[0]] if isinstance(value, tuple) else value for name, value in settings}
    try:
        traces = [trace(stand_in, (rows, width), dtype, training, stubs=stubs) for rows, dtype, training in CASES]
    except Unrecognised:
        return None
    readings = {_read_product(results[0][0], width) if len(results) == 1 else None for results in traces}
    return readings.pop() if len(readings) == 1 else None


def _read_product(term: Term, width: int) -> _Reading | None:
    half = width // 2
    layouts = {(range(half), range(half, width)): False, (range(0, width, 2), range(1, width, 2)): True}
    factors = _factors(term)
    for index, linear in enumerate(factors):
        up, shift = _read_constant("add", linear, 0.0)
        gate, name, alpha = _read_nonlinear(factors[:index] + factors[index + 1 :])
        (gate, gate_floor, limit), (up, up_floor, up_limit) = _read_clamp(gate), _read_clamp(up)
        interleaved = layouts.get((_read_columns(gate, width), _read_columns(up, width)))
        if interleaved is None or (gate_floor, up_floor, up_limit) != (-math.inf, -limit, limit):
            continue
        if (limit, alpha, shift) == (math.inf, 1, 0):
            return name, interleaved
        if name == "silu" and limit > 0 and math.isfinite(alpha) and math.isfinite(shift):
            return (limit, alpha, shift), interleaved
    return None


def _factors(term: Term) -> list[Term]:
    match term:
        case ("mul", tuple(left), tuple(right)):
            return _factors(left) + _factors(right)
    return [term]


def _read_nonlinear(factors: list[Term]) -> tuple[Term, str, float]:
    """The activation's argument (None if it is none of ours), its name, and the slope of its sigmoid."""
    match factors:
        case [("silu" | "gelu" | "relu" as name, gate)]:
            return gate, name, 1.0
        case [("gelu", gate, ("approximate", "tanh"))]:
            return gate, "gelu_tanh", 1.0
        case [("pow", ("relu", gate), 2)]:
            return gate, "relu2", 1.0
        case [gate, ("sigmoid", scaled)] | [("sigmoid", scaled), gate]:
            argument, alpha = _read_constant("mul", scaled, 1.0)
            if argument == gate:
                return gate, "silu", alpha
    return None, "", 1.0


def _read_constant(operator: str, term: Term, neutral: float) -> tuple[Term, float]:
    match term:
        case (name, operand, int() | float() as constant) if name == operator:
            return operand, float(constant)
    return term, neutral


def _read_clamp(term: Term) -> tuple[Term, float, float]:
    match term:
        case ("clamp", operand, int() | float() | None as floor, int() | float() as limit):
            return operand, -math.inf if floor is None else float(floor), float(limit)
        case ("clamp_max", operand, int() | float() as limit):
            return operand, -math.inf, float(limit)
    return term, -math.inf, math.inf


def _read_columns(term: Term, width: int) -> Any:
    """The range of the rows' columns that a term is, or None."""
    match term:
        case ("slice", rows, 1 | -1, *bounds) if rows == TOKENS and len(bounds) > 1:
            return range(width)[slice(*bounds)]
        case ("item", ("split", rows, size, 1 | -1), index) if rows == TOKENS:
            return range(width)[index * size : (index + 1) * size]
        case ("item", ("split_with_sizes", rows, sizes, 1 | -1), index) if rows == TOKENS:
            return range(sum(sizes[:index]), sum(sizes[: index + 1]))
    return None
