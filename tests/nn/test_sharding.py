"""Expert parallelism on real processes. A function whose name does not start with `test` runs on every rank."""

import copy
import datetime
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed import get_rank, get_world_size
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moeroute
from moeroute import ArgumentError, Groups, MoE, exclude_experts_from_ddp, shard_experts
from moeroute.nn import guards
from support.experts import assert_by_row
from support.layers import DEVICES, assert_accurate, assert_matches, batch, exact_moe, make_layer, run_layer
from support.ranks import whole

MODES = ["all_to_all", "all_reduce"]
each_mode = pytest.mark.parametrize("mode", MODES)
DEEPSEEK = {"scoring": "sigmoid", "selection_bias": True, "groups": Groups(4, 2, 2), "scale": 2.5}


def own_rows(mode, sizes):
    """This rank's part of a batch in which rank r has sizes[r] tokens; under all_reduce, all of it."""
    first = sum(sizes[: get_rank()])
    return slice(None) if mode == "all_reduce" else slice(first, first + sizes[get_rank()])


def matches_float64(mode, options, sizes=(13, 6, 1, 9), ids=None, device="cpu"):
    sizes, dtype = sizes[: get_world_size()], options.get("dtype", torch.float32)
    layer, (x, grad) = (
        make_layer(device=device, **options),
        batch(sum(sizes), options.get("hidden", 16), device=device, dtype=dtype),
    )
    ids = None if ids is None else torch.tensor(ids, device=device).expand(len(x), -1)
    expected, rows = exact_moe(layer, x, grad, ids), own_rows(mode, sizes)
    assert shard_experts(layer, mode=mode) is layer
    results = whole(run_layer(layer, x[rows], grad[rows], expert_ids=None if ids is None else ids[rows]))
    if mode == "all_to_all":  # The reference is the sum of the ranks' losses, and other gradients are local.
        for name in sorted(results.keys() & {"router_weight", "shared_gate_up_proj", "shared_down_proj"}):
            distributed.all_reduce(results[name])
        results |= {name: results[name] * get_world_size() for name in ("gate_up_proj", "down_proj")}
    assert_accurate(results, expected | {name: expected[name].part(rows) for name in ("output", "x")})


@each_mode
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {}),
        (4, DEEPSEEK),
        (3, {"experts": 7}),
        (3, {"experts": 4}),
        (4, {"experts": 2, "renormalize": False}),
        (2, {"dtype": torch.bfloat16}),
        (2, {"dtype": torch.float64, "k": 8}),
        (2, {"gated": False, "activation": "relu2", "shared_intermediate_size": 4}),
    ],
    ids=["1", "2", "4-grouped", "3-uneven", "3-one-has-none", "4-two-have-none", "bfloat16", "float64", "shared"],
)
def test_output_and_gradients_match_one_process(ranks, mode, size, options):
    ranks.run(size, matches_float64, mode, options)


@each_mode
@pytest.mark.parametrize("sizes", [(1700, 1600, 1800), (1700, 300, 0)], ids=["all", "one"])
def test_more_tokens_than_can_travel_with_a_stamp(ranks, mode, sizes):
    ranks.run(3, matches_float64, mode, {"experts": 7, "k": 3}, sizes)


@each_mode
@pytest.mark.parametrize("sizes", [(1, 3), (2400, 1)])
def test_rows_whose_bytes_are_not_aligned(ranks, mode, sizes):
    ranks.run(2, matches_float64, mode, {"hidden": 9, "k": 3, "dtype": torch.float16}, sizes)


@each_mode
@pytest.mark.parametrize(
    ("sizes", "ids"),
    [((5, 4, 3), [0, 1]), ((5, 0, 3), None), ((0, 0, 0), None), ((0, 4, 0), [7, 7])],
    ids=["all-choose-rank-0", "one-has-no-tokens", "none-has-tokens", "repeated-ids"],
)
def test_idle_ranks_finish_with_zero_gradients(ranks, mode, sizes, ids):
    ranks.run(3, matches_float64, mode, {}, sizes, ids)


def partly_frozen(mode, frozen_on_rank_0, frozen_elsewhere):
    layer, (x, grad), rows = make_layer(), batch(12), own_rows(mode, (7, 5))
    expected = exact_moe(layer, x, grad)
    shard_experts(layer, mode=mode)
    leaves = {"x": x[rows].clone(), **dict(layer.named_parameters())}
    frozen = frozen_elsewhere if get_rank() else frozen_on_rank_0
    for name, leaf in leaves.items():
        leaf.requires_grad_(name not in frozen)
    layer(leaves["x"]).backward(grad[rows])
    assert {name for name, leaf in leaves.items() if leaf.grad is None} == set(frozen)
    if "x" not in frozen:
        assert_by_row(leaves["x"].grad, *expected["x"].part(rows))
    if "down_proj" not in frozen:
        total = layer.down_proj.grad.to_local() * (2 if mode == "all_to_all" else 1)
        assert_by_row(total, *expected["down_proj"].part(layer.share.experts))


EVERYTHING = ("x", "router_weight", "gate_up_proj", "down_proj")


@each_mode
@pytest.mark.parametrize("frozen", [EVERYTHING[:1], EVERYTHING[:2], EVERYTHING[1:]])
def test_inputs_that_need_no_gradient(ranks, mode, frozen):
    ranks.run(2, partly_frozen, mode, frozen, frozen)


@pytest.mark.parametrize("frozen", [(EVERYTHING[:1], ()), (EVERYTHING, ()), (EVERYTHING, EVERYTHING[:2])])
def test_ranks_that_need_different_gradients(ranks, frozen):
    ranks.run(2, partly_frozen, "all_to_all", *frozen)


def ddp_matches_one_process(nested, compiled=False):
    def build():
        return nn.Sequential(make_layer(7), nn.Linear(16, 16), make_layer(7)) if nested else make_layer(7)

    reference, model, (x, target) = build(), build(), batch(12)
    for layer in model.modules():
        if isinstance(layer, MoE):
            shard_experts(layer)
    exclude_experts_from_ddp(model)
    wrapped = DistributedDataParallel(torch.compile(model, backend="aot_eager") if compiled else model)
    own = [part.chunk(get_world_size())[get_rank()] for part in (x, target)]
    for _ in range(2):  # DDP rebuilds its buckets after one step; and gradients accumulate.
        nn.functional.mse_loss(reference(x), target).backward()
        nn.functional.mse_loss(wrapped(own[0]), own[1]).backward()
    assert_matches(whole(model.state_dict()), reference.state_dict())
    assert_matches(*(whole({name: p.grad for name, p in m.named_parameters()}) for m in (model, reference)))


@pytest.mark.parametrize(("size", "nested"), [(1, True), (2, True), (3, True), (2, False)])
def test_one_batch_gives_the_same_gradients_under_ddp_on_any_number_of_ranks(ranks, size, nested):
    ranks.run(size, ddp_matches_one_process, nested)


@pytest.mark.parametrize("nested", [False, True])
def test_ddp_around_a_compiled_model(ranks, nested):
    ranks.run(2, ddp_matches_one_process, nested, True)


def ddp_keeps_what_it_was_told_to_ignore():
    model = nn.Sequential(shard_experts(make_layer()), nn.Linear(16, 16))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.bias"])
    assert {"0.down_proj", "1.bias"} <= DistributedDataParallel(exclude_experts_from_ddp(model)).parameters_to_ignore
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model")
        with pytest.raises(NotImplementedError, match="cannot keep sharded experts from DDP on torch"):
            exclude_experts_from_ddp(model)


def test_exclusion_adds_to_ddps_private_list_or_says_that_it_is_gone(ranks):
    ranks.run(1, ddp_keeps_what_it_was_told_to_ignore)


def ddp_without_exclusion(experts):
    layer = shard_experts(make_layer(experts))
    with pytest.raises(ArgumentError, match="exclude_experts_from_ddp"):
        DistributedDataParallel(layer)
    assert_matches(whole(layer.state_dict()), make_layer(experts).state_dict())


@pytest.mark.parametrize("experts", [8, 7])
def test_ddp_raises_rather_than_overwrite_experts(ranks, experts):
    ranks.run(2, ddp_without_exclusion, experts)


def padding_and_recomputation(mode, reentrant):
    layer, (real, grad) = make_layer(), batch(2, seed=get_rank() if mode == "all_to_all" else 0)
    with torch.no_grad():
        layer.router_weight.copy_(layer.router_weight[:2].repeat(4, 1))  # Ties across the ranks.
    expected = whole(run_layer(shard_experts(layer, mode=mode), real, grad))
    x, mask = torch.cat([real, torch.full((3, 16), torch.nan)]).requires_grad_(), torch.arange(5) < 2
    layer.zero_grad()
    output = checkpoint(layer, x, mask, use_reentrant=reentrant)
    output.backward(torch.cat([grad, torch.ones(3, 16)]))
    results = whole({name: parameter.grad for name, parameter in layer.named_parameters()})
    assert_matches(results | {"output": output[:2], "x": x.grad[:2]}, expected)
    assert not output[2:].any() and not x.grad[2:].any()
    loads = [moeroute.expert_load(layer(*args, return_routing=True)[1].expert_ids, 8) for args in ([real], [x, mask])]
    assert torch.equal(*loads)


@each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_padding_and_recomputation_change_nothing(ranks, mode, reentrant):
    ranks.run(2, padding_and_recomputation, mode, reentrant)


def like_an_ordinary_module(mode):
    options = {"capacity_factor": 0.5, **DEEPSEEK}
    reference, layer = make_layer(**options), shard_experts(make_layer(**options), mode=mode)
    x = batch(20, seed=get_rank() if mode == "all_to_all" else 0)[0].view(4, 5, 16)
    with torch.inference_mode():
        assert_matches(copy.deepcopy(layer)(x), reference(x))
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
    assert output.dtype == torch.bfloat16
    assert_matches(output, reference(x), torch.bfloat16)
    output.sum().backward()
    assert layer.down_proj.grad.dtype == torch.float32
    # A copy, because torch 2.10 cannot cast a DTensor parameter that the compiler has seen.
    assert_matches(torch.compile(copy.deepcopy(layer), backend="aot_eager")(x), reference(x))
    layer.bfloat16()
    assert torch.equal(layer.selection_bias, reference.selection_bias)
    assert_matches(layer(x.bfloat16()), reference.bfloat16()(x.bfloat16()), torch.bfloat16)


@each_mode
def test_capacity_copying_autocast_compiling_and_casting(ranks, mode):
    ranks.run(2, like_an_ordinary_module, mode)


def collectives_in_forward(mode, repeats, expected):
    layer, (x, _) = shard_experts(make_layer(8, 4), mode=mode), batch(3 * repeats)
    ids = torch.tensor([[0, 1, 2, 3], [4, 0, 5, 1], [-1, -1, -1, -1]]).repeat(repeats, 1)
    with (
        mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as all_to_all,
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce,
    ):
        layer(x, expert_ids=ids)
    _, *after_the_meeting = (len(call.args[1]) for call in all_to_all.call_args_list)
    assert (after_the_meeting, all_reduce.call_count) == expected[get_rank()]


@pytest.mark.parametrize(
    ("mode", "repeats", "expected"),
    [
        ("all_to_all", 1, [([6], 0)] * 2),
        ("all_to_all", 600, [([1800, 2400], 0), ([1800, 1200], 0)]),  # Every 8 slots are 3 rows, and each gets one sum.
        ("all_reduce", 1, [([], 0)] * 2),
        ("all_reduce", 200, [([], 1)] * 2),
    ],
)
def test_a_token_goes_to_a_rank_once_and_few_go_with_the_stamp(ranks, mode, repeats, expected):
    ranks.run(2, collectives_in_forward, mode, repeats, expected)


def room_follows_the_batch():
    layer, reference = shard_experts(make_layer()), make_layer()
    for tokens, collectives in (1000, 3), (1000, 2), (900, 2), (5000, 3), (1000, 3):
        x = batch(tokens if get_rank() else 7)[0]
        with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as spy:
            assert_matches(layer(x), reference(x))
        assert spy.call_count == collectives


def test_a_batch_like_the_last_travels_with_the_stamp_unless_it_is_large(ranks):
    ranks.run(2, room_follows_the_batch)


def in_subgroups(mode):
    group, _ = distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    layer, (x, _) = shard_experts(make_layer(), group, mode=mode), batch(9, seed=get_rank() % 2)
    assert layer.share.experts == range(get_rank() // 2 * 4, get_rank() // 2 * 4 + 4)
    assert_matches(layer(x), make_layer()(x))
    with pytest.raises(ArgumentError, match="must be sharded over DDP's ranks"):
        exclude_experts_from_ddp(layer)
    DistributedDataParallel(exclude_experts_from_ddp(layer, group), process_group=group)
    with pytest.raises(ArgumentError, match="includes this rank"):
        shard_experts(make_layer(), distributed.GroupMember.NON_GROUP_MEMBER)


@each_mode
def test_a_group_smaller_than_the_world(ranks, mode):
    ranks.run(4, in_subgroups, mode)


def trained(layer):
    """An optimiser that has taken one step, and its state with the layer's."""
    optimizer = torch.optim.Adam(layer.parameters())
    layer(batch(20)[0]).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer, dict(zip(["model", "optimizer"], get_state_dict(layer, optimizer), strict=True))


def flattened(state):
    moments = {f"{name}.{key}": v for name, entry in state["optimizer"]["state"].items() for key, v in entry.items()}
    return whole(state["model"] | moments)


def save(folder):
    _, state = trained(shard_experts(make_layer(5, selection_bias=True), mode="all_reduce"))
    dcp.save(state, checkpoint_id=folder)
    expected = flattened(state)
    if get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def load(folder):
    layer = make_layer(5, selection_bias=True).to("meta")
    if distributed.is_initialized():
        shard_experts(layer)
    optimizer = torch.optim.Adam(layer.to_empty(device="cpu").parameters())
    layer.reset_parameters()
    state = dict(zip(["model", "optimizer"], get_state_dict(layer, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(layer, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    loaded = dict(zip(["model", "optimizer"], get_state_dict(layer, optimizer), strict=True))
    torch.testing.assert_close(flattened(loaded), torch.load(folder / "expected.pt"), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("writers", "readers"), [(4, 3), (2, 4)])
def test_a_checkpoint_loads_on_another_world_size_or_one_process(ranks, tmp_path, writers, readers):
    ranks.run(writers, save, tmp_path)
    ranks.run(readers, load, tmp_path)
    load(tmp_path)


def loads_files(folder, experts):
    reference, (x, _) = make_layer(experts), batch(9)
    layer = shard_experts(make_layer(experts))
    with mock.patch.object(guards, "_kinds", set()):  # As 0.1.0 let each rank do.
        torch.save({name: value.detach() for name, value in layer.state_dict().items()}, folder / f"{get_rank()}.pt")
    gathered = get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if get_rank() == 0:
        torch.save(gathered, folder / "whole.pt")
    distributed.barrier()
    for assign in (False, True):
        for name in (get_rank(), "whole"):
            layer = shard_experts(MoE(**reference.options()))
            layer.load_state_dict(torch.load(folder / f"{name}.pt"), assign=assign)
            assert_matches(layer(x), reference(x))
        for target in (shard_experts(MoE(**reference.options())), MoE(**reference.options())):
            before = copy.deepcopy(whole(target.state_dict()))
            with pytest.raises(ArgumentError, match="gate_up_proj is one rank's shard"):
                target.load_state_dict(torch.load(folder / f"{1 - get_rank()}.pt"), assign=assign)
            torch.testing.assert_close(whole(target.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("experts", [8, 7])
def test_a_rank_loads_its_own_file_or_a_gathered_one_but_not_anothers(ranks, tmp_path, experts):
    ranks.run(2, loads_files, tmp_path, experts)


def routers_differ():
    for name in ("router_weight", "selection_bias"):
        layer = make_layer(selection_bias=True, dtype=torch.bfloat16)
        getattr(layer, name).data.view(-1)[-1] += get_rank()
        with pytest.raises(ArgumentError, match=f"{name} must be the same on every rank"):
            shard_experts(layer, mode="all_reduce")
        assert layer.share is None
    assert shard_experts(layer.to("meta") if get_rank() else layer, mode="all_reduce").share is not None


def test_all_reduce_refuses_routers_that_differ(ranks):
    ranks.run(2, routers_differ)


def holds_only_its_share():
    reference, (x, _) = make_layer(7), batch(9)
    for assign in (False, True):
        layer = shard_experts(MoE(**reference.options(), device="meta"))
        assert layer.down_proj.to_local().is_meta
        (layer if assign else layer.to_empty(device="cpu")).load_state_dict(reference.state_dict(), assign=assign)
        assert_matches(layer(x), reference(x))
        for sharded in (layer, shard_experts(make_layer(7))):
            assert sharded.down_proj.to_local().untyped_storage().nbytes() == [3, 3, 1][get_rank()] * 16 * 8 * 4
    torch.manual_seed(0)
    layer.reset_parameters()
    assert len(layer.down_proj.full_tensor().unique(dim=0)) == 7
    routers = [torch.empty(7, 16) for _ in range(3)]
    distributed.all_gather(routers, layer.router_weight.detach())
    assert all(torch.equal(router, routers[0]) for router in routers)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", *([] if "cuda" in DEVICES else [None])])
def test_meta_device_build_then_loading_or_initialising(ranks, backend):
    ranks.run(3, holds_only_its_share, backend=backend)


def mistakes():
    for name, value in {"experts": 9, "hidden": 8, "width": 4, "k": 3, "dtype": torch.half, "scale": 2.0}.items():
        layer = make_layer(**{name: value} if get_rank() == 1 else {})
        with pytest.raises(ArgumentError, match=f"must be the same on every rank, but was .* and {value} on rank 1"):
            shard_experts(layer)
        assert layer.share is None and not isinstance(layer.down_proj, DTensor)
    with pytest.raises(ArgumentError, match="gated must be the same on every rank, but was the default on rank 0"):
        shard_experts(make_layer(gated=get_rank() == 0))
    with pytest.raises(ArgumentError, match="mode must be the same"):
        shard_experts(make_layer(), mode=["all_to_all", "ring"][get_rank()])
    with pytest.raises(ArgumentError, match="mode must be one of"):
        shard_experts(make_layer(), mode="ring")
    layer = shard_experts(make_layer())
    with pytest.raises(ArgumentError, match="sharded already"):
        shard_experts(layer)
    with pytest.raises(ArgumentError, match="not yet wrapped"):
        exclude_experts_from_ddp(DistributedDataParallel(nn.Linear(2, 2)))
    with pytest.raises(ArgumentError, match="dtype of x"), torch.autocast("cpu", enabled=get_rank() == 1):
        layer(batch(3)[0])


def test_a_mistake_on_one_rank_raises_on_all(ranks):
    ranks.run(2, mistakes)


def test_mistakes_before_there_is_a_group():
    with pytest.raises(ArgumentError, match=r"layer must be a moeroute\.MoE"):
        shard_experts(nn.Linear(2, 2))
    with pytest.raises(ArgumentError, match="model must be a module"):
        moeroute.expert_parameters([])
    assert moeroute.expert_parameters(make_layer()) == set()
    for function in (shard_experts, exclude_experts_from_ddp):
        with pytest.raises(ArgumentError, match="init_process_group"):
            function(make_layer())


def rank_2_dies(mode, before_backward):
    layer, x = make_layer(), batch(20)[0].requires_grad_()
    layer(x).sum().backward()  # Kernels compile before the short timeout applies.
    distributed.barrier()
    shard_experts(layer, distributed.new_group(timeout=datetime.timedelta(seconds=10)), mode=mode)
    output = layer(x) if before_backward else None
    distributed.barrier()
    if get_rank() == 2:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|timeout|broken pipe"):
        output.sum().backward() if before_backward else layer(x)
    distributed.destroy_process_group()


@pytest.mark.parametrize(("mode", "before_backward"), [("all_to_all", False), ("all_to_all", True), (MODES[1], False)])
def test_the_others_raise_when_a_rank_dies(ranks, mode, before_backward):
    ranks.run(3, rank_2_dies, mode, before_backward, dying=2)


def on_a_gpu(mode):
    matches_float64(mode, {}, device="cuda")
    matches_float64(mode, {"dtype": torch.bfloat16}, device="cuda")
    matches_float64(mode, {}, sizes=(0,), device="cuda")
    reference, data = make_layer(device="cuda", dtype=torch.bfloat16), batch(9, device="cuda", dtype=torch.bfloat16)
    layer = shard_experts(MoE(**reference.options(), device="meta", dtype=torch.bfloat16), mode=mode)
    layer.to_empty(device="cuda").load_state_dict(reference.state_dict())
    wrapped = DistributedDataParallel(exclude_experts_from_ddp(copy.deepcopy(layer)))
    assert_matches(whole(run_layer(wrapped, *data)), run_layer(reference, *data), torch.bfloat16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run_layer(layer, *data)
        torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) == (1 if mode == "all_to_all" else 0), [(w.filename, w.lineno) for w in waits]


@each_mode
@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_nccl_and_the_number_of_waits_for_the_gpu(ranks, mode):
    ranks.run(1, on_a_gpu, mode, backend="nccl")


INTERRUPTED_IMPORT = """
import _thread, signal, sys, moeroute

assert not {"torch.distributed.tensor", "transformers"} & set(sys.modules)

class PressCtrlC:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed.tensor.placement_types":
            sys.meta_path.remove(self)
            _thread.interrupt_main()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
sys.meta_path.insert(0, PressCtrlC())
for _ in range(2):
    try:
        moeroute.shard_experts(None)
    except BaseException as error:
        print(type(error).__name__, "moeroute.nn.share" in sys.modules)
"""


def test_dtensor_is_imported_on_first_use_and_ctrl_c_does_not_cut_that_short():
    finished = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], capture_output=True, text=True, timeout=120)
    assert finished.stdout.splitlines() == ["KeyboardInterrupt True", "ArgumentError True"], finished.stderr
