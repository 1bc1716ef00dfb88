"""Running a kernel on PyTorch's own thread pool, which obeys `torch.set_num_threads` and adds no second pool."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.jit.cache import address_of
from moeroute.backends.cpu.limits import FLOAT_TYPES, STACK_WORKSPACE
from moeroute.runtime.shortcut import step

FLOAT_CODES = {getattr(torch, name): code for code, name in enumerate(FLOAT_TYPES)}

BYTES_PER_THREAD = 256 << 10  # Less is moved sooner than another thread wakes.
SLOT_BYTES = 256  # What could be moved in the time that it takes to look at a slot.
STREAMING_BYTES = 24 << 20  # A kernel that moves this much pushes its own output out of the caches.

_METH_FASTCALL = 0x80
_NAME = ctypes.c_char_p(b"moeroute_kernel")
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
_data_ptr = Tensor.data_ptr
_definitions: list[bytes] = []  # A builtin borrows its PyMethodDef for life.


@functools.cache
def kernel(module: str, *variant: Any) -> Callable[..., None]:
    """`kernels.<module>.build(*variant)` as a function `launch(tasks, grain, *arguments)`. A dtype goes by its name.

    It runs the kernel over range(tasks): at once if there are at most `grain`, and otherwise in one run per thread,
    without the GIL. An argument is an int, a float, a tensor (its address) or None (0). This is a native builtin
    because packing arguments for ctypes would take longer than a small kernel does.
    """
    names = (str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value for value in variant)
    code = address_of(module, *names), address_of("jit.entry", "callback"), _parallel_for
    type_offset = object.__basicsize__ - 8
    context = struct.pack("9Q", *code, id(_data_ptr), type_offset, id(None), id(int), id(bool), id(float))
    name = ctypes.cast(_NAME, ctypes.c_void_p).value
    definition = struct.pack("PPiP", name, address_of("jit.entry", "builtin"), _METH_FASTCALL, 0)
    _definitions.append(definition)
    return functools.partial(step, _new_builtin(definition, context, None))


def parts(work: int, least: int) -> int:
    """Among how many threads to share `work`, if each is to have at least `least`."""
    return 1 if work < 2 * least else min(torch.get_num_threads(), work // least)


def should_stream(size: int) -> bool:
    return size >= STREAMING_BYTES


def workspace(count: int, size: int) -> Tensor | None:
    """Scratch of `size` bytes for each of `count` parts, or None where a kernel's stack will do."""
    return None if size <= STACK_WORKSPACE else empty(None, (count, size), torch.uint8)
