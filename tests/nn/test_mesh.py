"""Experts on a mesh of four ranks, with DDP and FSDP. A function whose name does not start with `test` runs on each."""

import contextlib
import copy
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed import get_rank
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from moeroute import ArgumentError, MoE, clip_grad_norm_, exclude_experts_from_ddp, expert_parameters, shard_experts
from support.layers import assert_matches, batch, make_layer
from support.ranks import whole

STORED = Path(__file__).parent / "fixtures" / "0.1.0"
SIZES = [(9, 0, 400, 3), (0, 0, 5, 1900)]  # Tokens of each loss, in each of two micro-batches.


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "copies", "experts")[-len(shape) :])


class Model(nn.Module):
    def __init__(self, experts=7, reentrant=None):
        super().__init__()
        options = {"shared_intermediate_size": 4, "selection_bias": True}
        self.layers = nn.ModuleList([make_layer(experts, **options), make_layer(experts, width=12)])
        self.first, self.reentrant = nn.Linear(16, 16), reentrant

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + (layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant))
        return x


def parallel(model, mesh, wrapper, mode="all_to_all", **options):
    for layer in model.layers:
        shard_experts(layer, mesh, mode=mode)
    if wrapper.startswith("ddp"):
        group = mesh.get_group(0) if wrapper == "ddp over copies" else None
        return DistributedDataParallel(exclude_experts_from_ddp(model, group), process_group=group)
    over = {"hsdp": lambda: mesh, "fsdp over copies": lambda: mesh["copies"]}.get(wrapper, lambda: mesh_of(4))()
    for module in (*model.layers[: wrapper != "fsdp at the root"], model):
        fully_shard(module, mesh=over, ignored_params=expert_parameters(model), **options)
    return model


@contextlib.contextmanager
def accumulating(model, is_last):
    if isinstance(model, DistributedDataParallel):
        with contextlib.nullcontext() if is_last else model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(is_last)
        yield


def loss_of(model, micro_batch, index):
    x, target = batch(SIZES[micro_batch][index], seed=4 * micro_batch + index)
    return (model(x) - target).square().sum() / 100


def adamw(model, **options):
    experts = expert_parameters(model)
    groups = [[p for p in model.parameters() if (p in experts) == kind] for kind in (True, False)]
    return torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.01, eps=1e-3, **options)


def gradients(model):
    return whole({name: parameter.grad for name, parameter in model.named_parameters()})


def trains_like_one_process(shape, wrapper, mode, experts, reentrant, options):
    reference, model = Model(experts), Model(experts, reentrant)
    wrapped, width = parallel(model, mesh_of(*shape), wrapper, mode), shape[-1] if mode == "all_reduce" else 1
    optimizers = adamw(reference), adamw(model, **options)
    for norm_type in (2, math.inf):
        for micro_batch in range(2):
            torch.stack([loss_of(reference, micro_batch, index) for index in range(4 // width)]).mean().backward()
            with accumulating(wrapped, micro_batch == 1):
                loss_of(wrapped, micro_batch, get_rank() // width).backward()
        assert_matches(gradients(model), gradients(reference))
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, norm_type)
        norm = clip_grad_norm_(set(model.parameters()), 0.01, norm_type)
        assert expected > 0.01 and type(norm) is torch.Tensor
        assert_matches(norm, expected)
        assert_matches(gradients(model), gradients(reference))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_matches(whole(model.state_dict()), reference.state_dict())


@pytest.mark.parametrize(
    ("shape", "wrapper", "mode", "experts", "reentrant", "options"),
    [
        ((2, 2), "ddp", "all_to_all", 7, False, {"fused": True}),
        ((2, 2), "fsdp", "all_to_all", 7, True, {"foreach": True}),
        ((2, 2), "hsdp", "all_to_all", 3, False, {}),
        ((4,), "fsdp at the root", "all_to_all", 5, None, {}),
        ((4, 1), "ddp", "all_to_all", 3, True, {}),
        ((2, 2), "ddp", "all_reduce", 7, False, {}),
        ((2, 2), "ddp over copies", "all_reduce", 7, True, {}),
        ((2, 2), "fsdp over copies", "all_reduce", 8, None, {}),
    ],
    ids=str,
)
def test_accumulating_clipping_and_adamw_match_one_process(ranks, shape, wrapper, mode, experts, reentrant, options):
    ranks.run(4, trains_like_one_process, shape, wrapper, mode, experts, reentrant, options)


def on_three_axes(shape):
    reference, layer = make_layer(3), shard_experts(make_layer(3), mesh_of(*shape))
    torch.stack([loss_of(reference, 0, index) for index in range(4)]).mean().backward()
    loss_of(layer, 0, get_rank()).backward()
    assert_matches(layer.down_proj.grad.to_local(), reference.down_proj.grad[layer.share.experts])


@pytest.mark.parametrize("shape", [(2, 2, 1), (2, 1, 2)], ids=str)
def test_gradients_are_averaged_over_every_axis_of_copies(ranks, shape):
    ranks.run(4, on_three_axes, shape)


def test_clipping_in_one_process_is_pytorchs():
    for norm_type, dtype in (1, torch.float32), (2.5, torch.float64), ("inf", torch.bfloat16):
        ours, theirs = (Model().to(dtype) for _ in range(2))
        for model in (ours, theirs):
            model.layers[0](batch(9, dtype=dtype)[0]).sum().backward()  # The rest have no gradients.
        norm = clip_grad_norm_(ours.parameters(), torch.tensor(0.1), norm_type)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), 0.1, norm_type))
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    assert clip_grad_norm_([], 1) == 0
    ours.layers[0].down_proj.grad[0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(ours.parameters(), 1, error_if_nonfinite=True)
    for arguments, message in [((ours, 1), "parameters"), (([], -1), "max_norm"), (([], 1, 0), "norm_type")]:
        with pytest.raises(ArgumentError, match=message):
            clip_grad_norm_(*arguments)


def under_a_bfloat16_policy():
    reference, model = Model(2).bfloat16(), Model(2)  # Of more, a rounding could change a token's experts.
    parallel(model, mesh_of(2, 2), "fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    inputs = [batch(6, seed=rank)[0] for rank in range(4)]
    (reference(torch.cat(inputs).bfloat16()).float().square().sum() / 4).backward()
    output = model(inputs[get_rank()])
    output.float().square().sum().backward()
    assert output.dtype == torch.bfloat16 and {grad.dtype for grad in gradients(model).values()} == {torch.float32}
    assert_matches(gradients(model), gradients(reference), torch.bfloat16)


def test_a_mixed_precision_policy_reaches_the_experts(ranks):
    ranks.run(4, under_a_bfloat16_policy)


def scales_gradients(wrapper):
    reference, model = Model(), Model()
    wrapped, scaler = parallel(model, mesh_of(2, 2), wrapper), torch.GradScaler("cpu", init_scale=64.0)
    optimizer = adamw(model)
    torch.stack([loss_of(reference, 0, index) for index in range(4)]).mean().backward()
    adamw(reference).step()
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(loss_of(wrapped, 0, get_rank())).backward()
        if overflows and get_rank() % 2:
            model.layers[0].down_proj.grad.to_local()[0, 0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32
    assert_matches(whole(model.state_dict()), reference.state_dict())


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_gradient_scaler_skips_a_step_on_every_rank(ranks, wrapper):
    ranks.run(4, scales_gradients, wrapper)


def copies_that_nothing_averages():
    mesh, x = mesh_of(2, 2), batch(5)[0]
    for group in (mesh["experts"], mesh.get_group("experts")):
        model = parallel(Model(), group, "fsdp")
        with torch.no_grad():
            assert_matches(model(x), Model()(x))
        with pytest.raises(ArgumentError, match=r"sharded over FSDP's ranks, \[0, 1, 2, 3\].*DeviceMesh of them all"):
            model(x)
    with pytest.raises(ArgumentError, match="sharded over FSDP's ranks"):
        parallel(Model(), mesh, "fsdp over copies")(x)
    layer = exclude_experts_from_ddp(shard_experts(make_layer(), group), group)
    with pytest.raises(ArgumentError, match="sharded over DDP's ranks"):
        DistributedDataParallel(layer)(x)
    model = nn.Sequential(nn.Linear(16, 16), shard_experts(make_layer(), mesh))
    with pytest.raises(ArgumentError, match="ignored_params"):
        fully_shard(model, mesh=mesh)
    assert type(model[0].weight) is nn.Parameter
    with pytest.raises(ArgumentError, match="call shard_experts before fully_shard"):
        shard_experts(fully_shard(make_layer(), mesh=mesh), mesh)
    with pytest.raises(ArgumentError, match="the mesh must be in the order"):
        shard_experts(make_layer(), DeviceMesh("cpu", [[0, 1], [3, 2]]))


def test_a_wrapper_over_other_ranks_than_the_experts_raises(ranks):
    ranks.run(4, copies_that_nothing_averages)


def with_the_router_ignored():
    def ignoring(group, shards_first=True, wraps_the_linear=False):
        model = Model().requires_grad_(False)
        model.first.requires_grad_()
        if not shards_first:
            fully_shard(model, mesh=mesh_of(4), ignored_params=set(model.layers.parameters()))
        for layer in model.layers:
            shard_experts(layer, group).down_proj.requires_grad_()
        for module in [model.first] * wraps_the_linear + [model] * shards_first:
            fully_shard(module, mesh=mesh_of(4), ignored_params=set(model.layers.parameters()))
        return model

    mesh, reference = mesh_of(2, 2), Model()
    torch.stack([loss_of(reference, 0, index) for index in range(4)]).mean().backward()
    loss_of(model := ignoring(mesh), 0, get_rank()).backward()
    assert_matches(model.layers[0].down_proj.grad.full_tensor(), reference.layers[0].down_proj.grad)
    for options in {}, {"shards_first": False}, {"wraps_the_linear": True}:
        with pytest.raises(ArgumentError, match=r"sharded over FSDP's ranks, \[0, 1, 2, 3\]"):
            ignoring(mesh["experts"], **options)(batch(5)[0])


def test_fsdp_is_checked_even_if_it_ignores_the_whole_layer(ranks):
    ranks.run(4, with_the_router_ignored)


def wrapped_too_soon():
    layer = make_layer(7)
    wrapped = DistributedDataParallel(layer)  # It would wait for the whole experts' gradients, and average none.
    shard_experts(layer, mesh_of(2, 2))
    with pytest.raises(ArgumentError, match=r"DDP holds experts .* build it after sharding"):
        wrapped(batch(5)[0])


def test_ddp_built_before_sharding_raises(ranks):
    ranks.run(4, wrapped_too_soon)


def seeded_alike():
    layer = shard_experts(make_layer(8), mesh_of(2, 2))
    for initialise in (nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_):
        torch.manual_seed(0)
        before = layer.down_proj.full_tensor()
        drawn = initialise(layer.down_proj).full_tensor()
        assert len(drawn.unique(dim=0)) == 8 and not torch.equal(drawn, before)
        layer(batch(5)[0])  # The copies agree.
    assert nn.init.normal_(layer.gate_up_proj.data, 3, std=0.01).full_tensor().sub(3).abs().max() < 0.1


def test_pytorchs_initialisers_give_each_share_its_own_experts(ranks):
    ranks.run(4, seeded_alike)


def seeded_apart(mode):
    def fresh(mesh, seed):
        layer = shard_experts(
            MoE(**make_layer(7, shared_intermediate_size=4).options(), device="meta"), mesh, mode=mode
        )
        if mesh.ndim == 1:
            fully_shard(layer, mesh=mesh, ignored_params=expert_parameters(layer))
        torch.manual_seed(seed)
        layer.to_empty(device="cpu").reset_parameters()
        return layer

    mesh, x = mesh_of(2, 2), batch(5)[0]
    layer = fresh(mesh, get_rank())
    state = whole(layer.state_dict())
    torch.testing.assert_close(state, whole(fresh(mesh_of(4), 0).state_dict()), rtol=0, atol=0)
    assert all(len(weight.unique(dim=0)) == len(weight) for weight in state.values())
    reference = MoE(**layer.options())
    reference.load_state_dict(state)
    assert_matches(layer(x), reference(x))

    with torch.no_grad():
        reference.down_proj.add_(get_rank() // 2)
    layer = shard_experts(reference, mesh, mode=mode)
    assert torch.equal(layer.down_proj.full_tensor(), state["down_proj"])
    with torch.no_grad():
        layer.down_proj.to_local().mul_(1 + 1e-6 * (get_rank() == 3))
    with pytest.raises(ArgumentError, match=r"each copy of an expert must be the same.*ranks 1 and 3"):
        layer(x)


@pytest.mark.parametrize("mode", ["all_to_all", "all_reduce"])
def test_copies_start_equal_whatever_the_seeds_and_cannot_drift(ranks, mode):
    ranks.run(4, seeded_apart, mode)


def copies_serve_apart():
    layer, x = shard_experts(make_layer(), mesh_of(2, 2)), batch(5, seed=get_rank())[0]
    for _ in range(1 + 2 * (get_rank() // 2)):
        with torch.inference_mode():
            assert_matches(layer(x), make_layer()(x))
    layer(x).sum().backward()


def test_copies_need_not_keep_in_step_without_gradients(ranks):
    ranks.run(4, copies_serve_apart)


def training_state(model, optimizer):
    return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(model, optimizer), strict=True))


def step(model, optimizer):
    loss_of(model, 0, get_rank()).backward()
    optimizer.step()
    optimizer.zero_grad()


def moves_between_meshes(folder):
    model = parallel(Model(), mesh_of(2, 2), "fsdp")
    step(model, optimizer := adamw(model))
    dcp.async_save(training_state(model, optimizer), checkpoint_id=folder).result()
    step(model, optimizer)
    expected = whole(model.state_dict())
    for shape, wrapper in ((4,), "ddp"), ((4, 1), "fsdp"):
        other = parallel(Model(), mesh_of(*shape), wrapper)
        dcp.load(state := training_state(other, optimizer := adamw(other)), checkpoint_id=folder)
        set_state_dict(other, optimizer, **state)
        step(other, optimizer)
        assert_matches(whole(get_model_state_dict(other)), expected)

    other = parallel(Model(), mesh_of(2, 2), "hsdp")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(other, {} if get_rank() else copy.copy(expected), options=options)
    torch.testing.assert_close(whole(other.state_dict()), expected, rtol=0, atol=0)

    layer = shard_experts(MoE(**torch.load(STORED / "options.pt")), mesh_of(2, 2))
    dcp.load({"model": layer.state_dict()}, checkpoint_id=STORED / "distributed")
    stored = torch.load(STORED / "expected.pt")
    assert_matches(layer(stored["x"]), stored["output"])
    distributed.barrier()


def test_checkpoints_move_between_meshes_and_the_releases_still_load(ranks, tmp_path):
    ranks.run(4, moves_between_meshes, tmp_path)
