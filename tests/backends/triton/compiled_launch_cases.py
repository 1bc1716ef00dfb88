"""The branches of the launcher that only CUDA tensors take. `test_launch.py` runs these where Triton compiles."""

import contextlib
import gc
import importlib
import re
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from fake_gpu import FakeGpu, fake_gpu
from torch.nn.functional import silu
from triton.backends.nvidia.compiler import CUDABackend

import moeroute
from moeroute import ArgumentError
from moeroute.backends.protocol import SCORINGS
from moeroute.backends.triton import launch, private
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from support import Inputs
from support.triton_calls import CALLS

CPU = torch.device("cpu")


@Kernel
def _scale(
    x: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    factor: tl.float32,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    cell = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    values = tl.load(x + cell) * factor + count
    if shift is not None:
        values += tl.load(shift)
    tl.store(out + cell, values)


def scaling(device=CPU, **options):
    variant = _scale.variant(1, {"x": 4, "stride": 4}, registers=64, BLOCK=128)
    tensors = {"x": torch.float32, "shift": None, "out": torch.float32}
    return variant.bind(device, "out count shift x", **tensors, stride=128, factor=2.0, **options)


@pytest.fixture
def gpu():
    with fake_gpu() as gpu:
        yield gpu


@pytest.fixture(params=["direct", "public"])
def is_public(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(triton, "__version__", "3.10.0")
    return request.param == "public"


@pytest.fixture
def x():
    return torch.zeros(256)


def test_arguments_reach_their_parameters(gpu, is_public, x):
    out = torch.zeros(256)
    scaling()(2, out, 7, None, x)
    ((_, programs, _, _, arguments, was_public),) = gpu.launched
    addresses = [arguments[name].data_ptr() if is_public else arguments[name] for name in ("x", "out")]
    assert (was_public, programs, addresses) == (is_public, 2, [x.data_ptr(), out.data_ptr()])
    assert [arguments[name] for name in ("shift", "count", "stride", "factor")] == [None, 7, 128, 2.0]


@pytest.mark.parametrize("arch", [80, 90])
def test_compile_options(is_public, x, arch):
    with fake_gpu(arch) as gpu:
        scaling()(1, x, 7, None, x)
    (binary,) = gpu.loaded.values()
    options = binary.metadata
    assert (options.num_warps, options.maxnreg, options.num_stages, options.enable_fp_fusion) == (1, 64, 1, False)
    assert options.launch_pdl == any("griddepcontrol.wait" in line for line in binary.instructions()) == (arch == 90)


def test_a_kernel_compiles_once_on_first_use_and_not_in_the_main_thread(gpu, is_public, x):
    run = scaling()
    run(0, x, 0, None, x)
    assert not gpu.loaded and not gpu.launched
    for count in 1, 16, 17:
        run(1, x, count, None, x)
        scaling()(1, x[1:], count, None, x)
    (binary,) = gpu.loaded.values()
    assert binary.loader is not threading.main_thread()


def test_an_executor_compiles_when_it_is_prepared(gpu, is_public):
    executor = moeroute.prepare_unpermute_with_ep(torch.zeros(8, 64), torch.arange(8), None, 2, (0, 8))
    (binary,) = gpu.loaded.values()
    assert not gpu.launched
    executor.run()
    assert [launched.binary for launched in gpu.launched] == [binary]


def test_a_misaligned_address_gets_a_binary_that_counts_on_none(gpu, is_public, x):
    run = scaling()
    for offset in 0, 1, 2, 4:
        run(1, x, 7, None, x[offset:])
    loads_vectors = [any("ld.global.v4" in line for line in each.binary.instructions()) for each in gpu.launched]
    assert loads_vectors == [True, False, False, True]


def test_a_launch_goes_to_the_stream_of_its_own_device(gpu, is_public, x):
    for index in 1, 0:
        scaling(torch.device("cuda", index))(1, x, 7, None, x)
    assert [(each.binary.device, each.device, each.stream) for each in gpu.launched] == [(1, 1, 101), (0, 0, 100)]
    assert gpu.current == -1


@pytest.mark.parametrize("offset", [0, 4, 129])
def test_freed_memory_is_refused(gpu, is_public, x, offset):
    freed = torch.zeros(512)[offset:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match=r"^x must be .* freed"):
        scaling()(1, x, 7, None, freed)
    assert not gpu.launched


def test_only_low_addresses_are_looked_into(gpu):
    real = SimpleNamespace(data_ptr=lambda: 0x7F00_0000_0000)
    with mock.patch.object(launch, "check_storage", side_effect=AssertionError):
        scaling()(1, real, 7, None, real)
    scaling()(1, torch.zeros(0), 7, None, real)
    assert len(gpu.launched) == 2


def test_a_launch_keeps_no_tensor(gpu, is_public):
    run, x = scaling(), torch.zeros(256)
    reference = weakref.ref(x)
    gc.disable()
    try:
        run(1, x, 7, None, x)
        gpu.launched.clear()
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_threads_share_a_launch(gpu, is_public, x):
    run = scaling()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: run(count, x, count, None, x), range(1, 400)))
    assert sorted((each.programs, each.arguments["count"]) for each in gpu.launched) == [(n, n) for n in range(1, 400)]


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_launch_hooks_are_called_while_they_are_set(gpu, x, name, is_chained):
    run, seen = scaling(), []
    hook = lambda description: seen.append(description.get()["name"])  # noqa: E731
    chain = triton.knobs.HookChain()
    chain.add(hook)
    run(1, x, 7, None, x)
    with mock.patch.object(triton.knobs.runtime, name, chain if is_chained else hook):
        run(1, x, 7, None, x)
    run(1, x, 7, None, x)
    assert seen == ["_scale"]
    assert [each.is_public for each in gpu.launched] == [False, True, False]


def test_a_hook_of_none_is_no_hook(gpu, x):
    with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", None):
        scaling()(1, x, 7, None, x)
    assert [each.is_public for each in gpu.launched] == [False]


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (FakeGpu, "get_current_target", RuntimeError("Failed to find C compiler")),
        (CUDABackend, "make_cubin", triton.runtime.errors.PTXASError("sm_90a is not defined for option 'gpu-name'")),
    ],
)
def test_where_triton_cannot_build_the_reference_serves_with_one_warning(
    gpu, monkeypatch, tmp_path, owner, name, error
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with mock.patch.object(owner, name, side_effect=error) as failing, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        logits = torch.tensor([[0.0, 2.0, 1.0]], requires_grad=True)
        weights, ids = moeroute.gate(logits, 1)
        out = moeroute.apply_experts(torch.ones(1, 2), ids, weights, torch.ones(3, 2, 2), torch.ones(3, 2, 1))
        out.sum().backward()
    (warning,) = caught
    assert str(error) in str(warning.message) and failing.call_count == 1 and not gpu.launched
    assert ids.tolist() == [[1]] and logits.grad.all()
    torch.testing.assert_close(out, (2 * silu(torch.tensor(2.0)) * logits.softmax(1)[0, 1]).expand(1, 2))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_no_score_is_flushed_to_zero(gpu, scoring):
    """The interpreter never flushes, so only the instructions can tell."""
    moeroute.gate(torch.zeros(1, 32), 3, scoring=scoring, groups=moeroute.Groups(4, 2, 1))
    (binary,) = gpu.loaded.values()
    flushing = [line for line in binary.instructions() if line.startswith("ex2.approx.ftz")]
    assert len(flushing) == (scoring == "softmax")  # A thread's one term of the sum.


def public_and_direct(call, losing_a_name):
    """Each kernel that `call` launches without the name, beside the one that it launches with it."""
    with fake_gpu() as intact:
        call()
    with fake_gpu() as changed, losing_a_name:
        call()
    assert changed.launched
    assert all(each.is_public for each in changed.launched) and not any(each.is_public for each in intact.launched)
    return [(ours.binary, theirs.binary) for ours, theirs in zip(changed.launched, intact.launched, strict=True)]


# Triton uses these names itself, so each is hidden from our code alone.
@contextlib.contextmanager
def without_import(module, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, name)
        importlib.reload(private)
    try:
        yield
    finally:
        importlib.reload(private)


def without_attribute(name, compile=triton.compile):
    def compile_without(*arguments, **options):
        binary = compile(*arguments, **options)
        return SimpleNamespace(**{key: getattr(binary, key) for key in ENTRY_POINT if key != name})

    return mock.patch.object(triton, "compile", compile_without)


ENTRY_POINT = ("run", "function", "packed_metadata")
LOSSES = {
    "ASTSource": partial(without_import, triton.compiler, "ASTSource"),
    "mangle_type": partial(without_import, triton.runtime.jit, "mangle_type"),
    **{name: partial(without_attribute, name) for name in ENTRY_POINT},
    "hooks": partial(mock.patch.object, private, "_runtime_knobs", object()),
    "calls": partial(mock.patch.object, triton.knobs.runtime, "launch_enter_hook", lambda description: None),
    "version": partial(mock.patch.object, triton, "__version__", "4.0.0"),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_without_a_private_name_the_same_instructions_run(lose):
    for public, direct in public_and_direct(CALLS["route"](Inputs(CPU)), lose()):
        assert public.instructions() == direct.instructions()


def test_the_public_launch_copies_other_types_as_words():
    tokens, ids = torch.zeros(3, 16, dtype=torch.complex128), torch.zeros(3, 2, dtype=torch.int32)
    call = partial(moeroute.moe_token_permute_with_ep, tokens, ids, (0, 6))
    for public, direct in public_and_direct(call, LOSSES["version"]()):
        assert public.instructions() == direct.instructions()


@pytest.mark.parametrize(("hidden", "stride", "rows_learn"), [(1000, 1000, False), (64, 66, True)])
def test_the_public_launch_sums_the_weights_gradient_in_the_same_order(hidden, stride, rows_learn):
    plan = moeroute.Plan(*(torch.zeros(shape, dtype=torch.int32) for shape in ((3, 2), 6, 4, 4)))
    rows = torch.zeros(6, stride, dtype=torch.bfloat16)[:, :hidden].requires_grad_(rows_learn)
    weights, grad = torch.zeros(3, 2, requires_grad=True), torch.zeros(3, hidden, dtype=torch.bfloat16)
    _, by_slot = public_and_direct(lambda: moeroute.unpermute(rows, plan, weights).backward(grad), LOSSES["version"]())
    public, direct = (re.findall(r"#ttg\.blocked<.*", binary.path("ttgir").read_text()) for binary in by_slot)
    assert public and public == direct
