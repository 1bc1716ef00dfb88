"""Products with quantised weights, against the float64 formula on the weights that they stand for."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeroute import ClampedSwiGLU, Projection, grouped_linear, quantize
from moeroute.ops.linear import linear
from moeroute.ops.quantization import FORMATS
from moeroute.verify import formulas
from support import Inputs, assert_same_bits
from support.experts import Layer, assert_by_row, in_float64, with_gradients
from support.quantized import CHECKPOINT_SCHEMES, assert_by_token, checkpoint_codes

each_format = pytest.mark.parametrize("format", FORMATS)
GPT_OSS = {"activation": ClampedSwiGLU(7, 1.702, 1), "interleaved": True, "bias": True}


@pytest.mark.parametrize("scheme", CHECKPOINT_SCHEMES)
def test_every_value_is_decoded_exactly(inputs, guarded, scheme):
    """Small integers survive any rounding of the rows, so only float32's error is left."""
    weight, exact = checkpoint_codes(inputs, scheme, 2, 70, 264)
    rows, offsets = inputs.integers(-127, 128, 12, 264, dtype=torch.float32), inputs.tensor([1, 11], torch.int32)
    rows[:, ::32], incoming = 127, inputs.normal(12, 70)
    found = with_gradients(lambda x: grouped_linear(x, weight, offsets), [rows], incoming)
    wanted = with_gradients(lambda x: formulas.grouped_linear(x, exact, offsets), [rows.double()], incoming)
    for pair in zip(found, wanted, strict=True):
        assert_by_row(*pair)


@each_format
@pytest.mark.parametrize(
    ("count", "dtype", "options"),
    [(16, torch.bfloat16, {}), (40, torch.float32, GPT_OSS | {"rank": 4})],
    ids=["plain", "all"],
)
def test_experts_and_their_gradients(inputs, guarded, format, count, dtype, options):
    layer, incoming = Layer(inputs, count, 2, 160, 72, dtype, **options).quantize(format), inputs.normal(count, 160)
    found = with_gradients(layer.ours, layer.tensors, incoming)
    exact = with_gradients(layer.formula, in_float64(layer.tensors), incoming)
    assert found[0].dtype == dtype
    assert_same_bits(found[0], layer.ours(*layer.tensors))
    assert_by_token(found[0], exact[0])
    for name, actual, wanted in zip(layer.parts, found[1:], exact[1:], strict=True):
        assert_by_token(actual.flatten(), wanted.flatten(), name)


@given(
    count=st.integers(0, 20) | st.sampled_from([400]),
    n=st.integers(1, 200),
    k=st.integers(1, 300) | st.sampled_from([1100]),
    scheme=st.sampled_from(["int8 by row", "int4 by 128 with zeros", "fp8 by block", "mxfp4"]),
)
def test_any_shape_on_the_cpu(count, n, k, scheme):
    inputs = Inputs("cpu")
    (weight, exact), rows = checkpoint_codes(inputs, scheme, 1, n, k), inputs.integers(-127, 128, count, k).float()
    rows[:, ::32], incoming = 127, inputs.normal(count, n)
    result, grad = with_gradients(lambda x: linear(x, weight[0]), [rows], incoming)
    assert_by_row(result, rows.double() @ exact[0].T, (rows.double().square() @ exact[0].T.square()).sqrt())
    assert_by_row(grad, incoming.double() @ exact[0], (incoming.double().square() @ exact[0].square()).sqrt())


@each_format
def test_any_number_of_rows_where_the_up_half_starts_within_a_panel(format):
    """Each height of tile has its own width, and none may write into the sums of the next row."""
    layer = Layer(Inputs("cpu"), 13, 1, 64, 136).quantize(format)
    ids, (tokens, weights) = torch.tensor([[0, -1]] * 13), layer.tensors
    layer.ids = ids
    whole = layer.ours(tokens, weights)
    assert_by_token(whole, layer.formula(tokens, weights))
    for count in range(1, 13):
        layer.ids = ids[:count]
        assert_same_bits(layer.ours(tokens[:count], weights[:count]), whole[:count])


def test_no_token_of_narrow_experts_loses_much():
    layer = Layer(Inputs("cpu"), 8000, 2, 256, 128).quantize("int8")
    layer.ids = torch.tensor([[0, -1]] * 8000)
    assert_by_token(layer.ours(*layer.tensors), layer.formula(*layer.tensors))


@each_format
def test_a_few_large_channels_do_not_drown_the_rest(format):
    layer = Layer(Inputs("cpu"), 30, 2, 1024, 256).quantize(format)
    layer.parts["tokens"][:, ::500] *= 30
    assert_by_token(layer.ours(*layer.tensors), layer.formula(*layer.tensors), threshold=0.08)


@each_format
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_rows_of_any_size(inputs, format, size):
    weight, rows, offsets = quantize(inputs.normal(1, 40, 64), format), inputs.normal(3, 64) * size, inputs.tensor([3])
    assert_by_token(grouped_linear(rows, weight, offsets), formulas.grouped_linear(rows, weight, offsets))


@each_format
def test_nan_or_infinity_reaches_its_token_and_no_other(inputs, format):
    layer = Layer(inputs, 9, 2, 64, 32, activation="relu").quantize(format)
    layer.ids.clamp_(0, 1)
    clean = layer.ours(*layer.tensors)
    layer.parts["tokens"][1::3, 40] = inputs.tensor([torch.nan, torch.inf, -torch.inf])
    result, spoilt = layer.ours(*layer.tensors), torch.arange(9) % 3 == 1
    assert not result[spoilt].isfinite().any()
    assert_same_bits(result[~spoilt], clean[~spoilt])


@each_format
@pytest.mark.parametrize("options", [{}, GPT_OSS | {"rank": 48}], ids=["plain", "all"])
def test_a_token_has_the_same_bits_in_any_batch_and_at_any_thread_count(format, options, set_threads):
    layer = Layer(Inputs("cpu"), 500, 2, 600, 200, **options).quantize(format)
    ids, (tokens, weights, *others) = layer.ids, layer.tensors
    whole = layer.ours(*layer.tensors)
    for threads, batch in (1, slice(7, 8)), (2, slice(3, 8)), (3, slice(None, None, 9)), (17, slice(1, None)):
        set_threads(threads)
        layer.ids = ids[batch]
        assert_same_bits(layer.ours(tokens[batch], weights[batch], *others), whole[batch])


def test_one_graph_serves_every_batch_size(inputs):
    torch.compiler.reset()
    projection = Projection(quantize(inputs.normal(2, 24, 40), "int4"), inputs.normal(2, 24))
    compiled = torch.compile(grouped_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    offsets = inputs.tensor([2, 5])
    functions = [partial(function, projection=projection, offsets=offsets) for function in (compiled, grouped_linear)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in 5, 11:
            rows, incoming = inputs.normal(count, 40), inputs.normal(count, 24)
            assert_same_bits(*(with_gradients(function, [rows], incoming) for function in functions))
