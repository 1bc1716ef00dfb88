"""Every kernel builds for Ampere and Hopper without spilling, and the row kernels move 16 bytes at a time.

Triton cannot compile in a process where it interprets, so this file also runs as a script that does the compiling.
"""

import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import moeroute
from moeroute.bench import MODELS
from support import Inputs
from support.triton_calls import CALLS, DEEPSEEK, gating, moving_rows

triton = pytest.importorskip("triton")

ROW_KERNELS = {"_permute", "_unpermute", "_by_slot", "_by_chain"}


def calls_of_models():
    for model in MODELS.values():
        router = {"renormalize": model.renormalize} if model.groups is None else {**DEEPSEEK, "extras": ["bias"]}
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            yield partial(moving_rows, model.k, model.hidden, dtype)
            for count in (1, 64, 1000, 70_000):
                yield partial(gating, count, model.experts, model.k, dtype, function=moeroute.route, **router)
            yield partial(gating, 1, model.experts, model.k, dtype, backward=True, **router)


def describe(variant, binary):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": binary.name,
        "constants": str(variant.constants),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S*", binary.asm["ptx"]))),
    }


def compile_calls(calls, arch):
    """Make the calls on CPU tensors with every launch replaced by a compilation."""
    from moeroute.backends.triton.launch import Variant

    built, target = {}, triton.backends.compiler.GPUTarget("cuda", arch, 32)

    def build(variant, programs, tensors, *scalars):
        present = [(name, x) for name, x in zip(variant.kernel.arg_names, tensors, strict=False) if x is not None]
        aligned = all(x.data_ptr() % (variant.multiples.get(name, 1) * x.itemsize) == 0 for name, x in present)
        binary = variant.compile([None if x is None else x.dtype for x in tensors], aligned, target)
        whole = aligned and variant.constants.get("HIDDEN", 1) % 16 == 0
        if binary.hash not in built:
            built[binary.hash] = describe(variant, binary) | {"whole_vectors": whole}

    def zeros(like, shape, dtype):
        return like.new_zeros(shape, dtype=dtype)

    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # The permission to take CPU tensors is remembered.
        moeroute.backends.for_device("triton", torch.device("cpu"))
    with (
        mock.patch.object(Variant, "launch", build),
        mock.patch("moeroute.backends.triton.routing.gate_wide.empty", zeros),  # PyTorch indexes by one of these.
        mock.patch.object(moeroute.Plan, "trim", lambda plan: plan),  # No kernel has filled it.
        mock.patch("moeroute.backends.triton.gemm.grouped_mm._is_hopper", lambda device: arch == 90),
        mock.patch("torch.nn.functional.grouped_mm", lambda x, w, offs: x.new_zeros(len(x), w.shape[2])),
        moeroute.use_backend("triton"),
    ):
        for prepare in calls:
            prepare(Inputs(torch.device("cpu")))()
    return list(built.values())


def binaries(which, arch):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, __file__, which, str(arch)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def every_kernel():
    package = importlib.import_module("moeroute.backends.triton")
    names = {module.name for module in pkgutil.iter_modules(package.__path__)}
    sources = "".join(Path(package.__path__[0], f"{name}.py").read_text() for name in names)
    return set(re.findall(r"def (\w+)\([^)]*OVERLAP[^)]*\)", sources)) - {"await_inputs"}


def assert_efficient(built):
    assert [binary for binary in built if binary["stack"]] == []
    row_kernels = [binary for binary in built if binary["kernel"] in ROW_KERNELS and binary["whole_vectors"]]
    assert row_kernels
    for binary in row_kernels:
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(binary["accesses"]), binary


@pytest.mark.parametrize("arch", [80, 90])
def test_every_kernel_and_option(arch):
    built = binaries("options", arch)
    assert {binary["kernel"] for binary in built} == every_kernel() - ({"_clear_tail"} if arch != 90 else set())
    assert_efficient(built)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_every_model_type_and_size_class(arch):
    assert_efficient(binaries("models", arch))


if __name__ == "__main__":
    print(
        json.dumps(compile_calls(CALLS.values() if sys.argv[1] == "options" else calls_of_models(), int(sys.argv[2])))
    )
