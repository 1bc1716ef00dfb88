"""From a kernel's source to machine code that runs without Numba."""

import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import numba
from numba import types


def compile_kernel(module: str, variant: Sequence[Any]) -> tuple[list[str], bytes]:
    """An object file, and the name of its entry point followed by those that it uses only to report an exception."""
    function = importlib.import_module(f"moeroute.backends.cpu.{module}").build(*variant)
    signature = inspect.signature(function)
    result = types.void if signature.return_annotation is None else types.int64
    compiled = numba.cfunc(result(*[types.int64] * len(signature.parameters)), error_model="numpy")(function)
    if ".const.picklebuf" in compiled.inspect_llvm():
        raise RuntimeError(f"{module}{variant} could raise an exception, which nothing would catch")
    external = (symbol.name for symbol in compiled._library._final_module.functions if symbol.is_declaration)
    unreachable = [name for name in external if name.startswith(("numba_", "NRT_"))]
    return [compiled.native_name, *unreachable], compiled._library._get_compiled_object()
