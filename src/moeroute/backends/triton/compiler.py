"""Building a kernel's binaries, for the direct launch and for Triton's public one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import triton

from moeroute.backends.triton import private
from moeroute.backends.triton.overlap import FIRST_OVERLAPPING_ARCH
from moeroute.backends.triton.target import INTERPRETED
from moeroute.runtime.errors import BackendUnavailable
from moeroute.runtime.loading import uninterrupted

Result = TypeVar("Result")

_INTERPRETED_ARCH = 80


class Specialization(NamedTuple):
    """All that a binary depends on, but for whether the tensors are aligned. Pairs start with a parameter's name."""

    function: Callable[..., None]
    jit: Any
    device: int
    types: tuple[tuple[str, torch.dtype | str | None], ...]  # As `private.compile_directly` takes them.
    constants: tuple[tuple[str, Any], ...]  # With None for each absent tensor.
    multiples: tuple[tuple[str, int], ...]
    warps: int
    registers: int | None

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {name: kind for name, kind in self.types if isinstance(kind, torch.dtype)}

    def divisors(self, aligned: bool) -> dict[str, int]:
        """What the compiler may count on: for a tensor, in bytes."""
        dtypes = self.dtypes
        return {
            name: multiple * dtypes[name].itemsize if name in dtypes else multiple
            for name, multiple in self.multiples
            if aligned or name not in dtypes
        }


# Never evicted, here or below: a captured graph may hold any binary.
@functools.cache
def direct_entry(specialization: Specialization, aligned: bool) -> private.EntryPoint | None:
    """None where this Triton can only be launched in public."""

    def build(overlap: bool) -> private.EntryPoint | None:
        types = dict(specialization.types, OVERLAP=None)
        constants = dict(specialization.constants, OVERLAP=overlap)
        divisors, options = specialization.divisors(aligned), _options(specialization, overlap)
        return private.compile_directly(specialization.jit, types, constants, divisors, options)

    return _build_on(specialization.device, build)


def public_entry(specialization: Specialization, aligned: bool, scalars: Mapping[str, Any]) -> Callable[..., None]:
    """A function of the number of programs and the arguments that `scalars` leaves, by name."""
    types, divisors = dict(specialization.types), specialization.divisors(aligned)
    # Left to itself, Triton would compile again for some values of each integer and of each address.
    ignored = tuple(name for name, kind in types.items() if kind is not None and name not in divisors)

    def build(overlap: bool) -> Callable[..., None]:
        kernel = _jit(specialization.function, ignored)
        fixed = dict(specialization.constants, **scalars, OVERLAP=overlap, **_options(specialization, overlap))
        stand_ins = {name: specialization.dtypes.get(name, 0) for name in types if name not in fixed}
        named = {**stand_ins, **fixed}
        # Only by position can a dtype stand in for a tensor.
        private.entry_point(kernel.warmup(*[named.pop(name) for name in types], grid=(1,), **named))
        return lambda programs, /, **arguments: kernel[(programs,)](**arguments, **fixed)

    return _build_on(specialization.device, build)


@functools.cache
def _jit(function: Callable[..., None], ignored: tuple[str, ...]) -> Any:
    return triton.JITFunction(function, do_not_specialize=ignored)


def _options(specialization: Specialization, overlap: bool) -> dict[str, Any]:
    return {
        "num_warps": specialization.warps,
        "maxnreg": specialization.registers,
        "num_stages": 1,
        # The compiler would fuse a multiply and an add in one tile shape and not in another, and so change the bits.
        "enable_fp_fusion": False,
        "sanitize_overflow": False,  # Its checks take long to generate, and are dropped outside debug mode.
        "launch_pdl": overlap,
    }


def _build_on(device: int, build: Callable[[bool], Result]) -> Result:
    """`build` is told whether launches overlap on that device."""
    return _on(device, lambda: build(_current_architecture() >= FIRST_OVERLAPPING_ARCH))


def _on(device: int, work: Callable[[], Result]) -> Result:
    def work_there() -> Result:
        with torch.cuda.device(device):  # Each thread has its own current device.
            return work()

    return uninterrupted(work_there)


def _current_architecture() -> int:
    return triton.runtime.driver.active.get_current_target().arch


def index_of(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def architecture(device: torch.device) -> int:
    """90 for sm_90. Raises `BackendUnavailable` if Triton cannot build for the device."""
    found = _INTERPRETED_ARCH if INTERPRETED.value else _try_building(index_of(device))
    if isinstance(found, str):
        raise BackendUnavailable(found)
    return found


def _nothing() -> None:
    pass


@functools.cache
def _try_building(device: int) -> int | str:
    """The architecture, or why not. Kernels are built when they first run, which is too late to change back end."""

    def build() -> int | str:
        try:
            triton.JITFunction(_nothing).warmup(grid=(1,))
            return _current_architecture()
        except Exception as error:  # A missing C compiler, a missing header and an unknown GPU each have their own.
            return f"Triton cannot build kernels here ({type(error).__name__}: {error})"

    return _on(device, build)
