"""The branches outside the back end that only CUDA tensors take, on stand-ins for the tensors or for `torch.cuda`."""

import contextlib
import importlib.util
import runpy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import typer
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh

import moeroute
from moeroute import ArgumentError, Projection
from moeroute.ascend import npu_clipped_swiglu
from moeroute.backends.reference.indexing import add_at
from moeroute.backends.reference.scores import widest_float
from moeroute.backends.selection import name_for
from moeroute.bench import Batch, Case, Model, Peer, Workload, formulations, harness, results, timing, transforms
from moeroute.cli import generate, options
from moeroute.nn import agreement, optimizers, sharding
from moeroute.ops import linear
from moeroute.ops.experts import run_experts
from moeroute.ops.projection import autocast_dtype
from moeroute.runtime import memory, pool, private
from moeroute.verify import formulas
from moeroute.verify.accuracy import judge_equal
from support import Inputs
from support.experts import assert_by_row, experts_problem

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 1)
CASE = Case("gate", Model.unnamed(8, 2, 16), 4)


@pytest.fixture
def inputs():
    with moeroute.use_backend("reference"):
        yield Inputs(CPU)


@contextlib.contextmanager
def as_if_on_a_gpu():
    """CPU tensors claim to be CUDA ones, and refuse to give Python a value, which would wait for the device."""
    waits = dict.fromkeys(["item", "__int__", "__bool__"], mock.Mock(side_effect=AssertionError("it waited")))
    with mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True, **waits):
        yield


@pytest.mark.parametrize(("has_triton", "default"), [(True, "triton"), (False, "reference")])
def test_the_back_end_of_an_nvidia_gpu(monkeypatch, has_triton, default):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with mock.patch.object(importlib.util, "find_spec", return_value=has_triton or None):
        assert (name_for(CUDA), name_for(CUDA, "triton")) == (default, "triton")
    with pytest.raises(ArgumentError, match="the CPU under use_backend"):
        name_for(CUDA, "cpu")


def test_another_vendors_gpu_gets_the_reference_or_an_error(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert name_for(CUDA) == "reference"
    with pytest.raises(ArgumentError, match="NVIDIA"):
        name_for(CUDA, "triton")


@pytest.mark.parametrize(("current", "has_quick"), [(1, True), (0, True), (1, False)])
def test_outputs_are_on_their_own_gpu_and_never_pooled(monkeypatch, current, has_quick):
    quick, rows = mock.Mock(), pool.LEAST_BYTES
    monkeypatch.setattr(private, "_empty_strided_cuda", quick if has_quick else None)
    monkeypatch.setattr(private, "current_cuda_device", lambda: current)
    with mock.patch.object(torch, "empty_strided") as public:
        out = memory.allocator(CUDA, torch.float16, 8)(rows)
    if has_quick and current == CUDA.index:  # The quick one knows only the current device.
        assert out is quick.return_value and quick.call_args == mock.call((rows, 8), (8, 1), torch.float16)
    else:
        assert out is public.return_value
        assert public.call_args == mock.call((rows, 8), (8, 1), dtype=torch.float16, device=CUDA)


def test_the_device_and_the_stream_need_no_private_name(monkeypatch):
    for name in "_cuda_getDevice", "_cuda_getCurrentRawStream":
        monkeypatch.delattr(torch._C, name, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=100 + device))
    names = runpy.run_path(private.__file__)
    assert (names["current_cuda_device"](), names["current_cuda_stream"](2)) == (3, 102)


def test_experts_of_any_kind_do_not_trim_their_plan(inputs):
    tensors = tokens, ids, weights, up, down = experts_problem(inputs, 9, 3, 2, 8, 4)
    heights = []

    def swiglu(rows):
        heights.append(len(rows))
        return torch.nn.functional.silu(rows[:, :4]) * rows[:, 4:]

    with mock.patch.object(torch.Tensor, "is_cpu", False):
        out = run_experts(tokens, ids, weights, Projection(up), Projection(down), swiglu)
    assert heights == [ids.numel()] and (ids < 0).any()
    assert_by_row(out, formulas.apply_experts(*tensors))


@pytest.mark.parametrize(("sizes", "live"), [([1, 2], 3), ([-4, 1], 0), ([4, 4], 5)])
def test_rows_past_the_groups_are_cleared_without_waiting(inputs, sizes, live):
    x = inputs.normal(5, 6)
    x[live:] = torch.nan
    with as_if_on_a_gpu():
        out = npu_clipped_swiglu(x, group_index=torch.tensor(sizes))
    assert torch.equal(out[:live], npu_clipped_swiglu(x)[:live]) and not out[live:].any()


def test_the_reference_sums_in_float64_and_without_atomics():
    totals = torch.ones(3, 1)
    with as_if_on_a_gpu(), mock.patch.object(torch.Tensor, "index_add_", None):
        add_at(totals, torch.tensor([2, 0, 2]), torch.tensor([[1.0], [2.0], [4.0]]))
    assert totals.tolist() == [[3], [1], [6]]
    assert widest_float(SimpleNamespace(device=CUDA)) is torch.float64


def test_floating_dense_layers_stay_with_pytorch(inputs):
    weight = inputs.normal(4, 8)
    quantized = moeroute.quantize(weight, "int8")
    with as_if_on_a_gpu():
        assert not linear.serves(weight) and linear.serves(quantized)


def test_autocast_is_that_of_the_tokens_device():
    with FakeTensorMode():
        tokens = torch.empty(2, 2, device="cuda")
    with torch.autocast("cpu"):
        assert autocast_dtype(tokens) is None
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would look for a GPU.
    try:
        assert autocast_dtype(tokens) is torch.float16
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_an_executor_runs_inside_the_given_stream(inputs, monkeypatch):
    executor, seen = moeroute.prepare_unpermute_with_ep(torch.ones(2, 1), torch.arange(2), None, 2, (0, 2)), []

    @contextlib.contextmanager
    def inside(stream):
        seen.append((stream, executor.out.item()))
        yield
        seen.append((stream, executor.out.item()))

    monkeypatch.setattr(torch.cuda, "Stream", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "stream", inside)
    for wrong in SimpleNamespace(device=CUDA), 0:
        with pytest.raises(ArgumentError, match=r"^stream must be"):
            executor.run(wrong)
    assert executor.run(stream := SimpleNamespace(device=CPU)) is executor.out
    assert seen == [(stream, 0), (stream, 2)]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_ranks_send_stamps_from_pinned_memory_and_none_in_a_graph(monkeypatch, is_capturing):
    moves, send = [], mock.Mock(side_effect=lambda inbox, outbox, group: inbox.copy_(outbox))

    def pin_memory(head):
        return SimpleNamespace(to=lambda device, non_blocking: moves.append((device, non_blocking)) or head)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    monkeypatch.setattr(distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(distributed, "all_to_all_single", send)
    meetings = agreement.Pass(mock.Mock(size=lambda: 1), [], agreement.Stamp(0, 0, 2), CUDA)
    parcels = meetings.meet(agreement.Stage.FORWARD, torch.tensor([7, 8]))
    if is_capturing:
        assert parcels is None and not moves and not send.called
    else:
        assert parcels[:, :2].tolist() == [[7, 8]] and moves == [(CUDA, True)]


@pytest.mark.parametrize(
    ("backends", "device", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "meta", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "cuda", "cuda"),
    ],
)
def test_sharded_experts_live_where_their_group_can_send(monkeypatch, backends, device, expected):
    monkeypatch.setattr(sharding, "_check_group", lambda group, _: group)
    monkeypatch.setattr(distributed, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(DeviceMesh, "from_group", lambda group, device_type: device_type)
    assert sharding._as_mesh(object(), torch.device(device)) == expected


def test_an_optimiser_is_foreach_by_default():
    plain = torch.nn.Parameter(torch.ones(1))
    plain.grad = torch.ones(1)
    by_default, one_by_one = (torch.optim.AdamW([plain], foreach=x).param_groups[0] for x in (None, False))
    with as_if_on_a_gpu():
        optimizers._check_not_mixed(one_by_one)
        with pytest.raises(ArgumentError, match="a group of their own"):
            optimizers._check_not_mixed(by_default)


@pytest.mark.parametrize(("device_map", "expected"), [("auto", "cuda"), ({"": "cuda:1"}, "cuda:1")])
def test_a_quantised_model_is_loaded_for_one_gpu(monkeypatch, device_map, expected):
    pytest.importorskip("transformers")
    from moeroute.hf.loading import _one_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert _one_device({"device_map": device_map}) == torch.device(expected)


def test_a_command_makes_its_gpu_current_and_reports_that_ones_memory():
    peak = {CUDA: 2.5e9}.get
    with mock.patch.multiple(torch.cuda, device_count=lambda: 2, set_device=mock.Mock(), max_memory_allocated=peak):
        assert [options._select_device(name) for name in ("cuda", "cuda:1")] == ["cuda", "cuda:1"]
        with pytest.raises(typer.BadParameter, match="sees 2 CUDA devices"):
            options._select_device("cuda:2")
        assert torch.cuda.set_device.call_args_list == [mock.call(0), mock.call(1)]
        line = generate._memory_in_use(SimpleNamespace(parameters=list, device=CUDA))
    assert line.endswith("Peak GPU memory: 2.50 GB.")


@pytest.fixture
def cuda():
    """What the benchmark's timers see as `torch.cuda`. Every replay of a graph takes 6 ms."""
    with mock.patch.object(timing, "torch") as stand_in:
        stand_in.cuda.Event().elapsed_time.return_value = 6.0
        yield stand_in.cuda


def test_a_timing_starts_and_ends_with_an_idle_device(cuda):
    sample = timing.plain_sampler([cuda.first, cuda.second], CUDA)
    cuda.reset_mock()
    sample()
    steps = [name for name, *_ in cuda.method_calls]
    assert steps == ["second", "get_device_properties", "synchronize", "first", "second", "synchronize"]


def test_the_benchmark_replays_the_contenders_that_do_not_wait(cuda):
    def waits():
        if cuda.set_sync_debug_mode.call_args == mock.call("error"):
            raise RuntimeError("called a synchronizing CUDA operation")
        return torch.ones(2, 3)

    passes = judge_equal((torch.ones(1), torch.ones(1)))
    workload = Workload(lambda batch: partial(torch.ones, 2, 3), lambda *_: passes, calls_per_pass=3)
    peers = [Peer("waits", ["gate"], lambda batch: partial(waits))]
    calls, graph = harness.measure(CASE, peers, CUDA, 0, {"gate": workload})
    assert (calls.mode, set(calls.seconds), calls.left_out) == ("calls", {"moeroute", "waits"}, {})
    assert (graph.mode, graph.seconds, set(graph.left_out)) == ("graph", {"moeroute": 0.002}, {"waits"})
    assert cuda.set_sync_debug_mode.call_args == mock.call("default")


def test_the_benchmark_compiles_for_each_shape_counts_without_waiting_and_names_the_gpu():
    with mock.patch.object(transforms, "_compile") as compile:
        transforms.compiled(partial(len), Batch(CASE, CUDA, 0, {}))
    assert compile.call_args == mock.call(len, False, CASE)
    with as_if_on_a_gpu(), mock.patch.object(torch.Tensor, "bincount", None):
        assert formulations.count(torch.tensor([2, 0, 2]), 4).tolist() == [1, 0, 2, 0]
    with mock.patch.object(torch.cuda, "get_device_name", {CUDA: "a GPU"}.get):
        assert results.describe_machine(CUDA)["device"] == "a GPU"


def test_a_permute_that_leaves_its_tail_unwritten_does_not_wait_to_erase_it(monkeypatch, inputs):
    monkeypatch.setattr(pool, "LEAST_BYTES", 1)
    monkeypatch.setattr(pool, "erase", erase := mock.Mock())
    for device, erasures in ("meta", 0), ("cpu", 1):  # Like a GPU's, meta tensors give Python no value.
        plan = moeroute.make_plan(torch.zeros(4, 2, dtype=torch.int32, device=device), 3)
        moeroute.permute(torch.ones(4, 8, device=device), plan, zero_tail=False)
        assert erase.call_count == erasures
