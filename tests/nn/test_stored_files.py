"""What version 0.1.0 stored still opens, and what is stored now travels."""

import enum
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

import moeroute
from moeroute import ArgumentError, Choice, Groups, MoE, Plan, Route, Routing
from moeroute.verify.accuracy import judge_plan
from support import assert_same_bits
from support.experts import assert_by_row

STORED = Path(__file__).parent / "fixtures" / "0.1.0"
OPTIONS = {
    "hidden_size": 6,
    "intermediate_size": 4,
    "num_experts": 8,
    "k": 2,
    "renormalize": True,
    "scoring": "sigmoid",
    "scale": 2.5,
    "groups": [4, 2, 2],
    "capacity_factor": 1.1,
    "activation": "gelu",
    "selection_bias": True,
}


def assert_is_the_stored_layer(layer):
    expected = torch.load(STORED / "expected.pt")
    assert layer.options() == OPTIONS and layer.groups.count == 4
    assert (layer.gated, layer.shared_intermediate_size, layer.shared_down_proj) == (True, 0, None)
    assert_by_row(layer(expected["x"]), expected["output"])


def through_torch_save(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()))


def through_yaml(value):
    yaml = pytest.importorskip("yaml")
    return yaml.safe_load(yaml.safe_dump(value))


def test_options_and_a_state_dict():
    layer = MoE(**torch.load(STORED / "options.pt"))
    layer.load_state_dict(torch.load(STORED / "state_dict.pt"))
    assert_is_the_stored_layer(layer)


def test_a_whole_layer():
    assert_is_the_stored_layer(torch.load(STORED / "layer.pt", weights_only=False))
    assert_is_the_stored_layer(pickle.loads((STORED / "layer.pickle").read_bytes()))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint():
    other = MoE(6, 4, 8, 1, renormalize=False, groups=Groups(2, 1, 1), selection_bias=True)
    state = {"model": other.state_dict(), "options": other.options()}
    dcp.load(state, checkpoint_id=STORED / "distributed")
    layer = MoE(**state["options"])
    layer.load_state_dict(state["model"])
    assert_is_the_stored_layer(layer)


@pytest.mark.parametrize("weights_only", [True, False])
def test_results(weights_only):
    groups, routing, choice, route, plan = results = torch.load(STORED / "results.pt", weights_only=weights_only)
    assert [*map(type, results)] == [Groups, Routing, Choice, Route, Plan]
    assert groups == (4, 2, 2) and torch.equal(moeroute.gate(routing.logits, 2).expert_ids, choice.expert_ids)
    assert judge_plan(plan, route.expert_ids, 8).passed

    again = through_torch_save(results)
    assert [*map(type, again)] == [*map(type, results)]
    assert_same_bits(again[1:], results[1:])


def test_an_error():
    error = pickle.loads((STORED / "error.pickle").read_bytes())
    assert (type(error), str(error), error.code) == (ArgumentError, "x must be a tensor", 161001)


def test_a_patched_model():
    pytest.importorskip("transformers")
    stored = torch.load(STORED / "patched_model.pt", weights_only=False)
    model, block = stored["model"], stored["model"].layers[0].mlp
    assert isinstance(block.gate, moeroute.hf.routers.FusedRouter) and stored["report"].patched == ["layers.0.mlp.gate"]
    assert_by_row(block(stored["x"]), stored["output"])
    moeroute.hf.unpatch(model)
    assert not isinstance(block.gate, moeroute.hf.routers.FusedRouter)
    assert model.config._experts_implementation != "moeroute"


def test_unpickling_may_be_what_imports_moeroute():
    script = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)))"
    layer = (STORED / "layer.pickle").read_bytes()
    finished = subprocess.run([sys.executable, "-c", script], input=layer, capture_output=True, timeout=120)
    assert finished.stdout.decode().strip() == str(MoE), finished.stderr.decode()


def test_former_modules_hold_only_stored_classes_and_hide_nothing():
    with pytest.raises(ImportError):
        from moeroute.gating import gate  # noqa: F401
    assert not {"errors", "gating", "layer", "plan", "routing"} & set(vars(moeroute))


def test_a_whole_layer_still_needs_the_users_trust():
    with pytest.raises(pickle.UnpicklingError, match=r"moeroute\.layer\.MoE"):
        torch.load(STORED / "layer.pt")


@pytest.mark.parametrize("travel", [lambda x: json.loads(json.dumps(x)), through_yaml, through_torch_save])
def test_options_travel_whatever_types_they_were_given_in(travel):
    names = enum.Enum("Names", {"GELU": "gelu"}, type=str)
    foreign = {"k": numpy.int64(2), "scale": numpy.float32(2.5), "capacity_factor": numpy.float64(1.1)}
    foreign |= {"scoring": numpy.str_("sigmoid"), "activation": names.GELU, "groups": [*numpy.array([4, 2, 2])]}
    original = MoE(**OPTIONS | foreign)
    original.scale = numpy.float32(2.5)
    assert repr(original.options()) == repr(OPTIONS)
    layer = MoE(**travel(original.options()))
    layer.load_state_dict(torch.load(STORED / "state_dict.pt"))
    assert_is_the_stored_layer(layer)
