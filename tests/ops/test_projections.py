"""Biases, LoRA, every kind of activation, and one projection on its own, against the float64 formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from moeroute import ArgumentError, ClampedSwiGLU, LoRA, Projection, apply_experts, grouped_linear
from moeroute.ops.experts import apply_shared_expert
from moeroute.ops.linear import linear
from moeroute.verify import formulas
from moeroute.verify.accuracy import DTYPES
from support import Inputs, assert_same_bits, each_dtype
from support.experts import Layer, assert_by_row, assert_layer, in_float64, with_gradients

GPT_OSS = {"activation": ClampedSwiGLU(1.25, 1.702, 1.0), "interleaved": True, "bias": True}
KINDS = {
    "gpt-oss": GPT_OSS,
    "deepseek-v4": {"activation": ClampedSwiGLU(0.7)},
    "nemotron": {"activation": "relu2", "gated": False},
    "lora": {"rank": 5},
    "everything": GPT_OSS | {"rank": 16},
}


def as_peft_stores(b):
    return b.permute(1, 2, 0).contiguous().permute(2, 0, 1)


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in KINDS), ("lora", torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("count", [7, 90])
def test_each_kind_of_expert(inputs, guarded, kind, dtype, count):
    layer = Layer(inputs, count, 2, 70, 52, dtype, **KINDS[kind])
    assert_layer(layer, inputs.normal(count, 70, dtype=dtype))


@given(
    count=st.integers(1, 30) | st.sampled_from([150, 700]),
    experts=st.integers(1, 4),
    hidden=st.integers(16, 140) | st.sampled_from([128, 600]),
    width=st.integers(16, 140) | st.sampled_from([64, 300]),
    kind=st.sampled_from(["gpt-oss", "lora", "everything"]),
    layout=st.sampled_from([torch.clone, lambda x: x.mT.contiguous().mT, as_peft_stores]),
)
def test_any_shape_and_layout_on_the_cpu(count, experts, hidden, width, kind, layout):
    inputs = Inputs("cpu")
    options = KINDS[kind] | {"activation": "silu"}  # Among this many values, one would round across a limit.
    layer = Layer(inputs, count, experts, hidden, width, **options)
    layer.parts = {name: layout(x) if x.ndim == 3 else x for name, x in layer.parts.items()}
    assert_layer(layer, inputs.normal(count, hidden))


@pytest.mark.parametrize("activation", [*formulas.ACTIVATIONS, ClampedSwiGLU(3.1, 1.702, 1), ClampedSwiGLU(math.inf)])
@pytest.mark.parametrize("gated", [True, False])
def test_each_activation_and_its_slope(inputs, activation, gated):
    gates = torch.linspace(-12, 12, 96)
    tokens, ids = torch.stack([gates, gates.roll(29) / 2], 1).to(inputs.device), inputs.tensor([[0]] * 96)
    up, down = inputs.tensor([[[1.0, 0.0], [0.0, 1.0]][: 1 + gated]]), inputs.tensor([[[1.0], [0.0]]])

    def through(source):
        return lambda x: source(x, ids, torch.ones_like(x[:, :1]), up, down, activation=activation, gated=gated)

    exact = with_gradients(through(formulas.apply_experts), [tokens.double()], torch.ones_like(tokens))
    for pair in zip(with_gradients(through(apply_experts), [tokens], torch.ones_like(tokens)), exact, strict=True):
        torch.testing.assert_close(pair[0].double(), pair[1], rtol=2e-6, atol=6e-6)


def test_a_clamped_value_has_no_gradient_even_if_it_rounds_to_the_limit():
    tokens = torch.tensor([[7.0, 2**-8], [7.0, -(2**-8)]], dtype=torch.bfloat16)
    up, down = torch.ones(1, 2, 2, dtype=torch.bfloat16), torch.ones(1, 2, 1, dtype=torch.bfloat16)
    ids, weights = torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1)
    _, grad = with_gradients(
        lambda x: apply_experts(x, ids, weights, up, down, activation=ClampedSwiGLU(7)), [tokens], tokens
    )
    assert not grad[0].any() and grad[1].all()


def test_a_clamp_lets_nan_through(inputs):
    layer = Layer(inputs, 5, 2, 16, 16, **GPT_OSS)
    layer.ids.zero_()
    layer.parts["tokens"][3, 2] = torch.nan
    assert layer.ours(*layer.tensors).isnan().all(1).tolist() == [False, False, False, True, False]


def test_each_gradient_is_the_same_when_it_is_the_only_one(inputs):
    layer = Layer(inputs, 5, 2, 24, 20, **KINDS["everything"])
    incoming = layer.parts["tokens"]
    for name, expected in zip(layer.parts, with_gradients(layer.ours, layer.tensors, incoming)[1:], strict=True):
        parts = layer.parts | {name: layer.parts[name].detach().requires_grad_()}
        assert_same_bits(torch.autograd.grad(layer.ours(*parts.values()), parts[name], incoming)[0], expected)


@pytest.mark.parametrize("count", [3, 80])
def test_float32_parameters_are_rounded_as_they_are_read(inputs, count):
    """Under autocast, and LoRA's factors at any time. An idle expert's are not read."""
    layer = Layer(inputs, count, 3, 64, 48, bias=True, rank=8)
    layer.ids[layer.ids == 1] = 0
    layer.parts |= {name: as_peft_stores(layer.parts[name]) for name in ("up_b", "down_b")}
    for name in ("up", "up_a", "up_b", "down", "down_a", "down_b"):
        layer.parts[name][1] = torch.nan
    incoming = inputs.normal(count, 64).bfloat16()
    rounded = {name: x if name == "weights" else x.bfloat16() for name, x in layer.parts.items()}
    expected = with_gradients(layer.ours, rounded.values(), incoming)
    with torch.autocast(inputs.device.type, torch.bfloat16):
        found = with_gradients(layer.ours, layer.tensors, incoming)
    assert expected[0].isfinite().all() and [x.dtype for x in found[1:]] == [torch.float32] * len(rounded)
    assert_same_bits(found[0], expected[0])
    for pair in zip(found[1:], expected[1:], strict=True):
        assert_by_row(*pair, dtype=torch.bfloat16)
    factors = {name: x for name, x in layer.parts.items() if name[-2:] in ("_a", "_b")}
    assert_same_bits(layer.ours(*(rounded | factors).values()), expected[0])


def test_every_option_compiles(inputs):
    torch.compiler.reset()
    layer = Layer(inputs, 5, 2, 24, 20, **KINDS["everything"])
    compiled = torch.compile(layer.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(*(with_gradients(f, layer.tensors, layer.parts["tokens"]) for f in (compiled, layer.ours)))


def test_a_shared_expert_is_one_that_every_token_takes(inputs, guarded):
    layer, incoming = Layer(inputs, 9, 1, 40, 24), inputs.normal(9, 40)
    tensors = layer.parts["tokens"], layer.parts["up"][0], layer.parts["down"][0]

    def formula(tokens, up, down):
        return formulas.apply_experts(
            tokens, layer.ids[:, :1] * 0, torch.ones_like(tokens[:, :1]), up[None], down[None]
        )

    exact = with_gradients(formula, in_float64(tensors), incoming)
    for found, wanted in zip(with_gradients(apply_shared_expert, tensors, incoming), exact, strict=True):
        assert_by_row(found, wanted, wanted.square().mean().sqrt())


@pytest.mark.parametrize(
    ("offsets", "dtype"),
    [
        ([5, 5, 60], torch.int32),
        ([0, 0, 0], torch.int32),
        ([40, 7, 70], torch.int32),
        ([-(2**31), 2**31 - 1, 3], torch.int32),
        ([-5, 9, 2**32 + 1], torch.int64),
    ],
    ids=str,
)
def test_grouped_linear_with_any_offsets(inputs, guarded, offsets, dtype):
    offsets = inputs.tensor(offsets, dtype)
    tensors = [inputs.normal(*shape) for shape in [(70, 36), (3, 50, 36), (3, 50), (3, 4, 36), (3, 50, 4)]]

    def through(source):
        return lambda rows, weight, bias, a, b: source(rows, Projection(weight, bias, LoRA(a, b, 0.25)), offsets)

    incoming, used = inputs.normal(70, 50), min(max(offsets.tolist()), 70)
    exact = with_gradients(through(formulas.grouped_linear), in_float64(tensors), incoming)
    tensors[0][used:], incoming[used:] = torch.nan, torch.nan
    found = with_gradients(through(grouped_linear), tensors, incoming)
    for actual, wanted in zip(found, exact, strict=True):
        assert_by_row(actual, wanted, wanted.square().mean().sqrt())
    assert not found[0][used:].any() and not found[1][used:].any()


@pytest.mark.parametrize("sizes", [(0, 2, 8, 8), (3, 0, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0)], ids=str)
def test_grouped_linear_with_a_size_of_zero(inputs, guarded, sizes):
    rows, experts, n, k = sizes
    tensors, offsets = (
        (inputs.normal(rows, k), inputs.normal(experts, n, k)),
        inputs.tensor([1, 3][:experts], torch.int32),
    )
    found = with_gradients(lambda *x: grouped_linear(*x, offsets), tensors, inputs.normal(rows, n))
    assert found[0].shape == (rows, n) and not any(x.any() for x in found)


@each_dtype
@pytest.mark.parametrize("shape", [(), (5,), (2, 40), (0, 3)], ids=str)
def test_a_dense_layer(dtype, shape):
    inputs = Inputs("cpu")
    tensors = [inputs.normal(*size, dtype=dtype) for size in [(*shape, 72), (100, 72), (100,)]]
    incoming = inputs.normal(*shape, 100, dtype=dtype)
    found = with_gradients(linear, tensors, incoming)
    assert_same_bits(found[0], linear(*tensors))
    for actual, wanted in zip(found, with_gradients(functional.linear, in_float64(tensors), incoming), strict=True):
        assert actual.shape == wanted.shape
        assert_by_row(actual, wanted, wanted.square().mean().sqrt().nan_to_num())


def test_a_dense_layer_leaves_what_it_cannot_serve_to_pytorch():
    x, weight = torch.randn(3, 8, dtype=DTYPES["float16"]), torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="dtype"):
        linear(x, weight)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(weight.T, weight)
    assert torch.equal(linear(x.double(), weight.double()), x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda p: p._replace(bias=p.bias[:, 1:]), "projection.bias"),
        (lambda p: p._replace(bias=p.bias.half()), "projection.bias"),
        (lambda p: p._replace(weight=p.weight[0]), "projection"),
        (lambda p: p._replace(weight=p.weight.half()), "projection"),
        (lambda p: p._replace(lora=tuple(p.lora)), "projection.lora"),
        (lambda p: p._replace(lora=p.lora._replace(a=None)), "projection.lora.a"),
        (lambda p: p._replace(lora=p.lora._replace(a=p.lora.a.mT)), "projection.lora.a"),
        (lambda p: p._replace(lora=p.lora._replace(b=None)), "projection.lora.b"),
        (lambda p: p._replace(lora=p.lora._replace(b=p.lora.b[..., 1:])), "projection.lora.b"),
        (lambda p: p._replace(lora=p.lora._replace(scale=math.nan)), "projection.lora.scale"),
        (lambda p: p.weight[..., 1:], "rows"),
        (lambda p: p.weight[1:], "offsets"),
    ],
)
def test_a_bad_projection(change, name):
    projection = Projection(torch.ones(3, 5, 8), torch.ones(3, 5), LoRA(torch.ones(3, 2, 8), torch.ones(3, 5, 2)))
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        grouped_linear(torch.ones(4, 8), change(projection), torch.tensor([1, 2, 4]))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"activation": ClampedSwiGLU(0)}, "activation.limit"),
        ({"activation": ClampedSwiGLU(math.nan)}, "activation.limit"),
        ({"activation": ClampedSwiGLU(7, "1")}, "activation.alpha"),
        ({"activation": (7, 1, 0)}, "activation"),
        ({"gated": "no"}, "gated"),
        ({"gated": False, "interleaved": True}, "interleaved"),
    ],
)
def test_a_bad_activation(options, name):
    layer = Layer(Inputs("cpu"), 3, 2, 8, 8, **options)
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        layer.ours(*layer.tensors)
