"""Llama 4's block, against its own code."""

import copy
import pickle

import pytest
import torch

from moeroute import ArgumentError, hf
from support.hf import FUSED, compiled, operators, output_and_gradients, prompt, tiny_model
from support.layers import assert_matches

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def model():
    return tiny_model("llama4_text", num_hidden_layers=1)


@pytest.fixture
def block(model):
    return model.model.layers[0].feed_forward


def paths(model):
    """Whether our experts ran, and whether a row was made for every expert and token."""
    counts = operators(model)
    return counts[FUSED] == 1, counts["aten.repeat"] == 1


@pytest.mark.parametrize("k", [1, 3])
def test_only_the_chosen_rows_are_made(k):
    model = tiny_model("llama4_text", num_hidden_layers=1, num_experts_per_tok=k)
    expected = output_and_gradients(model)
    logits = getattr(model(prompt(), output_router_logits=True), "router_logits", None)
    assert hf.patch(model) == hf.patch(model)
    assert paths(model) == (True, False)
    assert_matches(output_and_gradients(model), expected)
    torch.testing.assert_close(getattr(model(prompt(), output_router_logits=True), "router_logits", None), logits)


def wake_every_expert(block):
    block.router.register_forward_hook(lambda module, args, output: (output[0] + 0.1, output[1]))


def shift_the_input(block):
    block.experts.register_forward_pre_hook(lambda module, args: args[0] + 0.1)


def shift_the_output(block):
    block.experts.register_forward_hook(lambda module, args, output: output + 0.1)


def choose_more(block):
    block.router.top_k = 5


def replace_the_activation(block):
    block.experts.act_fn.forward = torch.sigmoid


@pytest.mark.parametrize(
    "change", [wake_every_expert, shift_the_input, shift_the_output, choose_more, replace_the_activation]
)
def test_later_hooks_and_changes_take_effect(model, block, change):
    reference = copy.deepcopy(model)
    hf.patch(model)
    change(block)
    change(reference.model.layers[0].feed_forward)
    assert paths(model) == (change is not replace_the_activation, True)
    assert_matches(output_and_gradients(model), output_and_gradients(reference))


def halved(module):
    class Halved(type(module)):
        def forward(self, x):
            output = super().forward(x)
            return (output[0] / 2 + 0.1, output[1]) if isinstance(output, tuple) else output / 2 + 0.1

    module.__class__ = Halved


@pytest.mark.parametrize("part", ["", "router"])
def test_a_block_that_computes_something_else_keeps_its_code(model, block, part):
    halved(block.get_submodule(part))
    expected = output_and_gradients(model)
    hf.patch(model)
    assert paths(model) == (True, True)
    assert_matches(output_and_gradients(model), expected)


def test_experts_that_compute_something_else_are_refused(model, block):
    halved(block.experts)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ArgumentError, match="cannot serve"):
        hf.patch(model)
    assert [type(module) for module in model.modules()] == classes


def test_compiling_copying_autocast_and_an_empty_batch(model, block):
    x = torch.randn(2, 9, 32)
    expected = block(x)[0]
    hf.patch(model)
    for run in (compiled(block), pickle.loads(pickle.dumps(block))):
        assert_matches(run(x)[0], expected)
    with torch.autocast("cpu", torch.bfloat16):
        ours = block(x)[0]
        assert block(x[:0])[0].shape == (0, 32)
        hf.unpatch(model)
        assert ours.dtype == block(x)[0].dtype
        assert_matches(ours, block(x)[0], torch.bfloat16)
