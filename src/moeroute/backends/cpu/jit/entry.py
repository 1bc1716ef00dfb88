"""The machine code that Python calls: it puts a call's arguments into a kernel's frame. See `launch.Kernel.bind`.

context  [ header | for each argument: its word, None's address if it may be None, its check | a frame's words ]
frame    [ the number of parts | a word for each of the kernel's parameters ]
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.memory import call_at, copy_bytes, read, write
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import I64, Value, builders, call, full

_HEADER_WORDS = 10
# A tensor whose storage has been freed has its offset for an address. Real memory is seldom as low as this.
_LOW_ADDRESS = 1 << 44
_LARGEST_ITEM = 16


@traced
def _python(name: str, *arguments: Any) -> Value:
    return Value(call(name, I64.type, *(full(I64, 0, argument).ir for argument in arguments)))


@traced
def _words(address: Value, count: int) -> list[Value]:
    return [read(I64, address, position) for position in range(count)]


@traced
def _stack_words(count: Value) -> Value:
    return Value(builders[-1].ptrtoint(builders[-1].alloca(I64.type, count.ir), I64.type))


def _builtin(context: int, objects: int, count: int) -> int:
    """A METH_FASTCALL function of (parts, *tensors, *sizes). It returns 0 when it has raised."""
    header = _python("PyBytes_AsString", context)
    kernel, parallel_for, tensors, given, words, none, data_ptr, storage_offset, error, usage = _words(
        header, _HEADER_WORDS
    )
    if count != given + 1:
        _python("PyErr_SetObject", error, usage)
        return 0
    places, frame = header + 8 * _HEADER_WORDS, _stack_words(words + 1)
    copy_bytes(frame + 8, places + 24 * given, 8 * words)
    for position in range(tensors):
        (word, absent, check), tensor = _words(places + 24 * position, 3), read(I64, objects, position + 1)
        if tensor == absent:
            continue
        number = _python("PyObject_CallOneArg", data_ptr, tensor)
        if number == 0:
            return 0
        address = _python("PyLong_AsVoidPtr", number)
        _python("Py_DecRef", number)
        if address < _LOW_ADDRESS:
            number = _python("PyObject_CallOneArg", storage_offset, tensor)
            if number == 0:
                return 0
            offset = _python("PyLong_AsLongLong", number)
            _python("Py_DecRef", number)
            if address <= _LARGEST_ITEM * offset:
                nothing = _python("PyObject_CallOneArg", check, tensor)
                if nothing == 0:
                    return 0
                _python("Py_DecRef", nothing)
        write(I64, frame + 8, word, address)
    for position in range(tensors, given):
        size = _python("PyLong_AsLongLong", read(I64, objects, position + 1))
        write(I64, frame + 8, read(I64, places, 3 * position), size)
    parts = _python("PyLong_AsLongLong", read(I64, objects, 0))
    if _python("PyErr_Occurred"):
        return 0
    write(I64, frame, 0, parts)
    thread = _python("PyEval_SaveThread")
    if parts > 1:
        call_at(parallel_for, 0, parts, 1, kernel, frame)
    else:
        call_at(kernel, 0, parts, frame)
    _python("PyEval_RestoreThread", thread)
    _python("Py_IncRef", none)
    return none


def build() -> Callable[..., int]:
    return _builtin
