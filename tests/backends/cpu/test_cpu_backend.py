"""What is particular to the CPU kernels: other processors, the cache, threads and forks, and memory."""

import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moeroute
from moeroute import Groups
from moeroute.backends import cpu
from moeroute.backends.cpu.jit.cache import _loaded
from moeroute.backends.cpu.launch import Kernel
from moeroute.runtime import cache
from moeroute.verify import accuracy, formulas
from support import Inputs, allocating_with, assert_same_bits, each_dtype, guard_outputs
from support.experts import experts_problem

AVX2 = "+64bit,+avx,+avx2,+bmi,+bmi2,+cmov,+f16c,+fma,+lzcnt,+popcnt,+sse,+sse2,+sse3,+sse4.1,+sse4.2,+ssse3"
AVX512 = "+avx512f,+avx512bw,+avx512vl,+avx512dq"
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
SHOWING = """
from moeroute.backends.cpu.jit.debugging import show
from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.values import F32

def build():
    def showing(part: int, parts: int, x: Pointer) -> None:
        show("100% of x", load(F32, 2, x))
        show("parts", parts)

    return showing
"""
TARGETS = {
    "host": {},
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
}


def run(*scenarios, **environment):
    command = [sys.executable, "-m", "support.cpu_scenarios", *scenarios]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        command, env=variables, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    "target", ["host", *(pytest.param(name, marks=pytest.mark.slow) for name in ("generic", "avx2"))]
)
def test_every_kernel_on_each_target_with_inputs_at_the_end_of_a_page(target):
    if target == "avx2" and not HAS_AVX512:
        pytest.skip("this processor has AVX2 as its own target, or cannot run it")
    run("kernels", **TARGETS[target])


@pytest.mark.skipif(HAS_AVX512, reason="this processor has sixteen lanes of its own")
@pytest.mark.parametrize("scenario", ["packed_products", pytest.param("kernels", marks=pytest.mark.slow)])
def test_kernels_with_sixteen_lanes(tmp_path, scenario):
    run("sixteen_lanes", scenario, MOEROUTE_CACHE_DIR=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["+avxvnni", AVX512, f"{AVX512},+avx512vnni,+avx512bf16"])
def test_the_products_compile_for_other_processors(extra):
    run("products_compile", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=f"{AVX2},{extra}")


def test_a_kernel_can_show_its_values(tmp_path, monkeypatch, capfd):
    (tmp_path / "showing.py").write_text(SHOWING)
    monkeypatch.setattr(cpu, "__path__", [*cpu.__path__, str(tmp_path)])
    monkeypatch.setenv("MOEROUTE_CACHE_DIR", str(tmp_path))
    Kernel("showing").bind("x")(1, torch.tensor([0.5, -2]))
    assert capfd.readouterr().err == "100% of x: 0.5 -2\nparts: 1\n"


def test_eight_threads_from_a_cold_cache(tmp_path):
    run("threads", MOEROUTE_CACHE_DIR=tmp_path)


def test_data_loader_workers():
    run("data_loader")


def test_a_fork_during_a_compile(tmp_path):
    run("fork_during_compile", MOEROUTE_CACHE_DIR=tmp_path)


def test_a_damaged_cache_is_rebuilt(tmp_path):
    assert run("plan", MOEROUTE_CACHE_DIR=tmp_path) == "compiled"
    run("sort", MOEROUTE_CACHE_DIR=tmp_path)
    swapped, truncated, zeroed = sorted(tmp_path.iterdir())
    swapped.write_bytes(zeroed.read_bytes())
    zeroed.write_bytes(zeroed.read_bytes()[:200].ljust(zeroed.stat().st_size, b"\0"))
    truncated.write_bytes(truncated.read_bytes()[:10])
    assert [run(name, MOEROUTE_CACHE_DIR=tmp_path) for name in ("plan", "sort", "plan")] == [
        "compiled",
        "compiled",
        "loaded",
    ]


def test_an_unwritable_cache_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # Unlike a read-only folder, this stops root too.
    assert run("plan", MOEROUTE_CACHE_DIR=tmp_path / "file" / "cache") == "compiled"


@pytest.mark.parametrize(
    "setting",
    ["NUMBA_DISABLE_JIT=1", "NUMBA_OPT=0", "NUMBA_DEBUGINFO=1", "NUMBA_BOUNDSCHECK=1", "PYTHONWARNINGS=error"],
)
def test_settings_that_are_meant_for_other_code(tmp_path, setting):
    assert run("plan", MOEROUTE_CACHE_DIR=tmp_path, **dict([setting.split("=")])) == "compiled"


@pytest.mark.parametrize("scenario", ["interrupted", "without_numbas_object_files", "without_numbas_internals"])
def test_a_first_call_that_meets_trouble(tmp_path, scenario):
    run(scenario, MOEROUTE_CACHE_DIR=tmp_path)


def test_a_kernel_can_be_loaded_while_python_exits():
    assert run("sort") and run("at_exit").endswith("[1, 0]")


def test_flushing_subnormals_in_pytorch_changes_no_bit():
    run("flushed")


def test_other_python_threads_run_during_a_kernel(one_thread):
    """Only a thread that runs meanwhile can see the first column of the sum written and the last not."""
    rows, index = torch.ones(1, 2**20), torch.zeros(600, dtype=torch.int32)
    executor = moeroute.prepare_unpermute_with_ep(rows, index, None, 600, (0, 1))
    out, seen = executor.out.numpy()[0], set()
    worker = threading.Thread(target=lambda: [(out.fill(0), executor.run()) for _ in range(5)])
    worker.start()
    while worker.is_alive():
        seen.add(tuple(out[:: len(out) - 1].tolist()))
    assert (600, 0) in seen


def test_scratch_does_not_pile_up_over_calls():
    alive, most = weakref.WeakSet(), []

    def empty(device, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        alive.add(tensor.untyped_storage())
        most[-1] = max(most[-1], len(alive))
        return tensor

    with allocating_with(empty):
        for count in 10, *[3000] * 6:
            most.append(0)
            moeroute.apply_experts(*experts_problem(Inputs("cpu"), count, 3, 3, 32, 16))
    assert len(set(most)) == 1


def test_arguments_are_checked_by_name_number_and_kind():
    kernel, ids, out = Kernel("routing.kernels.sort"), torch.tensor([5, 1], dtype=torch.int32), torch.empty(2, 2).int()
    tensors = "ids slot_to_row row_to_slot"
    for names, sizes, fixed in [
        (tensors, "slots", {}),
        (tensors, "slots", {"itemsize": 4, "slots": 2}),
        (tensors, "slots", {"itemsize": 4, "stable": 1}),
        (tensors, "slots", {"itemsize": 4.0}),
        (tensors, "slots", {"itemsize": ids}),
        (f"{tensors} slots", "", {"itemsize": 4}),
        ("ids slot_to_row", "slots", {"itemsize": 4, "row_to_slot": None}),
    ]:
        with pytest.raises(TypeError, match="sort"):
            kernel.bind(names, sizes, **fixed)
    launch = kernel.bind("row_to_slot ids slot_to_row", "itemsize slots")
    for wrong in (out[0], ids, out[1], 4), (out[0], None, out[1], 4, 2), (out[0], 7, out[1], 4, 2), (*out, ids, 4, 2.0):
        with pytest.raises(TypeError):
            launch(1, *wrong)
    launch(1, out[0], ids, out[1], 4, 2)
    assert out.tolist() == [[1, 0], [1, 0]]


def test_importing_loads_no_compiler():
    heavy = {"numba", "llvmlite", "triton", "typer", "rich", "transformers", "torch._dynamo", "sympy"}
    code = (
        f"import sys, torch; before = set(sys.modules); import moeroute; print((set(sys.modules) - before) & {heavy})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_new_batch_size_compiles_nothing():
    def step(count):
        logits, tokens = torch.randn(count, 300, requires_grad=True), torch.randn(count, 70, requires_grad=True)
        weights, _, plan = moeroute.route(logits, 2)
        moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights).sum().backward()

    step(1)
    loaded = set(_loaded)
    for count in (*range(301), 20_000):
        step(count)
    assert set(_loaded) == loaded


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"renormalize": True, "scale": 2.5}),
        (torch.float32, {"scoring": "sigmoid", "renormalize": True, "groups": Groups(8, 4, 2), "bias": True}),
    ],
)
def test_both_gate_kernels_give_the_same_bits(dtype, options):
    """A lone token with many experts goes to one kernel, and a batch to the other."""
    inputs = Inputs("cpu")
    logits = inputs.sprinkle(inputs.normal(200, 504, dtype=dtype, spread=9), [torch.nan, torch.inf, -0.0], 3e-4)
    options = options | ({"bias": inputs.normal(504)} if "bias" in options else {})
    alone = zip(*(moeroute.gate(row[None], 7, **options) for row in logits), strict=True)
    assert_same_bits(moeroute.gate(logits, 7, **options), [torch.cat(parts) for parts in alone])


@pytest.mark.parametrize(("experts", "k"), [(8, 8), (60, 1), (60, 4), (256, 8), (500, 10), (512, 16), (3000, 8)])
@pytest.mark.parametrize("centre", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("spread", [3, 3000, 300_000])
def test_float32_logits_that_differ_only_in_their_lowest_bits(experts, k, centre, spread):
    steps = Inputs("cpu").integers(0, spread, 500, experts)
    logits = (torch.tensor(centre).view(torch.int32) + steps).view(torch.float32)
    assert_same_bits(moeroute.gate(logits, k).expert_ids, formulas.ranked(logits)[:, :k].int())


@each_dtype
@pytest.mark.parametrize("experts", [1025, 1087, 4096])
def test_a_few_choices_from_long_rows(dtype, experts):
    inputs = Inputs("cpu")
    logits = inputs.sprinkle(inputs.normal(60, experts, dtype=dtype), [torch.nan, torch.inf, -torch.inf], 3e-4)
    logits[:20, -40:] += 3  # In the last block, which overlaps the one before.
    logits[20:30, ::16] += 3  # All in one bucket.
    logits[30:40] = logits[30:40].round()
    for k in 1, 7, 16:
        assert accuracy.judge_gate(moeroute.gate(logits, k), logits, k).passed


@pytest.mark.parametrize("experts", [100, 512, 65_536])
def test_a_softmax_keeps_the_terms_that_are_each_lost_beside_the_largest(experts):
    logits = torch.linspace(-18, -15, 40)[:, None].repeat(1, experts)
    logits[:, 0] = 0
    assert accuracy.judge_gate(moeroute.gate(logits, 2), logits, 2).passed


@pytest.mark.parametrize("experts", [2, 3, 8, 17, 9001])
def test_a_loss_gradient_keeps_to_its_threads_rows(experts):
    inputs, count = Inputs("cpu"), 3 + 20_000 // experts
    logits, mask = inputs.normal(count, experts).requires_grad_(), inputs.flags(count, share=0.8)
    ids = inputs.integers(0, experts, count, 2).masked_fill(~mask[:, None], -1)
    for name, argument in ("load_balancing_loss", ids), ("z_loss", mask):
        with guard_outputs():
            found, wanted = (
                torch.autograd.grad(getattr(m, name)(logits, argument), logits) for m in (moeroute, formulas)
            )
        assert accuracy.judge_by_row(found[0], wanted[0].double()).passed and not found[0][~mask].any()


@each_dtype
def test_short_rows_of_every_length(dtype, one_thread):
    inputs = Inputs("cpu")
    sizes = [(150, hidden) for hidden in (1, 2, 3, 7, 16, 31, 33, 64, 65, 97, 200, 256, 257)]
    for count, hidden in [*sizes, (2500, 97), (8000, 200)]:  # Larger calls go another way.
        with guard_outputs():
            plan, weights = moeroute.make_plan(inputs.integers(-1, 8, count, 3), 8, align=2), inputs.normal(count, 3)
            tokens = inputs.normal(count, hidden, dtype=dtype)
            rows = moeroute.permute(tokens, plan)
            assert_same_bits(rows, formulas.permute(tokens, plan.row_to_slot, 3))
            result = moeroute.unpermute(rows, plan, weights)
            assert accuracy.judge_unpermute(result, rows, plan.slot_to_row, weights).passed


@pytest.mark.parametrize("k", [1, 16, 17, 33, 1024])
def test_selection_from_rows_in_any_order(k):
    rising = torch.linspace(-4, 4, 9001)
    logits = torch.stack([rising, -rising, rising.round(), 0 * rising, (torch.arange(9001) % 32).float()])
    assert accuracy.judge_gate(moeroute.gate(logits, k), logits, k).passed


@each_dtype
@pytest.mark.parametrize("hidden", [448, 555, 4095, 4096])
def test_stores_past_the_caches(monkeypatch, dtype, hidden):
    inputs = Inputs("cpu")
    tokens, weights = inputs.normal(300, hidden, dtype=dtype).requires_grad_(), inputs.normal(300, 7).requires_grad_()
    plan = moeroute.make_plan(inputs.integers(-1, 8, 300, 7), 8)

    def step():
        rows = moeroute.permute(tokens, plan)
        result = moeroute.unpermute(rows, plan, weights)
        return rows, result, torch.autograd.grad(result, (rows, weights), tokens.detach())

    expected = step()
    cache.forget()
    for launcher in "permute", "unpermute":
        monkeypatch.setattr(f"moeroute.backends.cpu.routing.{launcher}.STREAMING_BYTES", 0)
    assert_same_bits(step(), expected)
    cache.forget()


def allocated_bytes(call):
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = call()
    events = recording.profiler.kineto_results.events()
    return result, sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def test_only_outputs_are_allocated():
    logits, rows = torch.randn(2000, 64), torch.randn(16_000, 96)
    choice, size = allocated_bytes(lambda: moeroute.gate(logits, 8))
    assert size == choice.weights.nbytes + choice.expert_ids.nbytes
    plan = moeroute.make_plan(choice.expert_ids, 64)
    result, size = allocated_bytes(lambda: moeroute.unpermute(rows, plan, choice.weights))
    assert size == result.nbytes
