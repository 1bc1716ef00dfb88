"""A selection bias that moves between a checkpointed forward pass and its recomputation."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moeroute import ArgumentError, gate, route, update_selection_bias
from moeroute.ops import bias_history
from support.layers import batch, make_layer

pytestmark = pytest.mark.usefixtures("one_thread")
each_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def update(bias):
    """Large enough to change most tokens' experts."""
    update_selection_bias(bias, bias.argsort().argsort(), rate=0.3)


def gradients(order, function, bias, parameters=(), change=update):
    """Follow `order`: a capital is a batch's forward pass and its small letter the backward, + updates, ? evaluates."""
    inputs, outputs = {}, {}
    for event in order:
        if event == "+":
            change(bias)
        elif event == "?":
            with torch.no_grad():
                function(batch(5)[0].requires_grad_())
        elif event.isupper():
            inputs[event] = batch(20, seed=ord(event))[0].requires_grad_()
            outputs[event] = function(inputs[event])
        else:
            outputs.pop(event.upper()).square().sum().backward()
    return [leaf.grad for leaf in (*inputs.values(), *parameters)]


def layer_gradients(order, wrap=lambda layer: layer, **options):
    layer = make_layer(selection_bias=True)
    return gradients(order, wrap(layer), layer.selection_bias, layer.parameters(), **options)


def checkpointed(reentrant):
    return lambda function: partial(checkpoint, function, use_reentrant=reentrant)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize("order", ["A+a", "A++?a", "Aa+Bb+Cc", "A?a+", "A+B+ab", "A+Ba+Cbc", "+AB+ba"])
def test_gradients_are_those_of_the_forward_pass_in_any_order(order, reentrant):
    assert_equal(layer_gradients(order, checkpointed(reentrant)), layer_gradients(order))


@each_kind
@pytest.mark.parametrize("order", ["A+a", "A+?a", "Aa+Bb+Cc", "A+B+ab", "A+Ba+Cbc"])
def test_a_change_through_data_which_leaves_the_version(order, reentrant):
    options = {"change": lambda bias: bias.data.copy_(bias.roll(3) + torch.linspace(0, 1, len(bias)))}
    assert_equal(layer_gradients(order, checkpointed(reentrant), **options), layer_gradients(order, **options))


@each_kind
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(reentrant, inner):
    nested = layer_gradients("A+B+ab", lambda layer: checkpointed(reentrant)(checkpointed(inner)(layer)))
    assert_equal(nested, layer_gradients("A+B+ab"))


@each_kind
def test_a_compiled_layer_in_a_checkpoint(reentrant):
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    actual = layer_gradients("A+a", lambda layer: checkpointed(reentrant)(compiled(layer)))
    assert_equal(actual, layer_gradients("A+a"))


@each_kind
@pytest.mark.parametrize("choose", [gate, route])
@pytest.mark.parametrize("hold", [torch.clone, torch.nn.Parameter, lambda bias: bias.repeat_interleave(2)[::2]])
def test_the_bare_operators(choose, hold, reentrant):
    def run(wrap):
        bias = hold(torch.linspace(0, 0.2, 16))
        return gradients("A+B+ab", wrap(lambda logits: choose(logits, 2, bias=bias).weights), bias)

    assert_equal(run(checkpointed(reentrant)), run(lambda function: function))


@each_kind
def test_a_patched_router(reentrant):
    from moeroute.hf import patch
    from support.hf import prompt, tiny_model

    def run(is_checkpointed):
        model = tiny_model("deepseek_v3").train()
        patch(model)
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = model(prompt(), labels=prompt(), use_cache=False).loss
        for block in model.model.layers:
            update(block.mlp.gate.e_score_correction_bias)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_equal(run(True), run(False))


@each_kind
def test_biases_that_take_turns_in_the_same_memory(reentrant):
    """As under FSDP, which frees each layer's parameters and gives their memory to the next."""
    values, memory = torch.rand(2, 16, generator=torch.Generator().manual_seed(0)), torch.empty(16).numpy()
    x = batch(20)[0].requires_grad_()

    def layer(number, logits):
        memory[:] = values[number]
        return logits * gate(logits, 2, bias=biases[number]).weights.sum(-1, keepdim=True)

    biases, wrapped = [torch.from_numpy(memory) for _ in values], checkpointed(reentrant)(layer)
    wrapped(1, wrapped(0, x)).sum().backward()
    assert_equal(x.grad, torch.autograd.grad(layer(1, layer(0, x)).sum(), x)[0])


def on_another_thread(bias):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(update, bias).result()


@each_kind
@pytest.mark.parametrize("change", [torch.Tensor.neg_, on_another_thread])
def test_a_change_that_cannot_be_undone_raises_only_before_a_recomputation(change, reentrant):
    with pytest.raises(ArgumentError, match=r"selection bias was changed in place.*after the backward pass"):
        layer_gradients("A+a", checkpointed(reentrant), change=change)
    expected = layer_gradients("A+aB+b", change=change)
    assert_equal(layer_gradients("Aa+Bb", checkpointed(reentrant), change=change), expected)


@each_kind
@pytest.mark.parametrize("change", [torch.Tensor.neg_, on_another_thread])
@pytest.mark.parametrize("order", ["A+Bab", "A+?a", "A+B+Cbac", "Aa+B+Cbc", "A+Ba+Cbc"])
def test_a_later_forward_pass_does_not_hide_such_a_change(order, change, reentrant):
    actual = layer_gradients(order, checkpointed(reentrant), change=change)
    assert_equal(actual, layer_gradients(order, change=change))


def test_a_forward_pass_on_another_thread_is_not_taken_for_an_earlier_one():
    def run(wrap):
        layer = make_layer(selection_bias=True)
        gradients("Aa+", wrap(layer), layer.selection_bias)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gradients, "Bb", wrap(layer), layer.selection_bias).result()

    assert_equal(run(checkpointed(True)), run(lambda layer: layer))


@each_kind
def test_an_update_inside_the_checkpoint_raises(reentrant):
    def updating(layer, x):
        output = layer(x)
        update(layer.selection_bias)
        return output.sin()

    with pytest.raises(ArgumentError, match="outside the checkpointed function"):
        layer_gradients("Aa", lambda layer: checkpointed(reentrant)(partial(updating, layer)))


def test_the_history_is_bounded_and_goes_with_its_bias():
    kept, known = "+" * bias_history.KEPT_UPDATES, set(bias_history._histories)
    assert_equal(layer_gradients(f"?{kept}+A{kept}a", checkpointed(False)), layer_gradients(f"?{kept}+A{kept}a"))
    with pytest.raises(ArgumentError, match="updated more than 64 times"):
        layer_gradients(f"A{kept}+++a", checkpointed(False))
    bias = torch.zeros(8)
    gate(torch.zeros(1, 8), 2, bias=bias)
    key = bias_history._key(bias)
    assert key in set(bias_history._histories) - known
    del bias
    assert key not in bias_history._histories
