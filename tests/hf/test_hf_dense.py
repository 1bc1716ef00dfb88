"""Plain linear layers under `patch`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from moeroute import hf
from support.hf import operators, output_and_gradients, prompt, tiny_model
from support.layers import assert_matches

pytestmark = pytest.mark.usefixtures("one_thread")


def is_served(layer):
    return operators(layer, torch.ones(1, layer.in_features, dtype=layer.weight.dtype))["moeroute.linear"] == 1


def test_the_report_lists_just_the_layers_that_are_served():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model("qwen2_moe", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj = Doubled(32, 32)
    attention.k_proj.forward = lambda x: x
    model.spare = nn.Linear(4, 4, dtype=torch.float64)
    expected = output_and_gradients(model)
    report = hf.patch(model)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert report.dense == [name for name, layer in layers.items() if is_served(layer)]
    assert {name.rpartition(".")[2] for name in layers.keys() - report.dense} == {"q_proj", "k_proj", "spare"}
    assert_matches(output_and_gradients(model), expected)
    hf.unpatch(model)
    assert not any(map(is_served, layers.values()))


def test_hooks_ties_and_later_weights_are_kept():
    model = tiny_model("mixtral", tie_word_embeddings=True)
    model.lm_head.register_forward_hook(lambda module, args, output: output + 1)
    expected, text = output_and_gradients(model), repr(model)
    assert "lm_head" in hf.patch(model).dense
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert repr(model) == text
    assert_matches(output_and_gradients(model), expected)
    model.lm_head.weight, model.lm_head.bias = nn.Parameter(torch.eye(32)), nn.Parameter(torch.ones(32))
    assert model.lm_head(input=torch.ones(32)).tolist() == [3] * 32


def test_a_result_can_be_changed_in_place_as_pytorchs_can():
    model, x = tiny_model("mixtral"), torch.ones(2, 3, 32)
    hf.patch(model)
    with torch.no_grad():
        total = model.lm_head(x)
    total += model.lm_head(x)
    assert total.requires_grad and torch.equal(total, 2 * model.lm_head(x).detach_())


def test_an_input_that_has_to_be_copied_can_be_changed_in_place_as_in_pytorch():
    model, x = tiny_model("mixtral"), torch.randn(2, 32, 3)

    def gradient():
        layer, hidden = model.model.layers[0].self_attn.q_proj, x.clone().transpose(1, 2)
        hidden += layer(hidden)[..., :1]
        return torch.autograd.grad(hidden.sum(), layer.weight)

    expected = gradient()
    hf.patch(model)
    torch.testing.assert_close(gradient(), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_served_with_its_own_weight(clone):
    model, x = tiny_model("mixtral"), torch.ones(32)
    hf.patch(model)
    other, expected = clone(model.lm_head), model.lm_head(x)
    nn.init.zeros_(model.lm_head.weight)
    assert is_served(other)
    assert torch.equal(other(x), expected)


def test_a_patched_model_moves_to_other_types_and_devices():
    model = tiny_model("mixtral")
    hf.patch(model)
    x, layer = torch.randn(3, 32, dtype=torch.float64), model.lm_head.double()
    assert torch.equal(layer(x), nn.functional.linear(x, layer.weight))
    assert layer.to("meta")(x.to("meta")).shape == (3, 64)


def test_a_parametrization_made_after_patching_is_applied():
    model, x = tiny_model("mixtral"), torch.randn(3, 32)
    expected = x @ model.lm_head.weight.tanh().T
    hf.patch(model)
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
    for switch, served in (hf.unpatch, False), (hf.patch, True):
        switch(model)
        assert is_served(model.lm_head) == served
        assert_matches(model.lm_head(x), expected)


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model = tiny_model("mixtral")
    hf.patch(model)
    gc.collect(1)
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading(family, patch_first):
    accelerate, model = pytest.importorskip("accelerate"), tiny_model(family)
    expected = model(prompt()).logits
    report = hf.patch(model) if patch_first else None
    accelerate.cpu_offload(model.model.layers, "cpu")
    report = report or hf.patch(model)
    assert_matches(model(prompt()).logits, expected)
    counts = operators(model, prompt())
    assert (counts["moeroute.experts"], counts["moeroute.linear"]) == (2, len(report.dense))
    hf.unpatch(model)
    assert torch.equal(model(prompt()).logits, expected)
