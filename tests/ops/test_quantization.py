"""`quantize`, and what a `QuantizedWeight` can do."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from moeroute import ArgumentError, QuantizedWeight, quantize
from moeroute.backends.formats import E2M1
from moeroute.ops.quantization import FORMATS, from_codes
from support import Inputs
from support.quantized import CHECKPOINT_SCHEMES, checkpoint_codes

each_format = pytest.mark.parametrize("format", FORMATS)


def largest_in_blocks(weight, rows, columns):
    largest = nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    return largest.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]


@given(
    n=st.integers(1, 300),
    k=st.integers(1, 300),
    scheme=st.sampled_from([("int8", None), ("int4", 32), ("int4", 64), ("int4", 128), ("fp8", None), ("mxfp4", 32)]),
    size=st.sampled_from([1.0, 1e-20, 1e20]),
)
def test_every_weight_is_within_half_a_step(n, k, scheme, size):
    (format, group_size), weight = scheme, Inputs("cpu").normal(n, k) * size
    weight[::3, :40] = 0
    quantized = quantize(weight, format, group_size=group_size)
    half_step = {
        "int8": lambda: largest_in_blocks(weight, 1, k) / 254,
        "int4": lambda: largest_in_blocks(weight, 1, group_size) * (1 / 15 + 2**-8),  # The scale is rounded.
        "fp8": lambda: (weight.abs() / 16).maximum(largest_in_blocks(weight, 128, 128) / 448 / 1024),
        "mxfp4": lambda: (weight.abs() / 5).maximum(largest_in_blocks(weight, 1, 32) / 14),
    }[format]()
    assert (quantized.shape, quantized.format) == (weight.shape, format)
    assert ((quantized.dequantize() - weight).abs() <= half_step * 1.0001).all()


def test_mxfp4_rounds_to_nearest_and_ties_to_even():
    weight = torch.tensor([[6.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 0.26, -2.6, 6.9, *E2M1]])
    assert quantize(weight, "mxfp4").dequantize().tolist() == [[6, 0, 1, 1, 2, 2, 4, 4, 0.5, -3, 6, *E2M1]]


@pytest.mark.parametrize(
    ("format", "group_size", "bits"),
    [("int8", None, 8.2), ("int4", None, 4.6), ("int4", 128, 4.2), ("fp8", None, 8.1), ("mxfp4", None, 4.3)],
)
@pytest.mark.parametrize("shape", [(32, 1024, 512), (60, 2048, 1408), (128, 5760, 2880)], ids=str)
def test_bits_a_weight(format, group_size, bits, shape):
    weight = torch.empty(shape, device="meta")
    assert 8 * quantize(weight, format, group_size=group_size).nbytes <= bits * weight.numel()


@each_format
def test_large_weights_are_rounded_in_pieces_like_small_ones(format, monkeypatch):
    weight = Inputs("cpu").normal(3, 70, 300, dtype=torch.bfloat16).mT
    whole, before = quantize(weight, format), weight.clone()
    expected = whole.dequantize()
    monkeypatch.setattr("moeroute.ops.quantized.PIECE", 1)
    assert torch.equal(quantize(weight, format).packed, whole.packed) and torch.equal(weight, before)
    assert torch.equal(whole.dequantize(torch.float16), expected.half())


@pytest.mark.parametrize("scheme", CHECKPOINT_SCHEMES)
def test_a_checkpoints_values_are_kept_exactly(scheme):
    weight, exact = checkpoint_codes(Inputs("cpu"), scheme, 2, 37, 200)
    assert torch.equal(weight.dequantize(), exact.float())
    again = from_codes(weight.format, weight.codes(), weight.packing.group_size, weight.dtype)
    assert again.packing == weight.packing and torch.equal(again.packed, weight.packed)


@each_format
@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_a_size_of_zero(format, shape):
    weight = quantize(torch.ones(shape), format)
    assert weight.dequantize().shape == weight.codes().values.shape == shape


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_a_weight_that_is_not_finite_is_refused(format, value):
    weight = torch.ones(2, 40, 40, dtype=torch.float64)
    weight[1, 39, 39] = value
    with pytest.raises(ArgumentError, match=r"^weight must be finite"):
        quantize(weight, format)


@pytest.mark.parametrize(
    ("weight", "format", "group_size", "name"),
    [
        (torch.ones(4), "int8", None, "weight"),
        (torch.ones(4, 4, dtype=torch.int8), "int8", None, "weight"),
        (quantize(torch.ones(4, 4), "int8"), "int4", None, "weight"),
        (TwoTensor(torch.ones(4, 4), torch.ones(4, 4)), "int8", None, "weight"),
        (torch.ones(4, 4), "nf4", None, "format"),
        (torch.ones(4, 4), "int4", 16, "group_size"),
        (torch.ones(4, 4), "int4", 32.0, "group_size"),
        (torch.ones(4, 4), "int8", 32, "group_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(weight, format, group_size, name):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        quantize(weight, format, group_size=group_size)


def test_a_module_can_hold_one():
    def holding(weight):
        return nn.ParameterDict({"weight": nn.Parameter(quantize(weight, "int4"), requires_grad=False)})

    module, other, stream = holding(torch.randn(3, 20, 40)), holding(torch.zeros(3, 20, 40)), io.BytesIO()
    expected = module.weight.dequantize()
    torch.save(module.state_dict(), stream)
    other.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    for same in other, copy.deepcopy(module).bfloat16(), module.to("cpu"):
        assert isinstance(same.weight, nn.Parameter) and torch.equal(same.weight.dequantize(), expected)
    moved = module.to("meta").weight
    assert isinstance(moved, QuantizedWeight) and moved.packed.is_meta and moved.shape == expected.shape


def test_a_module_that_holds_one_can_be_put_in_shared_memory():
    weight = quantize(torch.randn(3, 20, 40), "int4")
    module, expected = nn.ParameterDict({"weight": nn.Parameter(weight, requires_grad=False)}), weight.dequantize()
    assert not module.weight.is_shared()
    assert module.share_memory().weight.is_shared() and torch.equal(module.weight.dequantize(), expected)


@pytest.mark.parametrize("is_inference", [False, True])
def test_it_can_be_moved_and_cut_under_inference_mode(is_inference):
    with torch.inference_mode(is_inference):
        weight = quantize(torch.randn(3, 20, 40), "int4")
    with torch.inference_mode():
        assert weight.to("meta").packed.is_meta and weight.to("cpu") is weight
        assert torch.equal(weight.bfloat16().narrow(0, 1, 2).dequantize(), weight.dequantize()[1:])
        with pytest.raises(ArgumentError, match=r"call dequantize\(\)"):
            nn.functional.linear(torch.ones(40), weight[0])


def test_freed_memory_is_not_dequantised():
    weight = quantize(torch.randn(20, 40), "int8")
    weight.packed.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        weight.dequantize()


def test_its_data_can_be_replaced_by_another_but_not_by_floats():
    weight, other = quantize(torch.randn(20, 40), "int8"), quantize(torch.randn(3, 40), "fp8")
    weight.data = other.data.bfloat16()
    assert (weight.format, weight.dtype) == ("fp8", torch.bfloat16) and torch.equal(
        weight.dequantize(), other.dequantize()
    )
    with pytest.raises(ArgumentError, match="quantised too"):
        weight.data = other.dequantize()


def test_experts_can_be_picked_and_joined_but_nothing_is_computed():
    weight = quantize(torch.randn(3, 20, 40), "fp8")
    joined = torch.cat([weight[1:], torch.stack([weight[0]])])
    assert torch.equal(joined.dequantize(), weight.dequantize().roll(-1, 0))
    assert torch.equal(weight[[1, 2, 0]].packed, joined.packed)
    for misuse in (lambda: weight + 1, lambda: weight[:, 1:], lambda: weight.mT, lambda: weight.to(torch.int8)):
        with pytest.raises(ArgumentError, match=r"call dequantize\(\)"):
            misuse()
