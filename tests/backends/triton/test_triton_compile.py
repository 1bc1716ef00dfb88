"""Every kernel builds for Ampere and Hopper without spilling, and the row kernels move 16 bytes at a time.

Triton cannot compile in a process where it interprets, so this file also runs as a script that does the compiling.
"""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import moeroute
from moeroute.bench import MODELS
from support import Inputs
from support.triton_calls import CALLS, DEEPSEEK, gating, moving_rows, run_compiled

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


def describe(binary):
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.path("cubin")], text=True)
    constants = binary.constants()
    return {
        "kernel": binary.metadata.name,
        "constants": str(constants),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S*", binary.path("ptx").read_text()))),
        "whole_vectors": (0,) in binary.source.attrs and constants.get("HIDDEN", 1) % 16 == 0,
    }


def compile_calls(calls, arch):
    from fake_gpu import fake_gpu

    with (
        fake_gpu(arch) as gpu,
        mock.patch.object(moeroute.Plan, "trim", lambda plan: plan),  # No kernel has filled it.
        mock.patch("moeroute.backends.triton.gemm.grouped_mm._is_hopper", lambda device: arch == 90),
        mock.patch("torch.nn.functional.grouped_mm", lambda x, w, offs: x.new_zeros(len(x), w.shape[2])),
    ):
        for prepare in calls:
            prepare(Inputs(torch.device("cpu")))()
    return list(gpu.loaded.values())


def binaries(which, arch):
    return json.loads(run_compiled(__file__, which, str(arch)))


def every_kernel():
    sources = "".join(map(Path.read_text, Path(moeroute.__file__).parent.glob("backends/triton/*/*.py")))
    return set(re.findall(r"@Kernel\ndef (\w+)", sources))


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
    calls = CALLS.values() if sys.argv[1] == "options" else calls_of_models()
    print(json.dumps([*map(describe, compile_calls(calls, int(sys.argv[2])))]))
