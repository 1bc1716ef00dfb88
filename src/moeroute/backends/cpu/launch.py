"""Running a kernel on PyTorch's own thread pool, which obeys `torch.set_num_threads` and adds no second pool."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from moeroute.backends.cpu.jit.cache import Compiled, load
from moeroute.backends.cpu.jit.signature import FLOAT, INT, OPTIONAL_POINTER, POINTER
from moeroute.backends.cpu.limits import FLOAT_TYPES, STACK_WORKSPACE
from moeroute.runtime import memory, private
from moeroute.runtime.checks import check_storage

CPU = torch.device("cpu")
FLOAT_CODES = {getattr(torch, name): code for code, name in enumerate(FLOAT_TYPES)}

BYTES_PER_THREAD = 256 << 10  # Less is moved sooner than another thread wakes.
SLOT_BYTES = 256  # What could be moved in the time that it takes to look at a slot.
STREAMING_BYTES = 24 << 20  # A kernel that moves this much pushes its own output out of the caches.

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_parallel_for = private.parallel_for_address()


class _Context(bytes):
    """What `jit.entry` reads, and the objects whose addresses are in it."""

    owned: tuple[Any, ...]


class Kernel:
    """`<module>.build(*variant)`, compiled. A dtype among the variant goes by its name."""

    def __init__(self, module: str, *variant: Any) -> None:
        names = (str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value for value in variant)
        self._name, self._compiled = module, load(module, *names)

    @property
    def address(self) -> int:
        """Of a plain function, for another kernel to call."""
        return self._compiled.address

    def bind(self, tensors: str, sizes: str = "", **fixed: float | None) -> Callable[..., None]:
        """A function `launch(parts, *tensors, *sizes)` that runs each part on a thread, without the GIL.

        `tensors` and `sizes` name the parameters that each call gives, in its order. All others are `fixed`.
        The function is a native builtin, because ctypes would take longer over the arguments than a small kernel runs.
        """
        parameters, given = self._compiled.parameters, [*tensors.split(), *sizes.split()]
        kinds = dict.fromkeys(tensors.split(), (POINTER, OPTIONAL_POINTER)) | dict.fromkeys(sizes.split(), (INT,))
        self._check([*given, *fixed], kinds | {name: _kinds_of(value) for name, value in fixed.items()})
        frame = [
            struct.pack("d", fixed[name]) if kind == FLOAT else struct.pack("q", fixed.get(name) or 0)
            for name, kind in parameters.items()
        ]
        checks = [functools.partial(check_storage, name) for name in given]
        places = [
            (list(parameters).index(name), id(None) if parameters[name] == OPTIONAL_POINTER else 0, id(check))
            for name, check in zip(given, checks, strict=True)
        ]
        usage = f"{self._name} takes the number of parts, then {', '.join(given)}"
        objects = (None, Tensor.data_ptr, Tensor.storage_offset, TypeError, usage)
        header = (
            self._compiled.address,
            _parallel_for,
            len(tensors.split()),
            len(given),
            len(frame),
            *map(id, objects),
        )
        words = [*header, *(word for place in places for word in place)]
        context = _Context(struct.pack(f"{len(words)}Q", *words) + b"".join(frame))
        context.owned = (objects, checks)
        return _new_builtin(_method_definition(load("jit.entry")), context, None)

    def _check(self, names: list[str], kinds: dict[str, tuple[str, ...]]) -> None:
        parameters = self._compiled.parameters
        if sorted(names) != sorted(parameters):
            missing = [name for name in parameters if name not in names]
            extra = [name for name in names if name not in parameters or names.count(name) > 1]
            raise TypeError(f"{self._name} was bound without {missing} and with {extra} too many")
        for name, kind in parameters.items():
            if kind not in kinds[name]:
                raise TypeError(f"{name} of {self._name} must be {kind}")


def _kinds_of(value: object) -> tuple[str, ...]:
    """The kinds of parameter that can be fixed to `value`."""
    if value is None:
        return (OPTIONAL_POINTER,)
    return (INT,) if isinstance(value, int) else (FLOAT,) if isinstance(value, float) else ()


_NAME = ctypes.c_char_p(b"moeroute_kernel")
_definitions: dict[int, bytes] = {}  # A builtin borrows its PyMethodDef for life.


def _method_definition(entry: Compiled) -> bytes:
    definition = struct.pack("PPiP", ctypes.cast(_NAME, ctypes.c_void_p).value, entry.address, _METH_FASTCALL, 0)
    return _definitions.setdefault(entry.address, definition)


def parts(work: int, least: int) -> int:
    """Among how many threads to share `work`, if each is to have at least `least`."""
    return 1 if work < 2 * least else min(get_num_threads(), work // least)


def in_units(length: int, largest: int) -> tuple[int, int]:
    """The largest power of two up to `largest` that fits in a short row, and how many of those cover it."""
    unit = min(1 << max(length.bit_length() - 1, 0), largest)
    return unit, max(-(-length // unit), 1)


def workspace(size: int) -> memory.Allocator | None:
    """Gives `size` bytes of scratch to each of a number of parts. None where a kernel's stack will do."""
    return None if size <= STACK_WORKSPACE else memory.allocator(CPU, torch.uint8, size)
