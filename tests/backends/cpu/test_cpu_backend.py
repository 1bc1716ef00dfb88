"""What is particular to the CPU kernels: other processors, the cache, threads and forks, and memory."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moeroute
from moeroute import Groups
from moeroute.backends.cpu.jit import cache
from moeroute.runtime import shortcut
from moeroute.verify import accuracy
from support import Inputs, assert_same_bits, each_dtype

AVX2 = "+64bit,+avx,+avx2,+bmi,+bmi2,+cmov,+f16c,+fma,+lzcnt,+popcnt,+sse,+sse2,+sse3,+sse4.1,+sse4.2,+ssse3"
TARGETS = {
    "host": {},
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
}


def run(scenario, **environment):
    command = [sys.executable, Path(__file__).with_name("cpu_scenarios.py"), scenario]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_on_each_target_with_inputs_at_the_end_of_a_page(target):
    if target == "avx2" and (platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT"):
        pytest.skip("this processor cannot run AVX2")
    run("kernels", **TARGETS[target])


def test_eight_threads_from_a_cold_cache(tmp_path):
    run("threads", MOEROUTE_CACHE_DIR=tmp_path)


def test_data_loader_workers():
    run("data_loader")


def test_a_fork_during_a_compile(tmp_path):
    run("fork_during_compile", MOEROUTE_CACHE_DIR=tmp_path)


def test_a_damaged_cache_is_rebuilt(tmp_path):
    assert run("plan", MOEROUTE_CACHE_DIR=tmp_path) == "compiled"
    truncated, zeroed, swapped = sorted(tmp_path.iterdir())
    swapped.write_bytes(zeroed.read_bytes())
    zeroed.write_bytes(zeroed.read_bytes()[:200].ljust(zeroed.stat().st_size, b"\0"))
    truncated.write_bytes(truncated.read_bytes()[:10])
    assert [run("plan", MOEROUTE_CACHE_DIR=tmp_path) for _ in range(2)] == ["compiled", "loaded"]


def test_an_unwritable_cache_is_done_without(tmp_path):
    (tmp_path / "file").touch()  # Unlike a read-only folder, this stops root too.
    assert run("plan", MOEROUTE_CACHE_DIR=tmp_path / "file" / "cache") == "compiled"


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
    loaded = set(cache._loaded)
    for count in (*range(301), 20_000):
        step(count)
    assert set(cache._loaded) == loaded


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


@pytest.mark.parametrize("k", [1, 17, 33, 1024])
def test_selection_from_rows_in_any_order(k):
    rising = torch.linspace(-4, 4, 9001)
    logits = torch.stack([rising, -rising, rising.round(), 0 * rising, (torch.arange(9001) % 32).float()])
    assert accuracy.judge_gate(moeroute.gate(logits, k), logits, k).passed


@each_dtype
@pytest.mark.parametrize("hidden", [256, 333, 4095, 4096])
def test_stores_past_the_caches(monkeypatch, dtype, hidden):
    inputs = Inputs("cpu")
    tokens, weights = inputs.normal(300, hidden, dtype=dtype).requires_grad_(), inputs.normal(300, 7).requires_grad_()
    plan = moeroute.make_plan(inputs.integers(-1, 8, 300, 7), 8)

    def step():
        rows = moeroute.permute(tokens, plan)
        result = moeroute.unpermute(rows, plan, weights)
        return rows, result, torch.autograd.grad(result, (rows, weights), tokens.detach())

    expected = step()
    shortcut.forget()
    monkeypatch.setattr("moeroute.backends.cpu.launch.STREAMING_BYTES", 0)
    assert_same_bits(step(), expected)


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
