"""A stand-in for Triton's CUDA driver: kernels are compiled and launched on CPU tensors, but never run.

It needs a process with TRITON_INTERPRET=0, since Triton cannot compile where it interprets.
"""

import contextlib
import re
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from support import allocating_with

SHARED_BYTES = {75: 65_536, 80: 166_912, 86: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


class Binary(NamedTuple):
    source: object
    metadata: object
    device: int
    loader: threading.Thread

    def path(self, stage):
        return Path(get_cache_manager(self.metadata.hash).get_file(f"{self.metadata.name}.{stage}"))

    def constants(self):
        names = list(self.source.signature)
        return {names[position]: value for (position,), value in self.source.constants.items()}

    def instructions(self):
        """The PTX, without its debugging information."""
        code = self.path("ptx").read_text().partition(".file")[0]
        return [line for line in map(str.strip, re.sub(r"//.*|\.loc\b.*|\$L__tmp\d+:", "", code).splitlines()) if line]


class Launched(NamedTuple):
    binary: Binary
    programs: int
    device: int
    stream: int
    arguments: dict
    is_public: bool


class FakeGpu(threading.local):
    current = -1  # As in CUDA, each thread has its own device. This one is that of CPU tensors.

    def __init__(self, arch, launched, loaded):
        self.arch, self.launched, self.loaded = arch, launched, loaded
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[arch]},
            load_binary=lambda *_: (None, 1, 0, 0, 1024),  # No module, so none to unload.
        )

    @contextlib.contextmanager
    def device(self, index):
        outer, self.current = self.current, index
        try:
            yield
        finally:
            self.current = outer

    def get_current_device(self):
        return self.current

    def get_current_stream(self, device):
        return 100 + device

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def launcher_cls(self, source, metadata):
        binary = Binary(source, metadata, self.current, threading.current_thread())
        binary = self.loaded.setdefault((metadata.hash, self.current), binary)

        def run(x, y, z, stream, function, packed, description, enter, leave, *values):
            assert (y, z) == (1, 1)
            arguments = dict(zip(source.signature, values, strict=True))
            is_public = any(hasattr(value, "data_ptr") for value in values)
            self.launched.append(Launched(binary, x, self.current, stream, arguments, is_public))
            for hook in filter(None, (enter, leave)):
                hook(description)

        return run


@contextlib.contextmanager
def fake_gpu(arch=90):
    """Every call goes to the Triton back end, and its outputs are zeros."""
    from moeroute.backends.triton import compiler, launch

    for cache in compiler.direct_entry, compiler._jit, compiler._try_building:
        cache.cache_clear()
    gpu = FakeGpu(arch, [], {})
    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(torch.cuda, "device", gpu.device),
        mock.patch.object(launch, "current_cuda_device", gpu.get_current_device),
        mock.patch.object(launch, "current_cuda_stream", gpu.get_current_stream),
        mock.patch("moeroute.ops.dispatch.name_for", lambda *_: "triton"),
        allocating_with(lambda device, shape, strides, dtype: torch.zeros(shape, dtype=dtype)),
    ):
        yield gpu
