"""Compiling and launching kernels, and allocating for them, in as little host time as possible."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import mangle_type

from moeroute.runtime.shortcut import Allocation, recorder, step

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
VECTOR_BYTES = 16  # The widest load or store of one thread.
WARP = 32
_FIRST_OVERLAPPING_ARCH = 90
_FEW_PROGRAMS = tl.constexpr(132)  # One for each multiprocessor of an H100.
_binaries: list[Any] = []  # A captured graph can outlive any cache, and Triton unloads a binary that it collects.


@functools.cache
def _allocator(device: int) -> Callable[..., Tensor]:
    current_device = torch._C._cuda_getDevice

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if current_device() == device:
            return _empty_strided_cuda(shape, strides, dtype)  # Inductor's allocator, which skips the dispatcher.
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))

    return allocate


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not like.is_cuda or len(shape) > 2:
        return like.new_empty(shape, dtype=dtype)
    allocate = _allocator(like.get_device())
    tensor = allocate(tuple(shape), (shape[1] or 1, 1) if len(shape) == 2 else (1,), dtype)
    if recorder.steps is not None:
        recorder.steps.append(Allocation(tensor, allocate))
    return tensor


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def vector_width(itemsize: int, lengths: int) -> int:
    """How many elements one access can move, given the bitwise or of all row strides and row lengths."""
    return math.gcd(VECTOR_BYTES // itemsize, lengths)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every kernel's first statement: wait until all earlier work is done, then let the next kernel start up."""
    if OVERLAP:
        gdc_wait()
        # On a busy GPU the next kernel's programs would crowd onto whichever multiprocessors had room.
        if tl.num_programs(0) <= _FEW_PROGRAMS:
            gdc_launch_dependents()


class Variant:
    """A kernel with its constants fixed.

    The kernel's parameters are its tensors, then scalars annotated with their types, then the constants, then OVERLAP.
    Triton's own launch would inspect each argument on every call, and compile again for some values of each integer.

    `multiples` promises what each named scalar is a multiple of. For a tensor it is what the address, in elements, is
    usually a multiple of: a call in which one is not gets a second binary that counts on none.
    """

    def __init__(
        self,
        kernel: Any,
        warps: int,
        multiples: Mapping[str, int] | None = None,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        self.kernel, self.multiples, self.constants = kernel, multiples or {}, constants
        # The compiler would fuse a multiply and an add in one tile shape and not in another, and so change the bits.
        self._options = {"num_warps": warps, "maxnreg": registers, "num_stages": 1, "enable_fp_fusion": False}
        self._launchers: dict[tuple[Any, ...], Callable[..., None]] = {}

    def launch(self, programs: int, tensors: Sequence[Any], *scalars: float) -> None:
        """Run on the current stream of the first tensor's device. With no programs, only compile."""
        if INTERPRETED.value:
            with numpy.errstate(all="ignore"):
                self.kernel[(programs,)](*tensors, *scalars, **self.constants, OVERLAP=False)
            return
        key: tuple[Any, ...] = (
            tensors[0].get_device(),
            *[None if tensor is None else tensor.dtype for tensor in tensors],
        )
        launcher = self._launchers.get(key) or self._launchers.setdefault(key, self._launcher(*key))
        step(launcher, programs, scalars, *tensors)

    def compile(self, dtypes: Sequence[torch.dtype | None], aligned: bool, target: GPUTarget) -> Any:
        """Build the binary for tensors of these dtypes. This needs no GPU."""
        overlap = target.arch >= _FIRST_OVERLAPPING_ARCH
        constants = {**self.constants, "OVERLAP": overlap}
        signature, attributes = {}, {}
        for position, parameter in enumerate(self.kernel.params):
            name, multiple = parameter.name, self.multiples.get(parameter.name)
            if position >= len(dtypes):
                signature[name] = "constexpr" if name in constants else parameter.annotation_type
            elif (dtype := dtypes[position]) is None:
                signature[name], constants[name], multiple = "constexpr", None, None
            else:
                signature[name] = mangle_type(torch.empty(0, dtype=dtype, device="meta"))
                multiple = multiple * dtype.itemsize if multiple and aligned else None
            if multiple:
                attributes[position,] = [["tt.divisibility", multiple]]
        source = ASTSource(self.kernel, signature, constants, attributes)
        return triton.compile(source, target, {**self._options, "launch_pdl": overlap})

    def _launcher(self, device: int, *dtypes: torch.dtype | None) -> Callable[..., None]:
        """A function that takes only the address from each tensor, so that a shortcut can repeat it."""
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        unused = (None,) * (len(self.constants) + 1)  # Triton wants something in place of each constant.
        low_bits = [
            (position, self.multiples[name] * dtype.itemsize - 1)
            for position, (name, dtype) in enumerate(zip(self.kernel.arg_names, dtypes, strict=False))
            if dtype is not None and name in self.multiples
        ]

        @functools.cache
        def load(aligned: bool) -> tuple[Any, ...]:
            binary = self.compile(dtypes, aligned, triton.runtime.driver.active.get_current_target())
            _binaries.append(binary)
            return binary.run, binary.function, binary.packed_metadata  # Reading `run` loads it.

        def launch(programs: int, scalars: Sequence[float], *tensors: Any) -> None:
            if current_device() != device:
                with torch.cuda.device(device):
                    return launch(programs, scalars, *tensors)
            addresses: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            stray = 0
            for position, bits in low_bits:
                stray |= addresses[position] & bits
            run, function, metadata = load(not stray)
            stream = current_stream(device)
            run(programs, 1, 1, stream, function, metadata, None, None, None, *addresses, *scalars, *unused)

        return launch
