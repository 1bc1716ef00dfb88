"""Every kernel builds within shared memory and without spilling, and rows and weights move 16 bytes at a time.

Triton cannot compile in a process where it interprets, so this file also runs as a script that does the compiling.
"""

import itertools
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
from moeroute.ops.quantization import FORMATS
from support import Inputs
from support.quantized import CHECKPOINT_SCHEMES
from support.triton_calls import CALLS, DEEPSEEK, GPT_OSS, applying_experts, gating, moving_rows, run_compiled

triton = pytest.importorskip("triton")

ROW_KERNELS = {"_permute", "_unpermute", "_by_slot", "_by_chain"}
PRODUCT_KERNELS = {"_grouped_gemm", "_grouped_outer", "_clear_tail"}
# Other calls compile the same lines as these do, at other sizes.
RESIZED = {
    "gate of many tokens",
    "widest tile",
    "grouped route",
    "plan in two launches",
    "plan of many experts",
    "wide routing map",
    "float32 rows",
    "load-balancing loss",
    "experts with few rows",
}
MOST_SHARED_MEMORY = ["experts that learn", "int4 experts"]  # The largest tiles, and the most stages.


def calls_of_models():
    for model in MODELS.values():
        router = {"renormalize": model.renormalize} if model.groups is None else {**DEEPSEEK, "extras": ["bias"]}
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            yield partial(moving_rows, model.k, model.hidden, dtype)
            for count in (1, 64, 1000, 70_000):
                yield partial(gating, count, model.experts, model.k, dtype, function=moeroute.route, **router)
            yield partial(gating, 1, model.experts, model.k, dtype, backward=True, **router)


def calls_of_formats():
    schemes = dict.fromkeys([None, *FORMATS, *CHECKPOINT_SCHEMES])
    for scheme, dtype, count in itertools.product(schemes, (torch.bfloat16, torch.float16), (3, 70, 200)):
        options = GPT_OSS if scheme == "mxfp4" else {}
        yield partial(applying_experts, count, 1056, 544, dtype, learners=["tokens"], scheme=scheme, **options)


def copies_whole_vectors(binary):
    """Whether a thread takes 16 bytes at once of the largest tile of words, or else all of its share."""
    code = binary.path("ttgir").read_text()
    copies = re.findall(r"async_copy_global_to_local.*: tensor<(\d+)x(\d+)x!tt.ptr<i32>, (#\w+)>", code)
    words, layout = max((int(rows) * int(columns), layout) for rows, columns, layout in copies)
    at_once = int(re.search(rf"{layout} = #ttg.blocked<{{sizePerThread = \[(\d+)", code)[1])
    return at_once >= min(4, words // (32 * binary.metadata.num_warps))


def describe(binary):
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.path("cubin")], text=True)
    constants, ptx = binary.constants(), binary.path("ptx").read_text()
    return {
        "kernel": binary.metadata.name,
        "constants": str(constants),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "accesses": sorted(set(re.findall(r"\b(?:ld|st)\.global\S*", ptx))),
        "packed_vectors": copies_whole_vectors(binary) if getattr(constants.get("W"), "packing", None) else None,
        "whole_vectors": (0,) in binary.source.attrs and constants.get("HIDDEN", 1) % 16 == 0,
    }


def compile_calls(calls, arch):
    from fake_gpu import fake_gpu

    with (
        fake_gpu(arch) as gpu,
        mock.patch.object(moeroute.Plan, "trim", lambda plan: plan),  # No kernel has filled it.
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
    assert built and [binary for binary in built if binary["stack"]] == []
    for binary in built:
        assert binary["packed_vectors"] is not False, binary
        if binary["kernel"] in ROW_KERNELS and binary["whole_vectors"]:
            assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(binary["accesses"]), binary


@pytest.mark.parametrize(
    ("which", "arch"),
    [("options", 90), *(pytest.param("sizes", arch, marks=pytest.mark.slow) for arch in (75, 80, 86, 90, 100, 120))],
)
def test_every_kernel_and_option(which, arch):
    built, unused = binaries(which, arch), {75: PRODUCT_KERNELS, 90: set()}.get(arch, {"_clear_tail"})
    assert {binary["kernel"] for binary in built} == every_kernel() - unused
    assert any(binary["kernel"] in ROW_KERNELS and binary["whole_vectors"] for binary in built)
    assert_efficient(built)


def test_the_products_on_ampere_with_the_least_shared_memory():
    built = binaries("products", 86)
    assert any(binary["packed_vectors"] for binary in built)
    assert_efficient(built)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
def test_every_model_type_and_size_class(arch):
    assert_efficient(binaries("models", arch))


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 90, 100, 120])
def test_every_format_and_size_class(arch):
    assert_efficient(binaries("formats", arch))


if __name__ == "__main__":
    calls = {
        "options": lambda: [call for name, call in CALLS.items() if name not in RESIZED],
        "sizes": CALLS.values,
        "products": lambda: [CALLS[name] for name in MOST_SHARED_MEMORY],
        "models": calls_of_models,
        "formats": calls_of_formats,
    }
    print(json.dumps([*map(describe, compile_calls(calls[sys.argv[1]](), int(sys.argv[2])))]))
