"""Every private name of Triton that moeroute uses. Where one is missing, kernels take Triton's public launch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from moeroute.backends.triton.target import INTERPRETED

try:
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type
except ImportError:
    ASTSource = mangle_type = None

_VERIFIED_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")  # A change to the launcher's arguments need not raise.
_SCALAR_TYPES = {"int32": "i32", "int64": "i64", "float32": "fp32"}
_runtime_knobs = triton.knobs.runtime

# A binary's launcher takes these, and then a value for every parameter of the kernel, constants included.
LAUNCH_HEADER = (0, 1, 1, 0, 0, None, None, None, None)
PROGRAMS, STREAM, FUNCTION, METADATA = 0, 3, 4, 5
EntryPoint = tuple[Callable[..., None], int, Any, Any]
"""The launcher, its FUNCTION and METADATA, and the binary, which Triton would unload if it were collected."""


def entry_point(binary: Any) -> EntryPoint | None:
    """Load a compiled kernel onto the current device."""
    try:
        return binary.run, binary.function, binary.packed_metadata, binary  # Reading `run` loads it.
    except AttributeError:
        return None


def compile_directly(
    kernel: Any,
    types: Mapping[str, torch.dtype | str | None],
    constants: Mapping[str, Any],
    divisors: Mapping[str, int],
    options: Mapping[str, Any],
) -> EntryPoint | None:
    """`types` has each parameter in order: a tensor's dtype, the name of a scalar's type, or None for a constant."""
    if ASTSource is None or not triton.__version__.startswith(_VERIFIED_VERSIONS):
        return None
    signature = {name: _mangle(kind) for name, kind in types.items()}
    attributes = {(at,): [["tt.divisibility", divisors[name]]] for at, name in enumerate(types) if name in divisors}
    return entry_point(triton.compile(ASTSource(kernel, signature, constants, attributes), options=options))


def _mangle(kind: torch.dtype | str | None) -> str:
    if isinstance(kind, torch.dtype):
        return mangle_type(torch.empty(0, dtype=kind, device="meta"))
    return "constexpr" if kind is None else _SCALAR_TYPES[kind]


def has_launch_hooks() -> object:
    try:
        return _runtime_knobs.launch_enter_hook.calls or _runtime_knobs.launch_exit_hook.calls
    except AttributeError:  # A tool may have put a function or None in place of a chain of calls.
        hooks = [getattr(_runtime_knobs, name, True) for name in ("launch_enter_hook", "launch_exit_hook")]
        return any(getattr(hook, "calls", hook) for hook in hooks)


if INTERPRETED.value:

    def loop_bound(value: tl.tensor) -> Any:
        """The interpreter of Triton 3.6 cannot take a loaded value as a loop's bound."""
        try:
            return value.handle.data.item()
        except AttributeError:
            return value

else:

    @triton.jit
    def loop_bound(value: tl.tensor) -> Any:
        return value
