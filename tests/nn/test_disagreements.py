"""Mistakes that raise on every rank, which a function whose name does not start with `test` runs on."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed import get_rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from moeroute import ArgumentError, exclude_experts_from_ddp, expert_parameters, shard_experts, update_selection_bias
from moeroute.nn import agreement
from support.layers import assert_matches, batch, make_layer

each_mode = pytest.mark.parametrize("mode", ["all_to_all", "all_reduce"])


def refused(subject):
    return pytest.raises(ArgumentError, match=f"{subject}.* must be the same on every rank")


def out_of_step(mode, shape, count):
    mesh, is_odd_one = init_device_mesh("cpu", shape), get_rank() == 1
    first, second = (shard_experts(make_layer(selection_bias=True), mesh, mode=mode) for _ in range(2))
    x = batch(count)[0].requires_grad_()
    for other in (second, copy.deepcopy(first)):
        with refused("the layer"):
            (first if is_odd_one else other)(x)

    output = first(x)
    with pytest.raises(ArgumentError, match="was backward to the experts on rank 0 and forward on rank 1"):
        first(x) if is_odd_one else output.sum().backward()
    outputs = first(x), first(x)
    with refused("the forward pass that is being differentiated"):
        outputs[is_odd_one].sum().backward()
    if not is_odd_one:
        torch.optim.SGD(first.parameters(), lr=0).step()
    with refused("whether the optimiser has taken a step"):
        first(x)
    with refused("k"), mock.patch.object(first, "k", 2 + is_odd_one):
        first(x)
    update_selection_bias(second.selection_bias, torch.arange(8).roll(int(is_odd_one)), rate=1e-3)
    with refused("selection_bias"):
        second(x)
    if mesh.ndim == 1:
        with refused("the pass"), torch.set_grad_enabled(is_odd_one):
            first(x)
    else:
        first.down_proj.requires_grad_(is_odd_one)
        with refused("which experts need gradients"):
            first(x)
        first.down_proj.requires_grad_()

    output = first(x)  # Having all raised, they are in step again.
    output.sum().backward()
    assert_matches(output, make_layer(selection_bias=True)(x))


@each_mode
@pytest.mark.parametrize(("shape", "count"), [((2,), 5), ((2, 2), 600)])
def test_ranks_that_are_out_of_step(ranks, mode, shape, count):
    ranks.run(2 * len(shape), out_of_step, mode, shape, count)


def inputs_differ():
    layer, x, is_odd_one = shard_experts(make_layer(), mode="all_reduce"), batch(600)[0], get_rank() == 1
    for count in (0, 5, 599):
        with refused("the number of tokens"):
            layer(x[:count] if is_odd_one else x)
    nudged = x.clone()
    nudged.view(torch.int32)[300, 7] += 1
    for other in (nudged, x.flip(0), -x, 2 * x):
        with refused("x"):
            layer(other if is_odd_one else x)
    with refused("the routing"):
        layer(x, expert_ids=torch.tensor([0, 1 + is_odd_one]).expand(600, 2))
    with refused("which tensors need gradients"):
        layer(x.clone().requires_grad_(is_odd_one))
    with refused("the output's gradient"):
        (layer(x).sum() * (1 + is_odd_one)).backward()
    layer(x[:0]).sum().backward()
    layer.router_weight.data[0] += is_odd_one
    with refused("the routing"), torch.no_grad():
        layer(x)


def test_all_reduce_needs_the_same_tokens_routing_and_loss(ranks):
    ranks.run(3, inputs_differ)


def fails_between_exchanges(count):
    layer, x = shard_experts(make_layer()), batch(count)[0]
    if get_rank() == 1:
        with mock.patch("moeroute.nn.share.apply_experts", side_effect=MemoryError), pytest.raises(MemoryError):
            layer(x)
    else:
        with pytest.raises(ArgumentError, match="another rank raised an error"):
            layer(x)
    x[0] = torch.nan  # No other NaN is taken for a failure.
    assert layer(x).isnan().any(1).tolist() == [True] + [False] * (count - 1)


@pytest.mark.parametrize("count", [5, 2000])
def test_an_error_in_one_ranks_experts_reaches_the_others(ranks, count):
    ranks.run(2, fails_between_exchanges, count)


def test_a_devices_verdict_is_read_once_it_has_arrived_and_never_waited_for():
    events, verdicts = [mock.Mock(spec=["record", "query"]) for _ in range(3)], []
    with mock.patch.object(torch, "Event", side_effect=events):
        for call, arrived in enumerate([0, 0, 3]):
            for position, event in enumerate(events):
                event.query.return_value = position < arrived
            on_device = mock.Mock(spec=["is_cpu", "to", "device"], is_cpu=False)
            on_device.to.return_value = torch.tensor(call)
            agreement.when_computed(on_device, verdicts.append)
            assert verdicts == [*range(arrived)]


def optimisers_that_would_miss_the_experts():
    layer = make_layer()
    early = torch.optim.SGD(layer.parameters(), lr=1)
    shard_experts(layer)(batch(5)[0]).sum().backward()
    with pytest.raises(ArgumentError, match="build it after sharding"):
        early.step()
    assert torch.equal(layer.router_weight, make_layer().router_weight)
    for kind in ("foreach", "fused"):
        with pytest.raises(ArgumentError, match="a group of their own"):
            torch.optim.AdamW(layer.parameters(), **{kind: True}).step()
    with pytest.raises(ArgumentError, match=r"use moeroute\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(layer.parameters(), 1)
    with pytest.raises(ArgumentError, match="down_proj is sharded, and cannot be replaced"):
        layer.down_proj = make_layer().down_proj

    tied = nn.Sequential(make_layer(), make_layer())
    tied[1].down_proj = tied[0].down_proj
    assert shard_experts(tied[0]).down_proj is shard_experts(tied[1]).down_proj and len(expert_parameters(tied)) == 3


def test_an_optimiser_trains_the_experts_or_raises(ranks):
    ranks.run(2, optimisers_that_would_miss_the_experts)


def one_rank_saves(folder):
    layer = shard_experts(make_layer())
    layer(batch(5)[0]).sum().backward()
    (optimizer := torch.optim.Adam(layer.parameters())).step()
    state = layer.state_dict()
    derived = {name: value.bfloat16() for name, value in state.items()}
    for value in (state, copy.deepcopy(state), derived, optimizer.state_dict(), layer, [*layer.parameters()]):
        for save in (torch.save, pickle.dump):
            with pytest.raises(ArgumentError, match=r"only its share: save with torch\.distributed\.checkpoint"):
                save(value, io.BytesIO())
    with pytest.raises(ArgumentError, match="only its share"):
        dcp.save({"model": state}, checkpoint_id=folder, no_dist=True)
    assert not any(folder.iterdir())
    handed_over = pickle.loads(ForkingPickler.dumps(state))  # As to an asynchronous checkpoint's process.
    assert torch.equal(handed_over["down_proj"].to_local(), state["down_proj"].to_local())
    torch.save(distribute_tensor(torch.ones(4, 2), layer.share.mesh, [Shard(0)]), io.BytesIO())


def test_one_ranks_share_cannot_be_saved_as_the_whole(ranks, tmp_path):
    ranks.run(2, one_rank_saves, tmp_path)


def with_accelerate(folder):
    from accelerate import Accelerator

    environment = {"WORLD_SIZE": "2", "RANK": str(get_rank()), "LOCAL_RANK": str(get_rank())}
    with mock.patch.dict("os.environ", environment | {"MASTER_ADDR": "127.0.0.1"}):
        accelerator = Accelerator(cpu=True)
    model = nn.Sequential(shard_experts(make_layer()))
    accelerator.prepare(exclude_experts_from_ddp(model))(batch(5)[0]).sum().backward()
    with pytest.raises(ArgumentError, match=r"save with torch\.distributed\.checkpoint"):
        accelerator.save_state(folder / "new")
    with pytest.raises(ArgumentError, match=r"save with torch\.distributed\.checkpoint"):
        accelerator.load_state(folder)
    distributed.barrier()


def test_accelerates_checkpoints_name_the_way_that_works(ranks, tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("safetensors.torch").save_model(nn.Sequential(make_layer()), tmp_path / "model.safetensors")
    ranks.run(2, with_accelerate, tmp_path)
