"""Which GEMMs go to PyTorch, and that they give what ours do."""

from unittest import mock

import pytest
import torch

from moeroute import ArgumentError, apply_experts
from moeroute.ops.projection import Projection, project
from moeroute.runtime.metadata import Layout, describe
from support import LAYOUTS
from support.triton_calls import by_reference

pytest.importorskip("triton")

from moeroute.backends.triton import router_logits
from moeroute.backends.triton.gemm import grouped_mm as module

pytestmark = [pytest.mark.parametrize("backend", ["triton"], indirect=True), pytest.mark.usefixtures("guarded")]


@pytest.fixture
def grouped_mm(device, monkeypatch):
    """A spy on PyTorch's function, which is made to leave NaN in the rows that it does not write."""
    if device.type == "cpu":
        monkeypatch.setattr(module, "_is_hopper", lambda device: True)
    elif not module._is_hopper(device):
        pytest.skip("needs Hopper")

    def poisoned(rows, matrices, offs, real=torch.nn.functional.grouped_mm):
        out = real(rows, matrices, offs=offs)
        out[offs[-1] :] = torch.nan
        return out

    with mock.patch("torch.nn.functional.grouped_mm", side_effect=poisoned) as spy:
        yield spy


def small_integers(inputs, *shape, dtype=torch.bfloat16):
    """So that sums are exact."""
    return inputs.integers(-1, 2, *shape, dtype=dtype)


@pytest.mark.parametrize(
    ("count", "layout", "calls"), [(128, "contiguous", 2), (127, "contiguous", 0), (128, "odd_offset", 0)]
)
def test_grouped_mm_takes_many_rows_of_bfloat16(inputs, grouped_mm, count, layout, calls):
    tokens, weights = small_integers(inputs, count, 32), small_integers(inputs, count, 2)
    gate_up, down = LAYOUTS[layout](small_integers(inputs, 2, 32, 32)), small_integers(inputs, 2, 32, 16)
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
    out = project(rows, projection, offsets)
    assert grouped_mm.call_count == calls
    assert torch.equal(out, by_reference(project, rows, projection, offsets))
    assert out[:130].any() and not out[130:].any()


@pytest.mark.parametrize("layout", ["contiguous", "every_other_column"])
def test_pytorch_is_given_no_freed_matrices(inputs, grouped_mm, layout):
    matrices = LAYOUTS[layout](small_integers(inputs, 3, 8, 8))[1:]
    matrices.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="freed"):
        project(small_integers(inputs, 256, 8), Projection(matrices), inputs.tensor([100, 130], torch.int32))
    grouped_mm.assert_not_called()


@pytest.mark.parametrize(("capability", "expected"), [((8, 9), False), ((9, 0), True), ((10, 0), False)])
def test_only_hopper_counts(capability, expected):
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        assert module._is_hopper(torch.device("cuda", 0)) is expected
        assert not module._is_hopper(torch.device("cpu"))


def test_the_router_multiplies_16_bit_types_without_widening_them():
    tokens, weight, out = (
        torch.ones(3, 8, dtype=torch.bfloat16),
        torch.ones(4, 8, dtype=torch.bfloat16),
        torch.ones(3, 4),
    )
    launch = router_logits(
        *(describe(x, Layout.STRIDED)._replace(device=torch.device("cuda", 0)) for x in (tokens, weight))
    )
    with mock.patch("torch.mm") as mm:
        launch(tokens, weight, out)
        weight.untyped_storage().resize_(0)
        with pytest.raises(ArgumentError, match=r"^weight .* freed"):
            launch(tokens, weight, out)
    ((operands, options),) = mm.call_args_list
    assert operands[0] is tokens and operands[1].shape == (8, 4)
    assert options["out"] is out and options["out_dtype"] is torch.float32
