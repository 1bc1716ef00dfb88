"""A layer whose experts are quantised, whole and sharded."""

import copy
import io

import pytest
import torch
from torch import distributed, nn
from torch.distributed import get_rank
from torch.distributed.device_mesh import init_device_mesh

from moeroute import ArgumentError, MoE, clip_grad_norm_, quantize, shard_experts
from support.layers import assert_matches, batch, exact_moe, make_layer, run_layer
from support.quantized import assert_by_token

PROJECTIONS = ("gate_up_proj", "down_proj")


def quantized(format="int8", names=PROJECTIONS, device="cpu"):
    layer = make_layer(5, hidden=64, width=32, shared_intermediate_size=32, device=device)
    for name in names:
        setattr(layer, name, nn.Parameter(quantize(getattr(layer, name), format), requires_grad=False))
    return layer


def test_output_and_gradients_are_those_of_the_dequantised_weights():
    names = (*PROJECTIONS, "shared_gate_up_proj", "shared_down_proj")
    layer, reference, data = quantized(names=names), quantized(names=()), batch(20, 64)
    for name in names:
        getattr(reference, name).data = getattr(layer, name).dequantize()
    results, exact = run_layer(layer, *data), exact_moe(reference, *data)
    assert {name for name, value in results.items() if value is None} == set(names)
    for name in ("output", "x"):
        assert_by_token(results[name], exact[name].value, name)
    assert_matches(results["router_weight"], exact["router_weight"].value, torch.bfloat16)
    assert_matches(layer.bfloat16()(data[0].bfloat16())[0], results["output"][0], torch.bfloat16)


def test_the_state_makes_a_round_trip():
    layer, (x, _), stream = quantized(), batch(9, 64), io.BytesIO()
    torch.save(layer.state_dict(), stream)
    state = torch.load(io.BytesIO(stream.getvalue()))
    alike, floating = quantized(device="meta").to_empty(device="cpu"), MoE(**layer.options(), device="meta")
    alike.load_state_dict(state)
    floating.load_state_dict(state, assign=True)
    assert all(torch.equal(other(x), layer(x)) for other in (alike, floating, copy.deepcopy(layer)))
    assert not floating.down_proj.requires_grad


def test_another_format_is_refused_before_anything_changes():
    for target, source in (quantized(), quantized("fp8")), (quantized(names=()), quantized()):
        for ours, theirs in (target, source), (source, target):
            before = ours.router_weight.detach().add_(1).clone()
            with pytest.raises(ArgumentError, match=r"gate_up_proj must be \w+ like the layer's"):
                ours.load_state_dict(theirs.state_dict())
            assert torch.equal(ours.router_weight, before)
    with pytest.raises(ArgumentError, match="quantised to int8"):
        quantized().reset_parameters()


def sharded(shape, mode):
    mesh = init_device_mesh("cpu", shape)
    reference, data = quantized(), batch(9, 64, seed=get_rank() if mode == "all_to_all" else 0)
    layer, expected = shard_experts(quantized(), mesh, mode=mode), run_layer(reference, *data)
    assert layer.down_proj.to_local().nbytes == reference.down_proj.nbytes // 5 * len(layer.share.experts)
    results = run_layer(layer, *data)
    for name in ("output", "x", "router_weight"):
        assert_matches(results[name], expected[name], name=name)
    assert_matches(*(clip_grad_norm_(model.parameters(), 1) for model in (layer, reference)))

    for assign in (False, True):
        other = shard_experts(quantized(device="meta"), mesh, mode=mode).to_empty(device="cpu")
        other.load_state_dict(reference.state_dict(), assign=assign)
        assert torch.equal(copy.deepcopy(other)(data[0]), results["output"])
        with pytest.raises(ArgumentError, match="must be int8 like the layer's, but was fp8"):
            other.load_state_dict(quantized("fp8").state_dict(), assign=assign)
    with pytest.raises(ArgumentError, match="save the whole layer's"):
        layer.state_dict()
    with pytest.raises(ArgumentError, match="format of gate_up_proj must be the same on every rank"):
        shard_experts(quantized("fp8" if get_rank() else "int8"), mesh)

    layer, reference = (
        shard_experts(quantized(names=PROJECTIONS[:1]), mesh, mode=mode),
        quantized(names=PROJECTIONS[:1]),
    )
    expected = run_layer(reference, *data)["down_proj"]
    distributed.all_reduce(expected)
    assert_matches(run_layer(layer, *data)["down_proj"].full_tensor(), expected / 4)


@pytest.mark.parametrize(("shape", "mode"), [((4,), "all_to_all"), ((2, 2), "all_reduce")])
def test_sharded(ranks, shape, mode):
    ranks.run(4, sharded, shape, mode)
