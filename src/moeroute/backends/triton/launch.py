"""Running a kernel: straight through its binary's launcher, through Triton's public launch, or in the interpreter."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy
import torch
import triton

from moeroute.backends.triton.compiler import Specialization, direct_entry, public_entry
from moeroute.backends.triton.private import (
    FUNCTION,
    LAUNCH_HEADER,
    METADATA,
    PROGRAMS,
    STREAM,
    EntryPoint,
    has_launch_hooks,
)
from moeroute.backends.triton.target import INTERPRETED, VECTOR_BYTES
from moeroute.runtime.checks import check_storage
from moeroute.runtime.private import current_cuda_device, current_cuda_stream

_SUSPECT_BELOW = 1 << 40  # Once its storage is freed, a tensor's address is only its offset.
_interpreter_lock = threading.Lock()  # The interpreter keeps the running program's number in a global.


class Launch(Protocol):
    def __call__(self, programs: int, /, *arguments: Any) -> None:
        """Run on the current stream of the device that the kernel was bound to."""


def check_memory(**tensors: torch.Tensor) -> None:
    """What a launch checks of its tensors, for those that go to PyTorch instead."""
    for name, tensor in tensors.items():
        if tensor.data_ptr() < _SUSPECT_BELOW:
            check_storage(name, tensor)


def make_launch(
    specialization: Specialization, order: Sequence[str], scalars: Mapping[str, Any], compile_now: bool
) -> Launch:
    """`order` names the arguments of each call, and `scalars` has the rest."""
    if INTERPRETED.value:
        return _interpreted(specialization, order, scalars)
    if compile_now and direct_entry(specialization, True) is None:
        public_entry(specialization, True, scalars)
    return _compiled(specialization, order, scalars)


def _compiled(specialization: Specialization, order: Sequence[str], scalars: Mapping[str, Any]) -> Launch:
    """Triton's own launch inspects every argument on every call, which takes longer than a small kernel runs."""
    device, dtypes, multiples = specialization.device, specialization.dtypes, dict(specialization.multiples)
    template, tensors, varying = [*LAUNCH_HEADER], [], []  # The last two say which argument goes where in the first.
    for name, kind in specialization.types:
        if name in dtypes:
            tensors.append((order.index(name), len(template), VECTOR_BYTES - 1 if name in multiples else 0))
        elif kind is not None and name in order:
            varying.append((order.index(name), len(template)))
        template.append(scalars.get(name))
    template.append(None)  # OVERLAP
    direct: dict[bool, EntryPoint | None] = {}
    public: dict[bool, Callable[..., None]] = {}

    def launch(programs: int, /, *arguments: Any) -> None:
        if not programs:
            return
        if current_cuda_device() != device:
            with torch.cuda.device(device):
                return launch(programs, *arguments)
        values, aligned = template.copy(), True
        for source, target, low_bits in tensors:
            values[target] = address = arguments[source].data_ptr()
            if address < _SUSPECT_BELOW:
                check_storage(order[source], arguments[source])
            if low_bits and address & low_bits:
                aligned = False
        if not has_launch_hooks():
            if aligned not in direct:
                direct[aligned] = direct_entry(specialization, aligned)
            if entry := direct[aligned]:
                for source, target in varying:
                    values[target] = arguments[source]
                run, values[FUNCTION], values[METADATA], _ = entry
                values[PROGRAMS], values[STREAM] = programs, current_cuda_stream(device)
                return run(*values)
        if aligned not in public:
            public[aligned] = public_entry(specialization, aligned, scalars)
        public[aligned](programs, **_by_name(specialization, order, arguments))

    return launch


def _interpreted(specialization: Specialization, order: Sequence[str], scalars: Mapping[str, Any]) -> Launch:
    fixed = dict(specialization.constants, **scalars, OVERLAP=False)

    def launch(programs: int, /, *arguments: Any) -> None:
        if not programs:
            return
        for name in specialization.dtypes:
            check_storage(name, arguments[order.index(name)])
        with _interpreter_lock, numpy.errstate(all="ignore"):
            specialization.jit[(programs,)](**_by_name(specialization, order, arguments), **fixed)

    return launch


def _by_name(specialization: Specialization, order: Sequence[str], arguments: Sequence[Any]) -> dict[str, Any]:
    """As the direct launch sees them: each tensor is of the dtype that it was bound to, and absent ones are ignored."""
    types = dict(specialization.types)
    named = {name: value for name, value in zip(order, arguments, strict=True) if types[name] is not None}
    for name, dtype in specialization.dtypes.items():
        if named[name].dtype is not dtype:
            named[name] = triton.reinterpret(named[name], dtype)
    return named
