"""`@traced`: straight-line vector code that a Numba kernel can call.

A kernel's loops and branches are ordinary Numba. A traced function runs once, at compile time, on symbolic `Value`s,
and the instructions that it emits take the place of the call. So it can keep vectors in Python lists and unroll a
sorting network with a `for`, and Numba has one call to type instead of hundreds of operators.

Literals and `Kind`s reach it as themselves, tuples as lists.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, typeof_impl

from moeroute.backends.cpu.jit import values
from moeroute.backends.cpu.jit.private import AbstractTemplate, infer_global, value_type
from moeroute.backends.cpu.jit.values import BOOL, F32, F64, I16, I32, I64, Kind, Value, builders, llvm_type

_SCALARS = {
    BOOL: types.boolean,
    I16: types.int16,
    I32: types.int32,
    I64: types.int64,
    F32: types.float32,
    F64: types.float64,
}

inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(inline="always", error_model="numpy")
"""For a piece of a kernel that has loops of its own."""
subroutine: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
"""For a large piece that a kernel calls from several places. It takes scalars only."""


class _VectorType(types.Type):
    def __init__(self, kind: Kind, lanes: int) -> None:
        self.llvm = llvm_type(kind, lanes)
        super().__init__(f"{kind.name}x{lanes}")


class _KindType(types.Dummy):
    def __init__(self, kind: Kind) -> None:
        self.literal_value = kind
        super().__init__(f"kind({kind.name})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


register_model(_KindType)(models.OpaqueModel)
typeof_impl.register(Kind)(lambda kind, _: _KindType(kind))


def _from_numba(numba_type: Any, value: ir.Value) -> Any:
    if isinstance(numba_type, (types.Literal, _KindType)):
        return numba_type.literal_value
    if isinstance(numba_type, types.BaseTuple):
        return [_from_numba(item, builders[-1].extract_value(value, i)) for i, item in enumerate(numba_type)]
    return Value(value)


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, Value):
        return _VectorType(result.kind, result.lanes) if result.lanes else _SCALARS[result.kind]
    return types.BaseTuple.from_types([_type_of(item) for item in result])


def _to_numba(context: Any, builder: ir.IRBuilder, result: Any) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, Value):
        return result.ir
    return context.make_tuple(builder, _type_of(result), [_to_numba(context, builder, item) for item in result])


def _trace(function: Any, builder: ir.IRBuilder, argument_types: Sequence[Any], arguments: Sequence[ir.Value]) -> Any:
    builders.append(builder)
    try:
        return function(*map(_from_numba, argument_types, arguments))
    finally:
        builders.pop()


def _expose(function: Any, *patterns: tuple[Any, ...], needs_vector: bool = False) -> None:
    @functools.cache
    def result_type(*argument_types: Any) -> Any:
        """Whatever a trial run into a throwaway module gives."""
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(value_type, argument_types)), "trial")
        return _type_of(_trace(function, ir.IRBuilder(trial.append_basic_block()), argument_types, trial.args))

    class Typing(AbstractTemplate):
        key = staticmethod(function)
        prefer_literal = True

        def generic(self, argument_types: Sequence[Any], keywords: Any) -> Any:
            if keywords or (needs_vector and not any(isinstance(t, _VectorType) for t in argument_types)):
                return None
            return result_type(*argument_types)(*argument_types)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return _to_numba(context, builder, _trace(function, builder, signature.args, arguments))

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`, with positional arguments. Other traced functions call it as plain Python."""
    _expose(function, (types.VarArg(types.Any),))
    return function


for _name in ("add", "iadd", "sub", "mul", "truediv", "gt"):
    _pairs = (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)
    _expose(getattr(operator, _name), *_pairs, needs_vector=True)
for _function in (
    values.full,
    values.fma,
    values.maximum,
    values.lane_bits,
    values.count_bits,
    values.lowest_bit,
    values.without_lowest,
):
    traced(_function)
