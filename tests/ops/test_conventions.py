"""PyTorch's conventions: registered operators, compile, export, autocast, checkpointing and meta tensors."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moeroute
from support import assert_same_bits
from support.operators import assert_operators_conform


def core_step(logits, tokens):
    bias = torch.linspace(0, 0.1, 12, device=logits.device)
    options = {"scoring": "sigmoid", "renormalize": True, "bias": bias, "groups": moeroute.Groups(3, 2, 2)}
    weights, ids, plan = moeroute.route(logits, 6, **options, local_experts=range(2, 11), capacity=500, align=2)
    result = moeroute.unpermute(moeroute.permute(tokens, plan) * 2, plan, weights)
    return result + (moeroute.load_balancing_loss(logits, ids, scoring="sigmoid") + moeroute.z_loss(logits))


def separate_step(logits, tokens):
    weights, ids = moeroute.gate(logits[None], 2, mask=logits[None, :, 0] > -1)
    plan = moeroute.make_plan(ids[0], 12)
    return moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights[0])


def cann_step(logits, tokens):
    probs, ids, _ = moeroute.moe_gating_top_k_softmax(logits, logits[:, 0] > 1, 2)
    bounds = (1, logits.shape[0])
    rows, positions = moeroute.moe_token_permute_with_ep(tokens, ids, bounds)
    return moeroute.moe_token_unpermute_with_ep(rows, positions, probs, 2, bounds)


each_step = pytest.mark.parametrize("step", [core_step, separate_step, cann_step])


def batch(inputs, count):
    return inputs.normal(count, 12).round().requires_grad_(), inputs.normal(count, 19).requires_grad_()


def with_gradients(step, tensors):
    result = step(*tensors)
    return result, *torch.autograd.grad(result, tensors, tensors[1].detach())


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_step
def test_opcheck(inputs, step):
    assert_operators_conform(lambda: with_gradients(step, batch(inputs, 5)))


@each_step
def test_one_graph_serves_every_batch_size(inputs, step):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for count in (5, 3, 23, 40):
        tensors = batch(inputs, count)
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(step, tensors))
    assert counter.frame_count == 1


def test_inductor_with_everything_dynamic(inputs, backend, interpreted):
    if backend == "reference" or interpreted:
        pytest.skip("Inductor is slow to compile, and sees the same operators on every back end")
    compiled = torch.compile(cann_step, fullgraph=True, dynamic=True)
    for count in (5, 23):
        tensors = batch(inputs, count)
        assert_same_bits(with_gradients(compiled, tensors), with_gradients(cann_step, tensors))


def test_out_under_compile(inputs):
    plan, rows, out = moeroute.make_plan(inputs.integers(0, 4, 3, 2), 4), inputs.normal(6, 5), inputs.normal(3, 5)
    torch.compile(moeroute.unpermute, fullgraph=True, backend="aot_eager")(rows, plan, out=out)
    assert_same_bits(out, moeroute.unpermute(rows, plan))


@each_step
def test_export_with_any_batch_size(inputs, step):
    class Step(torch.nn.Module):
        def forward(self, logits, tokens):
            return step(logits, tokens)

    axes = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Step(), batch(inputs, 5), dynamic_shapes=(axes, axes))
    assert "moeroute.unpermute" in str(program.graph)
    tensors = batch(inputs, 23)
    torch.testing.assert_close(program.module()(*tensors), step(*tensors))


@each_step
def test_autocast_inference_mode_and_checkpointing_change_no_bit(inputs, step):
    tensors = batch(inputs, 7)
    expected = with_gradients(step, tensors)
    with torch.autocast(inputs.device.type, torch.bfloat16):
        assert_same_bits(with_gradients(step, tensors), expected)
    with torch.inference_mode():
        assert_same_bits(step(*(tensor.clone() for tensor in tensors)), expected[0])
    for reentrant in (False, True):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        result = checkpoint(step, *leaves, use_reentrant=reentrant)
        result.backward(tensors[1].detach())
        assert_same_bits((result, *(leaf.grad for leaf in leaves)), expected)


@each_step
def test_meta_tensors_give_the_same_shapes_and_types(inputs, step):
    def results(tensors):
        return tree_leaves((with_gradients(step, tensors), moeroute.route(tensors[0], 2, align=4)))

    tensors = batch(inputs, 7)
    on_meta = results([tensor.detach().to("meta").requires_grad_() for tensor in tensors])
    assert [(x.shape, x.dtype, x.is_meta) for x in on_meta] == [(x.shape, x.dtype, True) for x in results(tensors)]


def test_importing_loads_no_compiler_and_no_tool():
    script = "import sys, torch; known = set(sys.modules); import moeroute; print(*set(sys.modules) - known)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = ("numba", "triton", "typer", "rich", "transformers", "torch._dynamo", "moeroute.cli", "moeroute.bench")
    assert "moeroute.ops.gate" in loaded and not [name for name in loaded if name.startswith(heavy)]


def test_tensors_whose_memory_is_not_their_values(inputs):
    logits, tokens = inputs.normal(6, 8).requires_grad_(), inputs.normal(6, 4, 2)
    weights, _, plan = moeroute.route(logits, 2)
    (gradient,) = torch.autograd.grad(weights.sgn().sum(), logits)  # The gradient of sgn has no memory at all.
    assert not gradient.any()
    assert_same_bits(moeroute.gate(torch._neg_view(logits.detach()), 2), moeroute.gate(-logits.detach(), 2))
    conjugate = torch.view_as_complex(tokens).conj()
    assert torch.equal(moeroute.permute(conjugate, plan), conjugate[plan.row_to_slot // 2])


def test_backward_stays_with_the_reference_when_only_float64_weights_learn(inputs):
    plan, rows = moeroute.make_plan(inputs.integers(0, 4, 3, 2), 4), inputs.normal(6, 5)
    weights = inputs.normal(3, 2, dtype=torch.float64).requires_grad_()
    moeroute.unpermute(rows, plan, weights).sum().backward()
    torch.testing.assert_close(weights.grad, rows.double().sum(1)[plan.slot_to_row])


def test_function_transforms(inputs):
    def loss(logits, tokens):
        weights, _, plan = moeroute.route(logits, 2)
        return moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights).square().sum()

    logits, tokens = inputs.normal(2, 5, 12).requires_grad_(), inputs.normal(2, 5, 19).requires_grad_()
    expected = torch.autograd.grad(sum(map(loss, logits, tokens)), (logits, tokens))
    gradient = torch.func.grad(loss, (0, 1))
    torch.testing.assert_close(gradient(logits[0], tokens[0]), tuple(x[0] for x in expected))
    torch.testing.assert_close(torch.vmap(gradient)(logits, tokens), expected)
    jacobian = torch.autograd.functional.jacobian(loss, (logits[0], tokens[0]), vectorize=True)
    torch.testing.assert_close(jacobian, tuple(x[0] for x in expected))
