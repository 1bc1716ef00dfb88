"""What only a GPU can show: host syncs, graphs, streams, compilation, alignment, and the sanitizers' verdicts."""

import shutil
from functools import partial
from unittest import mock

import pytest
import torch

import moeroute
from moeroute import Groups, gate, make_plan, permute, route, unpermute
from support import LAYOUTS, Inputs, assert_same_bits
from support.triton_calls import CALLS, applying_experts, run_compiled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ALL_CALLS = CALLS | {"experts with many rows": partial(applying_experts, 700, 256, 136, torch.bfloat16)}
each_call = pytest.mark.parametrize("prepare", ALL_CALLS.values(), ids=ALL_CALLS)
REPEATS = 3  # The first call prepares, and the others only launch.


@pytest.fixture
def inputs():
    return Inputs(torch.device("cuda"))


@each_call
def test_no_call_waits_for_the_device(inputs, prepare):
    call = prepare(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for _ in range(REPEATS):
        assert_same_bits(call(), first)


@each_call
def test_every_call_can_be_captured(inputs, prepare):
    with torch.cuda.stream(stream := torch.cuda.Stream()):  # Backward runs on the stream that made the leaves.
        call, graph = prepare(inputs), torch.cuda.CUDAGraph()
        expected = call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()
    graph.replay()
    assert_same_bits(results, expected)


@each_call
def test_launch_hooks_see_our_kernels_and_change_no_bits(inputs, prepare):
    knobs, call, seen = pytest.importorskip("triton").knobs.runtime, prepare(inputs), []
    expected = call()
    with mock.patch.object(knobs, "launch_enter_hook", seen.append):
        assert_same_bits(call(), expected)
    assert seen


def test_a_replay_counts_the_new_routing(inputs):
    ids, graph = inputs.tensor([[0], [1]]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan, load = make_plan(ids, 2), moeroute.expert_load(ids, 2)
    ids.fill_(1)
    for _ in range(2):
        graph.replay()
        assert plan.counts.tolist() == load.tolist() == [0, 2]


def through_identity_experts(logits, tokens):
    weights, _, plan = route(logits, 4, renormalize=True)
    return unpermute(permute(tokens, plan), plan, weights), weights, plan


@pytest.mark.parametrize("count", [1, 64, 512, 5000])
def test_overlapping_launches_see_all_earlier_work(inputs, count):
    """Each step feeds the next, and reuses its memory, with nothing between the kernels to hide a race."""

    def chain(tokens, pause):
        for _ in range(20):
            tokens, *rest = through_identity_experts(tokens[:, :64], tokens)
            pause()
        return tokens, *rest

    tokens, graph = inputs.normal(count, 256), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(tokens, lambda: None)
    for _ in range(5):
        tokens.copy_(inputs.normal(count, 256))
        graph.replay()
        assert_same_bits(results, chain(tokens, torch.cuda.synchronize))


def test_calls_queue_on_the_current_stream(inputs):
    logits, tokens = inputs.normal(100, 16), inputs.normal(100, 64)
    late = torch.zeros_like(logits)
    expected = through_identity_experts(logits, tokens)
    torch.cuda.synchronize()
    for _ in range(REPEATS):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late.zero_()
            torch.cuda._sleep(10_000_000)
            results = through_identity_experts(late.copy_(logits), tokens)
        stream.synchronize()
        assert_same_bits(results, expected)


def test_an_executor_runs_on_the_given_stream(inputs):
    rows, index, stream = inputs.normal(8, 64), torch.arange(8, device="cuda"), torch.cuda.Stream()
    executor = moeroute.prepare_unpermute_with_ep(rows, index, None, 2, (0, 8))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        rows.fill_(3)
    out = executor.run(stream)
    stream.synchronize()
    assert (out == 6).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one(inputs):
    logits, tokens = inputs.normal(100, 16), inputs.normal(100, 64)
    expected = through_identity_experts(logits, tokens)[0]
    for _ in range(REPEATS):
        result = through_identity_experts(logits.to("cuda:1"), tokens.to("cuda:1"))[0]
        assert result.device.index == 1
        assert_same_bits(result.to(expected.device), expected)


def test_a_repeated_call_notices_a_misaligned_address(inputs):
    logits, tokens = inputs.normal(100, 64, dtype=torch.bfloat16), inputs.normal(100, 64, dtype=torch.bfloat16)
    for _ in range(REPEATS):
        expected = through_identity_experts(logits, tokens)
    assert_same_bits(through_identity_experts(*map(LAYOUTS["odd_offset"], (logits, tokens))), expected)


def test_a_new_number_of_tokens_compiles_nothing(inputs):
    bias = inputs.normal(64)

    def step(count):
        logits, tokens = inputs.normal(count, 64).requires_grad_(), inputs.normal(count, 32).requires_grad_()
        gate(logits, 4, scoring="sigmoid", bias=bias, groups=Groups(4, 2, 2))
        through_identity_experts(logits, tokens)[0].sum().backward()

    for count in (1, 100, 1000, 100_000):  # One of each size class.
        step(count)
    with mock.patch("triton.compile", side_effect=AssertionError("a kernel was compiled")):
        for count in (*range(1, 301), 1023, 2048, 4097, 65_536):
            step(count)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Or a stray access would land in the allocator's pool.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name-exclude", "kns=at6native"]
    assert f"made {len(CALLS)} calls" in run_compiled("-m", "support.triton_calls", under=sanitizer)
