"""Giving a kernel its arguments by name, while a call is prepared.

@Kernel
def _scale(x: tl.tensor, count: tl.int32, factor: tl.float32, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    await_inputs(OVERLAP)
    ...

run = _scale.variant(warps=4, BLOCK=512).bind(device, "x count", x=torch.float32, factor=2.0)
run(programs, x, count)
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moeroute.backends.triton.compiler import Specialization, architecture, index_of
from moeroute.backends.triton.launch import Launch, make_launch
from moeroute.runtime.metadata import Meta

_KINDS = ("tensor", "int32", "int64", "float32", "constexpr")  # The annotations that a parameter may have.


class Kernel:
    """In place of `triton.jit`, for a function that is launched. Its last parameter is OVERLAP."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.jit = function, triton.jit(function)
        self.kinds = {
            name: next(kind for kind in _KINDS if parameter.annotation is getattr(tl, kind))
            for name, parameter in inspect.signature(function).parameters.items()
            if name != "OVERLAP"
        }

    def variant(
        self, warps: int, multiples: Mapping[str, int] | None = None, registers: int | None = None, **constants: Any
    ) -> "Variant":
        """Fix the constants.

        `multiples` promises what each named scalar is a multiple of. For a tensor it is the width of a load, in
        elements: a call in which one of those is not aligned to 16 bytes gets a second binary that counts on none.
        """
        return Variant(self, warps, multiples or {}, registers, constants)


class Variant(NamedTuple):
    kernel: Kernel
    warps: int
    multiples: Mapping[str, int]
    registers: int | None
    constants: Mapping[str, Any]

    def bind(self, device: torch.device, per_call: str, /, *, compile_now: bool = False, **bound: Any) -> Launch:
        """A function of the number of programs and then the arguments that `per_call` names, in that order.

        `bound` has the other scalars' values, and each tensor's `Meta` or dtype. A tensor bound to None is absent, and
        may be left out of `per_call`.
        """
        order, kinds = per_call.split(), self.kernel.kinds
        bound = {name: value.dtype if isinstance(value, Meta) else value for name, value in bound.items()}
        if fault := self._fault(order, bound):
            raise TypeError(f"{self.kernel.function.__name__}: {fault}")
        architecture(device)  # Raises while another back end can still take the call.
        dtypes = {name: bound[name] for name, kind in kinds.items() if kind == "tensor"}
        absent = {name: None for name, dtype in dtypes.items() if dtype is None}
        constants = {**self.constants, **absent}
        specialization = Specialization(
            self.kernel.function,
            self.kernel.jit,
            index_of(device),
            tuple((name, None if name in constants else dtypes.get(name, kind)) for name, kind in kinds.items()),
            tuple(constants.items()),
            tuple((name, multiple) for name, multiple in self.multiples.items() if multiple > 1 and name not in absent),
            self.warps,
            self.registers,
        )
        scalars = {name: value for name, value in bound.items() if name not in dtypes}
        return make_launch(specialization, order, scalars, compile_now)

    def _fault(self, order: list[str], bound: Mapping[str, Any]) -> str | None:
        kinds, constants = self.kernel.kinds, self.constants
        for name in (*order, *bound, *constants, *self.multiples):
            if name not in kinds:
                return f"there is no parameter {name}"
        for name, kind in kinds.items():
            if (name in constants) != (kind == "constexpr"):
                return f"{name} must be given to {'bind' if name in constants else 'variant'}"
            if kind == "tensor" and name not in bound:
                return f"{name} needs a Meta, a dtype or None"
            value = constants.get(name, bound.get(name))
            if (name in constants or name in bound) and not _fits(kind, value, self.multiples.get(name, 1)):
                multiple = f" and a multiple of {self.multiples[name]}" if name in self.multiples else ""
                return f"{name} is a tl.{kind}{multiple}, but was given {value!r}"
            times = order.count(name) + (name in constants) + (name in bound and kind != "tensor")
            if times != 1 and (times or kind != "tensor" or value is not None):
                return f"{name} must be given once, but was given {times} times"
        return None


def _fits(kind: str, value: Any, multiple: int) -> bool:
    if kind == "tensor":
        return value is None or isinstance(value, torch.dtype)
    if kind == "constexpr":
        return not isinstance(value, (torch.Tensor, Meta, torch.dtype))
    if kind == "float32":
        return type(value) is float
    limit = 2**31 if kind == "int32" else 2**63
    return type(value) is int and -limit <= value < limit and value % multiple == 0
