"""From a kernel's source to machine code that runs without Numba."""

import contextlib
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from numba import types

from moeroute.backends.cpu.jit.signature import FLOAT, kind_of

# What a user has set for their own Numba code must not break ours, or slow it down.
_SETTINGS = {"DISABLE_JIT": 0, "OPT": type(numba.config.OPT)(3), "DEBUGINFO_DEFAULT": 0, "JIT_COVERAGE": 0}


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    numba.config.reload_config()  # Or a compilation would, and undo ours.
    theirs = {name: getattr(numba.config, name, 0) for name in _SETTINGS}
    vars(numba.config).update(_SETTINGS)
    try:
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            yield
    finally:
        vars(numba.config).update(theirs)


def compile_kernel(module: str, variant: Sequence[Any]) -> tuple[dict[str, Any], bytes]:
    """A description and an object file, of a kernel or of a plain function of integers.

    The description has the entry's `symbol`, the kernel's `parameters`, and the `unreachable` symbols that the code
    would use only to report an exception.
    """
    with _own_settings():
        from moeroute.backends.cpu.jit.private import object_file

        function = importlib.import_module(f"moeroute.backends.cpu.{module}").build(*variant)
        signature, parameters = inspect.signature(function), {}
        if is_kernel := "part" in signature.parameters:
            parameters = {name: kind_of(p.annotation) for name, p in [*signature.parameters.items()][2:]}
            function = _for_each_part(function, [*parameters.values()])
        result = types.void if signature.return_annotation is None else types.int64
        arguments = [types.int64] * (3 if is_kernel else len(signature.parameters))
        compiled = numba.cfunc(result(*arguments), error_model="numpy")(function)
        code = compiled.inspect_llvm()
    if ".const.picklebuf" in code:
        raise RuntimeError(f"{module}{variant} could raise an exception, which nothing would catch")
    unreachable = re.findall(r"^declare .*?@((?:numba|NRT)_\w+)", code, re.MULTILINE)
    return {"symbol": compiled.native_name, "parameters": parameters, "unreachable": unreachable}, object_file(compiled)


def _for_each_part(function: Callable[..., None], kinds: Sequence[str]) -> Callable[[int, int, int], None]:
    """What PyTorch's threads call, for a kernel `function(part, parts, *parameters)`."""
    from moeroute.backends.cpu.jit.floats import restore_float_mode, use_default_float_mode
    from moeroute.backends.cpu.jit.memory import read
    from moeroute.backends.cpu.jit.tracing import subroutine, traced
    from moeroute.backends.cpu.jit.values import F64, I64, Value

    kernel = subroutine(function)

    @traced
    def arguments(part: Value, frame: Value) -> list[Value]:
        words = (read(F64 if kind == FLOAT else I64, frame + 8, word) for word, kind in enumerate(kinds))
        return [part, read(I64, frame, 0), *words]

    def run(begin: int, end: int, frame: int) -> None:
        inherited = use_default_float_mode()
        for part in range(begin, end):
            kernel(*arguments(part, frame))
        restore_float_mode(inherited)

    return run
