"""`apply_experts` and the general layouts under it, against the float64 formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeroute
from moeroute import ArgumentError, apply_experts
from moeroute.ops.experts import run_experts
from moeroute.ops.linear import router_logits
from moeroute.ops.projection import Projection
from moeroute.verify import formulas
from moeroute.verify.accuracy import DTYPES
from support import LAYOUTS, Inputs, assert_same_bits, each_dtype, each_layout
from support.experts import (
    assert_by_row,
    assert_experts,
    assert_experts_and_gradients,
    experts_problem,
    in_float64,
    with_gradients,
)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 4, 2, 64, 32), (23, 3, 3, 67, 45), (150, 2, 2, 32, 16)], ids=str)
def test_forward_and_backward(inputs, guarded, dtype, shape):
    tensors = experts_problem(inputs, *shape, dtype)
    assert_experts(tensors)
    assert_experts_and_gradients(tensors, inputs.normal(*tensors[0].shape, dtype=dtype))


def test_the_way_of_a_processor_with_a_matrix_unit(monkeypatch):
    from moeroute.backends.cpu.gemm import matrix_unit

    monkeypatch.setitem(matrix_unit._HAS_MATRIX_UNIT, torch.bfloat16, True)
    inputs = Inputs("cpu")
    tensors = experts_problem(inputs, 150, 2, 2, 37, 19, torch.bfloat16)  # A shape that nothing has prepared.
    assert_experts_and_gradients(tensors, inputs.normal(*tensors[0].shape, dtype=torch.bfloat16))


@pytest.mark.parametrize("activation", formulas.ACTIVATIONS)
def test_each_activation_over_its_whole_range(inputs, activation):
    tokens = torch.stack([torch.linspace(-12, 12, 97), torch.ones(97)], 1).to(inputs.device)
    ids, ones = inputs.tensor([[0]] * 97), inputs.tensor([[1.0]] * 97)
    gate_up, down = inputs.tensor([[[1.0, 0.0], [0.0, 1.0]]]), inputs.tensor([[[1.0], [0.0]]])
    result = apply_experts(tokens, ids, ones, gate_up, down, activation=activation)[:, 0]
    torch.testing.assert_close(
        result.double(), formulas.ACTIVATIONS[activation](tokens[:, 0].double()), rtol=1e-6, atol=5e-7
    )


@settings(max_examples=60)
@given(
    count=st.integers(0, 40) | st.sampled_from([193, 700]),
    experts=st.integers(1, 5),
    k=st.integers(1, 3),
    hidden=st.integers(16, 140) | st.sampled_from([96, 128, 513, 1056, 2100]),
    width=st.integers(16, 140) | st.sampled_from([32, 160, 1027]),
    dtype=st.sampled_from(list(DTYPES.values())),
    transposed=st.booleans(),
)
def test_any_shape_on_the_cpu(count, experts, k, hidden, width, dtype, transposed):
    tensors = list(
        experts_problem(Inputs("cpu"), min(count, 2**24 // (hidden * width)), experts, k, hidden, width, dtype)
    )
    if transposed:
        tensors[3:] = (x.mT.contiguous().mT for x in tensors[3:])
    assert_experts(tensors)


def test_many_rows_at_any_thread_count(set_threads):
    tensors = experts_problem(Inputs("cpu"), 900, 3, 3, 100, 72)
    results = []
    for threads in 1, 2, 7:
        set_threads(threads)
        assert_experts(tensors)
        results.append(router_logits(tensors[0], tensors[3][0]))
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_nan_stays_in_its_token(transposed):
    tensors = list(experts_problem(Inputs("cpu"), 200, 2, 1, 80, 80))
    if transposed:
        tensors[3:] = (x.mT.contiguous().mT for x in tensors[3:])
    tensors[0][::9] = torch.nan
    clean = torch.arange(200) % 9 != 0
    assert_by_row(apply_experts(*tensors)[clean], formulas.apply_experts(*tensors)[clean])


@each_layout
def test_any_layout(inputs, layout):
    tensors = [layout(x) for x in experts_problem(inputs, 6, 3, 2, 24, 20)]
    assert_experts(tensors)


@pytest.mark.parametrize(("hidden", "width"), [(24, 20), (48, 21), (21, 80)])
def test_transposed_weights_biases_and_custom_steps(inputs, hidden, width):
    def formula(tokens, ids, weights, up, up_bias, down, down_bias):
        def run(expert, rows):
            return ((rows @ up[expert] + up_bias[expert]).tanh()[:, ::2] @ down[expert] + down_bias[expert]).sin()

        return formulas.mix_experts(tokens, ids, weights, len(up), run)

    def ours(tokens, ids, weights, up, up_bias, down, down_bias):
        projections = Projection(up.mT, up_bias), Projection(down.mT, down_bias)
        return run_experts(tokens, ids, weights, *projections, lambda x: x.tanh()[:, ::2], torch.sin)

    tokens, ids, weights, up, down = experts_problem(inputs, 19, 3, 2, hidden, width)
    biases = inputs.normal(3, 2 * width), inputs.normal(3, hidden)
    tensors = tokens, ids, weights, up.mT.contiguous(), biases[0], down.mT.contiguous(), biases[1]
    incoming = inputs.normal(19, hidden)
    exact = with_gradients(formula, in_float64(tensors), incoming)
    for found, wanted in zip(with_gradients(ours, tensors, incoming), exact, strict=True):
        assert_by_row(found, wanted, wanted.square().mean().sqrt())  # All rows have terms of one size.


def test_a_skipped_token_is_never_read_and_an_idle_expert_gets_zeros(inputs):
    tokens, _, weights, gate_up, down = experts_problem(inputs, 3, 3, 2, 16, 16)
    tokens[1], gate_up[1], down[1] = torch.nan, torch.nan, torch.nan
    tensors = tokens, inputs.tensor([[0, 2], [-1, 3], [2, 2**32 + 1]]), weights, gate_up, down
    result, *grads = with_gradients(apply_experts, tensors, torch.ones_like(tokens))
    for tensor in apply_experts(*tensors), result, *grads:
        assert tensor.isfinite().all() and not tensor[1].any() and tensor[0].any()


@pytest.mark.parametrize(("count", "experts"), [(0, 3), (4, 0)])
def test_no_tokens_or_no_experts(inputs, count, experts):
    tensors = experts_problem(inputs, count, experts, 2, 16, 16)
    result, *grads = with_gradients(apply_experts, tensors, torch.ones_like(tensors[0]))
    assert result.shape == apply_experts(*tensors).shape == (count, 16)
    assert not any(tensor.any() for tensor in (result, apply_experts(*tensors), *grads))


def test_autocast_sets_the_type_of_the_products(inputs):
    tokens, ids, weights, gate_up, down = experts_problem(inputs, 5, 3, 2, 16, 16)
    with torch.autocast(inputs.device.type, torch.bfloat16):
        result = apply_experts(tokens, ids, weights, gate_up, down)
    assert_same_bits(result, apply_experts(tokens.bfloat16(), ids, weights, gate_up.bfloat16(), down.bfloat16()))


@pytest.mark.parametrize("learns", [False, True])
def test_one_graph_serves_every_batch_size(inputs, learns):
    torch.compiler.reset()
    compiled = torch.compile(apply_experts, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in 5, 11:
            tensors = experts_problem(inputs, count, 3, 2, 24, 20)
            if learns:
                results = [with_gradients(function, tensors, tensors[0]) for function in (compiled, apply_experts)]
                torch.testing.assert_close(*results)
            else:
                assert_same_bits(compiled(*tensors), apply_experts(*tensors))


@pytest.mark.parametrize(
    ("position", "spoil", "name"),
    [
        (0, lambda x: x[None], "tokens"),
        (1, lambda x: x[1:], "expert_ids"),
        (1, lambda x: x.float(), "expert_ids"),
        (2, lambda x: x[:, 1:], "weights"),
        (3, lambda x: x[:, 1:], "gate_up_proj"),
        (3, lambda x: x.half(), "gate_up_proj"),
        (4, lambda x: x.mT, "down_proj"),
        (4, lambda x: None, "down_proj"),
    ],
)
def test_bad_arguments(position, spoil, name):
    tensors = list(experts_problem(Inputs("cpu"), 5, 3, 2, 8, 6))
    with pytest.raises(ArgumentError, match="activation must be one of"):
        apply_experts(*tensors, activation="swish")
    tensors[position] = spoil(tensors[position])
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        apply_experts(*tensors)


@each_dtype
def test_router_logits_are_float32(inputs, dtype):
    tensors = LAYOUTS["narrowed"](inputs.normal(9, 70, dtype=dtype)), inputs.normal(5, 70, dtype=dtype)
    incoming = inputs.normal(9, 5)
    with torch.autocast(inputs.device.type, torch.bfloat16):
        result, *grads = with_gradients(router_logits, tensors, incoming)
    assert result.dtype == torch.float32
    assert_same_bits(router_logits(*tensors), result)
    exact = with_gradients(lambda x, w: x @ w.T, in_float64(tensors), incoming)
    for pair in zip((result, *grads), exact, strict=True):
        assert_by_row(*pair)


def test_float64_has_an_exact_gradient():
    tensors = [
        x.double().requires_grad_() if x.is_floating_point() else x
        for x in experts_problem(Inputs("cpu"), 4, 2, 2, 3, 2)
    ]
    assert torch.autograd.gradcheck(moeroute.apply_experts, tensors)


@pytest.mark.parametrize("learner", [0, 2, 3, 4])
def test_each_gradient_is_the_same_when_it_is_the_only_one(inputs, learner):
    tensors = list(experts_problem(inputs, 9, 3, 2, 24, 20))
    expected = with_gradients(apply_experts, tensors, tensors[0])[1 + learner - (learner > 0)]
    tensors[learner] = tensors[learner].detach().requires_grad_()
    assert_same_bits(torch.autograd.grad(apply_experts(*tensors), tensors[learner], tensors[0].detach())[0], expected)


def test_only_the_input_and_the_pre_activations_are_saved(inputs):
    tensors, saved = experts_problem(inputs, 9, 3, 2, 24, 20), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        apply_experts(*(x.requires_grad_(x.is_floating_point()) for x in tensors))
    assert saved == [*(x.shape for x in tensors), (18, 40)]


def test_a_second_derivative_raises(inputs):
    tokens, *others = experts_problem(inputs, 4, 3, 2, 16, 16)
    (first,) = torch.autograd.grad(apply_experts(tokens.requires_grad_(), *others).sum(), tokens, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative"):
        (first.square().sum() + tokens.sum()).backward()
