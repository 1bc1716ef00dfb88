"""The grouped matmul and the gated activations, against float64 formulas."""

import inspect
from math import nan

import pytest
import torch

from moeroute import ArgumentError, ClampedSwiGLU
from moeroute.ascend import npu_clipped_swiglu, npu_grouped_matmul, npu_swiglu
from moeroute.verify.formulas import activate
from support import assert_same_bits
from support.functions import assert_close, assert_same_function, leaves

SIZES, ENDS = [3, 0, 4], [3, 3, 7]


@pytest.mark.parametrize(("shape", "dim"), [((5, 38), -1), ((0, 6), 1), ((6,), 0), ((4, 3), 0), ((2, 6, 3), 1)])
def test_swiglu(inputs, guarded, shape, dim):
    (x,), (wide,) = leaves(inputs.normal(*shape))
    assert_same_function(npu_swiglu(x, dim), [x], activate(*wide.tensor_split(2, dim), "silu"), [wide])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("sizes", [None, [1, 0, 2], [9]])
def test_clipped_swiglu(inputs, guarded, interleaved, sizes):
    (x,), (wide,) = leaves(inputs.normal(2, 3, 4, 5, spread=2))
    rows, live = wide.view(6, 20), 6 if sizes is None else sum(sizes)
    x.detach().view(6, 20)[live:] = nan
    options = {"limit": 1.5, "alpha": 1.3, "bias": 0.5, "interleaved": interleaved}
    result = npu_clipped_swiglu(x, group_index=sizes and inputs.tensor(sizes), dim=2, **options)
    exact = activate(*(rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1), ClampedSwiGLU(1.5, 1.3, 0.5))
    is_live = torch.arange(6, device=x.device)[:, None] < live
    assert_same_function(result, [x], (exact * is_live).view(2, 3, 2, 5), [wide])


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(("form", "split_item"), [("ends", 2), ("sizes", 0), ("list", 3), ("listed sizes", 1)])
def test_rows_cut_into_groups(inputs, guarded, form, split_item, is_stacked):
    tensors, wide = leaves(inputs.normal(9, 6), inputs.normal(3, 6, 5), inputs.normal(3, 5))
    x, weight, bias = tensors
    values = SIZES if "sizes" in form else ENDS
    results = npu_grouped_matmul(
        [x],
        [weight] if is_stacked else list(weight),
        bias=[bias] if is_stacked else list(bias),
        group_list=values if "list" in form else inputs.tensor(values),
        group_list_type=int("sizes" in form),
        split_item=split_item,
        group_type=0,
    )
    exact = [run @ matrix + row for run, matrix, row in zip(wide[0][:7].split(SIZES), *wide[1:], strict=True)]
    assert [len(result) for result in results] == (SIZES if split_item < 2 else [9])
    tail = [exact[0].new_zeros(2, 5)] * (split_item >= 2)
    assert_same_function(torch.cat(results), tensors, torch.cat(exact + tail), wide)


def test_groups_of_different_shapes(inputs):
    tensors, wide = leaves(*(inputs.normal(*shape) for shape in [(2, 3, 4), (5, 6), (4, 7), (6, 2)]))
    for group, result in enumerate(npu_grouped_matmul(tensors[:2], tensors[2:], group_type=-1, tuning_config=[8])):
        assert_same_function(result, tensors[group::2], wide[group] @ wide[group + 2], wide[group::2])


def test_separate_groups_can_be_joined_and_a_bias_can_be_wider(inputs):
    x, weight = [inputs.normal(2, 4), inputs.normal(3, 4)], inputs.normal(2, 4, 5)
    bias = inputs.normal(2, 5)
    (joined,) = npu_grouped_matmul(x, [weight], bias=[bias.double()], split_item=2, output_dtype=torch.float32)
    torch.testing.assert_close(joined, torch.cat([x[0] @ weight[0] + bias[0], x[1] @ weight[1] + bias[1]]))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_any_values_in_a_tensor_of_ends_stay_in_bounds(inputs, guarded, is_stacked):
    x, weight = inputs.normal(9, 6), inputs.normal(3, 6, 5)
    wild, tame = (
        npu_grouped_matmul([x], [weight] if is_stacked else list(weight), group_list=inputs.tensor(ends))
        for ends in ([4, -7, 99], [4, 4, 9])
    )
    assert_same_bits(wild, tame)


@pytest.mark.parametrize("group_type", [0, 2])
def test_the_products_follow_autocast(inputs, group_type):
    x, weight = inputs.normal(9, 9), inputs.normal(*[3] * (group_type == 0), 9, 5).requires_grad_()
    options = {"group_list": ENDS, "group_type": group_type, "split_item": 2}
    with torch.autocast(inputs.device.type, torch.bfloat16):
        (result,) = npu_grouped_matmul([x], [weight], **options)
    (exact,) = npu_grouped_matmul([x.bfloat16().double()], [weight.bfloat16().double()], **options)
    assert result.dtype == torch.bfloat16 and torch.autograd.grad(result.sum(), weight)[0].dtype == torch.float32
    assert_close(result, exact)


def test_cutting_k(inputs, guarded):
    tensors, wide = leaves(inputs.normal(6, 9), inputs.normal(9, 5))
    (result,) = npu_grouped_matmul(tensors[:1], tensors[1:], group_list=inputs.tensor(ENDS), group_type=2, split_item=3)
    pairs = zip(wide[0][:, :7].split(SIZES, 1), wide[1][:7].split(SIZES), strict=True)
    assert_same_function(result, tensors, torch.stack([left @ right for left, right in pairs]), wide)


X, W = torch.ones(7, 6), torch.ones(3, 6, 5)
SERVED = {"x", "weight", "bias", "group_list", "split_item", "group_type", "group_list_type", "tuning_config"}


@pytest.mark.parametrize("name", sorted(inspect.signature(npu_grouped_matmul).parameters.keys() - SERVED))
def test_every_other_keyword_is_refused(name):
    value = 1 if name == "act_type" else torch.int8 if "dtype" in name else [X]
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        npu_grouped_matmul([X], [W], group_list=ENDS, **{name: value})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("self", lambda: npu_swiglu(X, 0)),
        ("self", lambda: npu_swiglu(X.T)),
        ("dim", lambda: npu_swiglu(X, 2)),
        ("limit", lambda: npu_clipped_swiglu(X, limit=0)),
        ("group_index", lambda: npu_clipped_swiglu(X, group_index=X[0])),
        ("x", lambda: npu_grouped_matmul(X, [W], group_list=ENDS)),
        ("x", lambda: npu_grouped_matmul([X], [W])),
        ("x", lambda: npu_grouped_matmul([X.T], [W], group_list=[1, 2, 3])),
        ("x", lambda: npu_grouped_matmul([X.char()], [W.char()], group_list=ENDS)),
        ("weight", lambda: npu_grouped_matmul([X], [W.half()], group_list=ENDS)),
        ("weight", lambda: npu_grouped_matmul([X, X], [W[0], X.T], split_item=2)),
        ("bias", lambda: npu_grouped_matmul([X], [W], bias=[W[0]], group_list=ENDS)),
        ("bias", lambda: npu_grouped_matmul([X.T], [X], bias=[X], group_list=ENDS, group_type=2)),
        ("group_list", lambda: npu_grouped_matmul([X], [W], group_list=[3, 7])),
        ("group_list", lambda: npu_grouped_matmul([X.T], [X], group_type=2)),
        ("group_list", lambda: npu_grouped_matmul([X, X], [W[0], W[1]], group_list=[6, 14])),
        ("each entry of group_list", lambda: npu_grouped_matmul([X], [W], group_list=[3, 2, 7])),
        ("each entry of group_list", lambda: npu_grouped_matmul([X], [W], group_list=ENDS, group_list_type=1)),
        ("bias", lambda: npu_grouped_matmul([X, X], [W[0], W[1]], bias=[None, W[0, 0]])),
        ("x", lambda: npu_grouped_matmul([X, X.half()], [W[0], W[1].half()])),
        ("group_type", lambda: npu_grouped_matmul([X], [W], group_list=ENDS, group_type=1)),
    ],
)
def test_what_does_not_fit_is_refused(name, call):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        call()
