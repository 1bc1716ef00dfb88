"""The machine code between Python and a kernel. See `launch.kernel`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from moeroute.backends.cpu.jit.memory import read, stack, write
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F64, I64, Kind, Value, builders, call, full
from moeroute.backends.cpu.limits import MAX_ARGUMENTS

_FRAME_BYTES = 8 * (MAX_ARGUMENTS + 2)


@traced
def _call_named(name: str, result: Kind, *arguments: Any) -> Value:
    return Value(call(name, result.type, *(full(I64, 0, argument).ir for argument in arguments)))


@traced
def _call_at(address: Value, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64.type] * len(arguments))
    function = builders[-1].inttoptr(address.ir, signature.as_pointer())
    builders[-1].call(function, [full(I64, 0, argument).ir for argument in arguments])


@traced
def _words(address: Value, count: int) -> list[Value]:
    return [read(I64, address, position) for position in range(count)]


@traced
def _run_frame(begin: Any, end: Value, frame: Value) -> None:
    # Every 64-bit calling convention lets a function ignore integer arguments past its own.
    kernel, *arguments = _words(frame, MAX_ARGUMENTS + 1)
    _call_at(kernel, begin, end, *arguments)


def _callback(begin: int, end: int, frame: int) -> None:
    """What PyTorch's threads call."""
    _run_frame(begin, end, frame)


def _builtin(context: int, objects: int, count: int) -> int:
    """A METH_FASTCALL function of (tasks, grain, *arguments)."""
    words = _words(_call_named("PyBytes_AsString", I64, context), 9)
    kernel, callback, parallel_for, data_ptr, type_offset, none, int_type, bool_type, float_type = words
    values = stack(_FRAME_BYTES)
    for position in range(min(count, MAX_ARGUMENTS + 2)):
        item = read(I64, objects, position)
        item_type = read(I64, item + type_offset, 0)
        if item == none:
            write(I64, values, position, 0)
        elif item_type == int_type or item_type == bool_type:  # noqa: SIM109
            write(I64, values, position, _call_named("PyLong_AsLongLong", I64, item))
        elif item_type == float_type:
            write(F64, values, position, _call_named("PyFloat_AsDouble", F64, item))
        else:
            pointer = _call_named("PyObject_CallOneArg", I64, data_ptr, item)
            if pointer == 0:
                return 0
            write(I64, values, position, _call_named("PyLong_AsVoidPtr", I64, pointer))
            _call_named("Py_DecRef", I64, pointer)
    if _call_named("PyErr_Occurred", I64):
        return 0
    tasks, grain = _words(values, 2)
    frame = values + 8
    write(I64, frame, 0, kernel)
    if tasks > grain:
        thread = _call_named("PyEval_SaveThread", I64)
        _call_at(parallel_for, 0, tasks, grain, callback, frame)
        _call_named("PyEval_RestoreThread", I64, thread)
    elif tasks > 0:
        _run_frame(0, tasks, frame)
    _call_named("Py_IncRef", I64, none)
    return none


def build(name: str) -> Callable[..., Any]:
    return _builtin if name == "builtin" else _callback
