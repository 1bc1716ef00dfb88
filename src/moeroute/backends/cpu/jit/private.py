"""Every name of Numba's that moeroute uses and that is not in `numba`, `numba.types` or `numba.extending`."""

from typing import Any

import numba
from llvmlite import binding as llvm

from moeroute.runtime.errors import BackendUnavailable

try:
    from numba.core.registry import cpu_target
    from numba.core.typing.templates import AbstractTemplate, infer_global

    _context = cpu_target.target_context
    value_type = _context.get_value_type
    TRIPLE, CPU_NAME, FEATURES = _context.codegen().magic_tuple()
except (ImportError, AttributeError) as missing:
    raise BackendUnavailable(
        f"Numba {numba.__version__} lacks a name that the CPU kernels need: {missing}"
    ) from missing

__all__ = ["CPU_NAME", "FEATURES", "TRIPLE", "AbstractTemplate", "infer_global", "object_file", "value_type"]


def object_file(compiled: Any) -> bytes:
    """The machine code of a `numba.cfunc`. Numba has it already, but in public gives only the IR."""
    try:
        return compiled._library._get_compiled_object()
    except AttributeError:
        machine = llvm.Target.from_triple(TRIPLE).create_target_machine(CPU_NAME, FEATURES, opt=3, jit=True)
        return machine.emit_object(llvm.parse_assembly(compiled.inspect_llvm()))
