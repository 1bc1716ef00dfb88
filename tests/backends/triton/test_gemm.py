"""The products' tiles and scans, and which products go to PyTorch."""

from unittest import mock

import pytest
import torch

from moeroute import ArgumentError, ClampedSwiGLU, Projection, apply_experts, grouped_linear
from moeroute.backends.formats import Codes
from moeroute.backends.protocol import GemmInputs, GemmSpec
from moeroute.ops.linear import router_logits
from moeroute.ops.quantization import from_codes
from moeroute.runtime.metadata import Layout, describe
from moeroute.verify import formulas
from support import LAYOUTS
from support.experts import Layer, assert_by_row, assert_layer, in_float64, with_gradients
from support.quantized import CHECKPOINT_SCHEMES, checkpoint_codes
from support.triton_calls import by_reference

pytest.importorskip("triton")

from moeroute.backends.triton.gemm import products, pytorch

pytestmark = [pytest.mark.parametrize("backend", ["triton"], indirect=True), pytest.mark.usefixtures("guarded")]


@pytest.fixture
def grouped_mm(device, monkeypatch):
    """A spy on PyTorch's function, which is made to leave NaN in the rows that it does not write."""
    if device.type == "cpu":
        monkeypatch.setattr(pytorch, "architecture", lambda device: 90)
    elif torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs Hopper")

    def poisoned(rows, matrices, offs, real=torch.nn.functional.grouped_mm):
        assert offs.dtype is torch.int32 and [0, *offs.tolist(), len(rows)] == sorted([0, *offs.tolist(), len(rows)])
        out = real(rows, matrices, offs=offs)
        out[offs[-1] :] = torch.nan
        return out

    with mock.patch("torch.nn.functional.grouped_mm", side_effect=poisoned) as spy:
        yield spy


def small_integers(inputs, *shape, dtype=torch.bfloat16):
    """So that sums are exact."""
    return inputs.integers(-1, 2, *shape, dtype=dtype)


@pytest.mark.parametrize(
    ("count", "layout", "calls"), [(128, "contiguous", 1), (127, "contiguous", 0), (128, "odd_offset", 0)]
)
def test_grouped_mm_takes_many_rows_of_bfloat16_with_nothing_to_fuse(inputs, grouped_mm, count, layout, calls):
    tokens, weights = small_integers(inputs, count, 32), small_integers(inputs, count, 2)
    gate_up, down = small_integers(inputs, 2, 32, 32), LAYOUTS[layout](small_integers(inputs, 2, 32, 16))
    ids = inputs.integers(0, 2, count, 2)
    out = apply_experts(tokens, ids, weights, gate_up, down, activation="relu")
    assert grouped_mm.call_count == calls
    expected = by_reference(apply_experts, tokens, ids, weights, gate_up, down, activation="relu")
    assert out.any() and torch.equal(out, expected)


@pytest.mark.parametrize(
    ("rows_layout", "matrices_layout", "dtype", "k", "has_bias", "calls"),
    [
        ("contiguous", "contiguous", torch.bfloat16, 16, False, 1),
        ("contiguous", "mT", torch.bfloat16, 16, False, 1),
        ("contiguous", "contiguous", torch.bfloat16, 16, True, 0),
        ("contiguous", "contiguous", torch.bfloat16, 12, False, 0),
        ("contiguous", "contiguous", torch.float16, 16, False, 0),
        ("odd_offset", "contiguous", torch.bfloat16, 16, False, 0),
        ("narrowed", "contiguous", torch.bfloat16, 16, False, 0),
        ("contiguous", "every_other_column", torch.bfloat16, 16, False, 0),
    ],
)
def test_what_suits_grouped_mm(inputs, grouped_mm, rows_layout, matrices_layout, dtype, k, has_bias, calls):
    layouts = LAYOUTS | {"mT": lambda x: x.mT.contiguous().mT}
    rows = layouts[rows_layout](small_integers(inputs, 280, k, dtype=dtype))
    matrices = layouts[matrices_layout](small_integers(inputs, 2, 24, k, dtype=dtype))
    projection = Projection(matrices, small_integers(inputs, 2, 24, dtype=dtype) if has_bias else None)
    offsets = inputs.tensor([100, 130], torch.int32)
    out = grouped_linear(rows, projection, offsets)
    assert grouped_mm.call_count == calls
    assert torch.equal(out, by_reference(grouped_linear, rows, projection, offsets))
    assert out[:130].any() and not out[130:].any()


@pytest.mark.parametrize("layout", ["contiguous", "every_other_column"])
def test_pytorch_is_given_no_freed_matrices(inputs, grouped_mm, layout):
    matrices = LAYOUTS[layout](small_integers(inputs, 3, 8, 8))[1:]
    matrices.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        grouped_linear(small_integers(inputs, 256, 8), Projection(matrices), inputs.tensor([100, 130], torch.int32))
    grouped_mm.assert_not_called()


@pytest.mark.parametrize("offsets", [[200, 30], [-7, 2**31 - 1]], ids=str)
def test_grouped_mm_is_given_no_hostile_offsets(inputs, grouped_mm, offsets):
    tensors = small_integers(inputs, 280, 16), small_integers(inputs, 2, 24, 16), inputs.tensor(offsets, torch.int32)
    found = with_gradients(grouped_linear, tensors, small_integers(inputs, 280, 24).fill_(1))
    assert grouped_mm.call_count == 2
    exact = with_gradients(formulas.grouped_linear, in_float64(tensors), torch.ones_like(found[0]))
    assert all(torch.equal(ours.double(), theirs) for ours, theirs in zip(found, exact, strict=True))


@pytest.mark.parametrize("arch", [89, 100])
def test_only_hopper_has_grouped_mm(inputs, grouped_mm, monkeypatch, arch):
    monkeypatch.setattr(pytorch, "architecture", lambda device: arch)
    grouped_linear(small_integers(inputs, 128, 16), small_integers(inputs, 1, 16, 16), inputs.tensor([9], torch.int32))
    grouped_mm.assert_not_called()


@pytest.mark.parametrize(
    ("dtype", "accumulates_in_16_bits"), [(torch.bfloat16, True), *((torch.float16, x) for x in (False, True))]
)
def test_the_router_goes_to_cublas_unless_pytorch_would_refuse(monkeypatch, dtype, accumulates_in_16_bits):
    tokens, weight, ours = torch.ones(3, 8, dtype=dtype), torch.ones(4, 8, dtype=dtype), mock.Mock()
    monkeypatch.setattr(pytorch, "allocator", lambda _, dtype, n: lambda m: torch.empty(m, n, dtype=dtype))
    metas = (describe(x, Layout.STRIDED)._replace(device=torch.device("cuda", 0)) for x in (tokens, weight))
    launch = pytorch.with_widening_mm(ours, GemmSpec(widens=True), GemmInputs(*metas))
    monkeypatch.setattr(torch.backends.cuda, "matmul", mock.Mock(allow_fp16_accumulation=accumulates_in_16_bits))
    with mock.patch("torch.mm") as mm:
        launch(tokens, weight, *[None] * 6)
        if dtype is torch.float16 and accumulates_in_16_bits:
            assert ours.called and not mm.called
            return
        weight.untyped_storage().resize_(0)
        with pytest.raises(ArgumentError, match=r"^weight .* freed"):
            launch(tokens, weight, *[None] * 6)
    ((operands, options),) = mm.call_args_list
    assert operands[0] is tokens and operands[1].shape == (8, 4) and not ours.called
    assert options["out"].shape == (3, 4) and options["out"].dtype is options["out_dtype"] is torch.float32


def test_before_ampere_pytorch_multiplies(inputs, monkeypatch):
    monkeypatch.setattr(products, "architecture", lambda device: 75)
    for kernel in "grouped_gemm", "grouped_outer", "with_widening_mm":
        monkeypatch.setattr(products, kernel, None)
    layer = Layer(inputs, 5, 2, 32, 16, torch.float16)
    assert_layer(layer, inputs.normal(5, 32))
    tokens, weight = layer.parts["tokens"], layer.parts["up"][0]
    assert_by_row(router_logits(tokens, weight), tokens.double() @ weight.double().T)


@pytest.mark.parametrize("count", [8, 9, 97, 1200])
def test_each_size_class_and_more_than_one_band(inputs, count):
    tensors = small_integers(inputs, count, 72), small_integers(inputs, 1, 136, 72), inputs.tensor([count - 1])
    projection = Projection(tensors[1], small_integers(inputs, 1, 136))
    found = grouped_linear(tensors[0], projection, tensors[2])
    assert torch.equal(found.double(), formulas.grouped_linear(tensors[0], projection, tensors[2]))


def test_more_experts_than_one_scan_takes(inputs):
    offsets = inputs.tensor([0] * 1030, torch.int32)
    offsets[[5, 1023, 1024, 1025, 1029]] = inputs.tensor([2, 5, 3, 6, 8], torch.int32)
    rows, weight = inputs.normal(9, 4), inputs.normal(1030, 3, 4)
    assert_by_row(grouped_linear(rows, weight, offsets), formulas.grouped_linear(rows, weight, offsets))


def test_a_clamped_value_has_no_gradient_even_if_it_rounds_to_the_limit(inputs):
    tokens = inputs.tensor([[7.0, 2**-8], [7.0, -(2**-8)]], torch.bfloat16)
    up, down = (inputs.tensor([matrix], torch.bfloat16) for matrix in ([[1, 1], [-1, -1]], [[1], [1]]))
    ids, weights = inputs.tensor([[0], [0]]), inputs.tensor([[1.0], [1.0]])
    _, grad = with_gradients(
        lambda x: apply_experts(x, ids, weights, up, down, activation=ClampedSwiGLU(7)), [tokens], tokens
    )
    assert not grad[0].any() and grad[1].all()


@pytest.mark.parametrize("scheme", CHECKPOINT_SCHEMES)
@pytest.mark.parametrize(("count", "dtype"), [(5, torch.bfloat16), (20, torch.bfloat16), (5, torch.float16)], ids=str)
def test_packed_weights_with_16_bit_rows(inputs, scheme, count, dtype):
    (weight, exact), offsets = checkpoint_codes(inputs, scheme, 1, 40, 300), inputs.tensor([count], torch.int32)
    rows, incoming = inputs.normal(count, 300, dtype=dtype), inputs.normal(count, 40, dtype=dtype)
    found = with_gradients(lambda x: grouped_linear(x, weight, offsets), [rows], incoming)
    assert_by_row(found[0], rows.double() @ exact[0].T)
    assert_by_row(found[1], incoming.double() @ exact[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_fp8_value_alone(inputs, dtype):
    """Beside larger ones, a subnormal value that was flushed would not show."""
    values = inputs.tensor([code for code in range(256) if code % 128 != 127], torch.uint8).view(torch.float8_e4m3fn)
    weight = from_codes("fp8", Codes(values.view(1, 127, 2), inputs.tensor([[[1.0]] * 127])), None, dtype)
    found = grouped_linear(torch.eye(2, dtype=dtype, device=inputs.device), weight, inputs.tensor([2]))
    assert torch.equal(found.T.flatten(), values.to(dtype))


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize(("scale", "size"), [(2.0**-28, 2.0**14), (2.0**14, 2.0**-14)])
def test_weights_beyond_the_range_of_float16(inputs, group_size, scale, size):
    values, scales = inputs.integers(-128, 128, 1, 16, 64, dtype=torch.int8), inputs.tensor(scale)
    weight = from_codes("int8", Codes(values, scales.expand(1, 16, 2 if group_size else 1)), group_size, torch.float32)
    rows, incoming = (small_integers(inputs, 3, width, dtype=torch.float16) * size for width in (64, 16))
    found = with_gradients(lambda x: grouped_linear(x, weight, inputs.tensor([3])), [rows], incoming)
    assert_by_row(found[0], rows.double() @ values[0].double().T * scale)
    assert_by_row(found[1], incoming.double() @ values[0].double() * scale)
