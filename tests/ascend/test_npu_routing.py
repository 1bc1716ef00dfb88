"""torch_npu's gates and its first permutations, against float64 formulas."""

import pytest
import torch

import moeroute.ascend as torch_npu
from moeroute import ArgumentError
from support import Inputs, assert_same_bits, each_dtype
from support.functions import assert_close, assert_same_function, leaves


def test_the_whole_chain_is_a_dense_moe(inputs):
    count, experts, k, hidden = 13, 6, 3, 10
    shapes = (count, experts), (count, hidden), (experts, hidden, hidden), (experts, hidden)
    tensors, wide = leaves(*(inputs.normal(*shape) for shape in shapes))
    finished = inputs.flags(count, share=0.3)
    logits, x, matrices, bias = tensors
    scales, ids, row_idx = torch_npu.npu_moe_gating_top_k_softmax(logits, finished, k)
    rows, positions, sorted_ids = torch_npu.npu_moe_init_routing(x, row_idx, ids, count)
    ends = torch_npu.npu_moe_compute_expert_tokens(sorted_ids, experts).tolist()
    *runs, of_finished = rows.tensor_split(ends)
    outputs = torch.cat([*(run @ matrix for run, matrix in zip(runs, matrices, strict=True)), 0 * of_finished])
    result = torch_npu.npu_moe_finalize_routing(outputs, x, None, bias, scales, positions, ids)

    logits, x, matrices, bias = wide
    scores = logits.softmax(-1)
    shares = scores * (scores >= scores.topk(k).values[:, -1:]) * ~finished[:, None]
    expected = x + torch.einsum("te,teh->th", shares, torch.einsum("ti,eih->teh", x, matrices) + bias)
    assert finished.any() and len(of_finished) == k * finished.sum()
    assert_same_function(result, tensors, expected, wide)


@pytest.mark.parametrize(("norm_type", "mode", "eps"), [(0, 0, 1e-20), (1, 1, 1e-20), (1, 0, 0.5)])
def test_gating_top_k(inputs, norm_type, mode, eps):
    (x,), (wide,) = leaves(inputs.normal(9, 24))
    bias = inputs.normal(24, spread=0.1)
    options = {"k_group": 2, "group_count": 4, "group_select_mode": mode, "norm_type": norm_type, "eps": eps}
    y, ids, all_scores = torch_npu.npu_moe_gating_top_k(
        x, 4, bias=bias, out_flag=True, routed_scaling_factor=2.5, **options
    )
    scores = wide.sigmoid() if norm_type else wide.softmax(-1)
    ratings = (scores + bias).view(9, 4, 6)
    groups = ratings.topk(mode + 1).values.sum(-1)
    dropped = groups < groups.topk(2).values[:, -1:]
    expected_ids = ratings.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(4).indices
    chosen = scores.gather(1, expected_ids)
    assert_same_bits(ids, expected_ids.int())
    assert_close(all_scores, scores)
    assert_same_function(y, [x], 2.5 * chosen / (chosen.sum(-1, keepdim=True) + eps if norm_type else 1), [wide])


def test_gating_top_k_keeps_the_type_and_gives_no_scores_by_default(inputs):
    y, ids, scores = torch_npu.npu_moe_gating_top_k(inputs.tensor([[0, 0, 0, 0]], torch.bfloat16), 2)
    assert (y.dtype, y.tolist(), ids.tolist()) == (torch.bfloat16, [[0.25, 0.25]], [[0, 1]])
    assert (scores.dtype, scores.numel()) == (torch.float32, 0)


@pytest.mark.parametrize("renorm", [0, 1])
def test_the_second_softmax_gate(inputs, renorm):
    (x,), (wide,) = leaves(inputs.normal(2, 5, 6))
    finished = inputs.flags(2, 5)
    y, ids, softmax = torch_npu.npu_moe_gating_top_k_softmax_v2(
        x, k=3, finished=finished, renorm=renorm, output_softmax=True
    )
    best, order = wide.topk(3)
    assert_same_bits(ids, order.masked_fill(finished[..., None], 6).int())
    assert_same_function(y, [x], best.softmax(-1) if renorm else wide.softmax(-1).gather(-1, order), [wide])
    assert softmax.dtype == torch.float32
    assert_close(softmax, wide.new_empty(0) if renorm else wide.softmax(-1))


def test_a_table_can_choose_and_a_token_that_it_lacks_gets_no_expert(inputs):
    (x,), (wide,) = leaves(inputs.normal(4, 6))
    table, input_ids = inputs.tensor([[5, 0], [1, 2], [4, 3]]), inputs.tensor([2, 0, 3, -1])
    y, ids, _ = torch_npu.npu_moe_gating_top_k(x, 2, input_ids=input_ids, tid2eid=table, renorm=1)
    assert ids.tolist() == [[4, 3], [5, 0], [-1, -1], [-1, -1]]
    assert_same_function(y, [x], wide.gather(1, ids.long().clamp(min=0)).softmax(-1) * (ids >= 0), [wide])


def test_none_stands_for_the_default(inputs):
    x, index = inputs.normal(4, 6), inputs.tensor([2, 0, 1, 3])
    for function, arguments, names in [
        (torch_npu.npu_moe_gating_top_k_softmax, [x], "k"),
        (torch_npu.npu_moe_gating_top_k_softmax_v2, [x], "k renorm output_softmax"),
        (torch_npu.npu_moe_gating_top_k, [x, 2], "k_group group_count group_select_mode renorm norm_type out_flag"),
        (torch_npu.npu_moe_finalize_routing, [x, *[None] * 4, index, None], "drop_pad_mode k"),
        (
            torch_npu.npu_moe_init_routing_v2,
            [x, index[:, None]],
            "active_num expert_num quant_mode active_expert_range",
        ),
        (torch_npu.npu_swiglu, [x], "dim"),
    ]:
        assert_same_bits(function(*arguments, **dict.fromkeys(names.split())), function(*arguments))


@pytest.mark.parametrize(("num_out_tokens", "kept"), [(None, 12), (0, 12), (5, 5), (99, 12), (-2, 10), (-99, 0)])
def test_permute_and_unpermute(inputs, num_out_tokens, kept):
    tensors, wide = leaves(inputs.normal(6, 5), inputs.normal(6, 2))
    ids = inputs.integers(0, 4, 6, 2)
    rows, positions = torch_npu.npu_moe_token_permute(tensors[0], ids, num_out_tokens)
    order = ids.flatten().argsort(stable=True)
    assert_same_bits((rows, positions), (tensors[0][order[:kept] // 2], order.argsort().int()))
    result = torch_npu.npu_moe_token_unpermute(rows, positions, tensors[1], restore_shape=[6, 5])
    shares = (wide[1] * (positions.view(6, 2) < kept)).sum(1, keepdim=True)
    assert_same_function(result, tensors, wide[0] * shares, wide)


def test_one_choice_needs_no_second_axis_and_no_probs(inputs):
    tokens = inputs.normal(7, 3)
    rows, positions = torch_npu.npu_moe_token_permute(tokens, inputs.integers(0, 3, 7))
    assert_same_bits(torch_npu.npu_moe_token_unpermute(rows, positions), tokens)


@pytest.mark.parametrize("active_num", [0, 3, 5, 99])
def test_init_routing_follows_any_row_idx(inputs, active_num):
    x, ids = inputs.normal(5, 4), inputs.integers(0, 4, 5, 3)
    row_idx = inputs.normal(15).argsort().int().view(5, 3)
    sorted_ids, order = ids.flatten().sort(stable=True)
    source = row_idx.flatten()[order]
    expected = x[source % 5][: min(5, active_num) * 3], source.argsort().int(), sorted_ids
    assert_same_bits(torch_npu.npu_moe_init_routing(x, row_idx, ids, active_num), expected)


@pytest.mark.parametrize("values", [[[7, 7], [-3, 2**31 - 1]], [[0, 3], [1, 1]], [[0, 3], [1, -1]]])
def test_init_routing_writes_every_row_whatever_row_idx_holds(inputs, guarded, values):
    row_idx = inputs.tensor(values)
    rows, positions, _ = torch_npu.npu_moe_init_routing(inputs.normal(2, 4), row_idx, inputs.integers(0, 4, 2, 2), 2)
    assert rows.isfinite().all() and sorted(positions.tolist()) == [0, 1, 2, 3]


def test_compute_expert_tokens(inputs):
    ends = torch_npu.npu_moe_compute_expert_tokens(inputs.tensor([0, 0, 2, 3, 3, 4, -1]), 4)
    assert_same_bits(ends, inputs.tensor([2, 2, 3, 5], torch.int32))


@each_dtype
@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(inputs, guarded, dtype, mode):
    shapes = (3, 4, 9) if mode % 2 else (12, 9), (5, 9), (5, 9), (3, 9)
    tensors, wide = leaves(*(inputs.normal(*shape, dtype=dtype) for shape in shapes), inputs.normal(5, 2))
    index, ids = inputs.integers(-1, 12, 5, 2), inputs.integers(-1, 4, 5, 2)
    index[0, 0] = -1
    result = torch_npu.npu_moe_finalize_routing(*tensors, (index.T if mode < 2 else index).flatten(), ids, mode)
    rows, skip1, skip2, bias, scales = wide
    terms = rows.flatten(0, -2)[index] * (index >= 0)[..., None] + bias[ids % 3] * (ids == ids % 3)[..., None]
    assert_same_function(result, tensors, skip1 + skip2 + (scales[..., None] * terms).sum(1), wide)


def test_finalize_routing_with_nothing_optional(inputs):
    rows, index = inputs.normal(3, 4), inputs.tensor([2, 0, 1])
    assert_same_bits(torch_npu.npu_moe_finalize_routing(rows, None, None, None, None, index, None), rows[index])


@pytest.mark.parametrize("mode", [0, 2])
def test_finalize_routing_takes_k_where_there_are_no_scales(inputs, mode):
    tensors, wide = leaves(inputs.normal(10, 9), inputs.normal(3, 9))
    index, ids = inputs.integers(0, 10, 5, 2), inputs.integers(0, 3, 5, 2)
    flat = (index if mode else index.T).flatten()
    result = torch_npu.npu_moe_finalize_routing(tensors[0], None, None, tensors[1], None, flat, ids, mode, k=2)
    assert_same_function(result, tensors, (wide[0][index] + wide[1][ids]).sum(1), wide)


X, IDS = Inputs("cpu").normal(4, 6), Inputs("cpu").integers(0, 6, 4, 2)
INDEX = torch.arange(4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("renorm", lambda: torch_npu.npu_moe_gating_top_k(X, 2, renorm=2)),
        ("renorm", lambda: torch_npu.npu_moe_gating_top_k_softmax_v2(X, renorm=2)),
        ("finished", lambda: torch_npu.npu_moe_gating_top_k_softmax_v2(X, finished=INDEX[:3] > 0)),
        ("input_ids", lambda: torch_npu.npu_moe_gating_top_k(X, 2, tid2eid=IDS)),
        ("tid2eid", lambda: torch_npu.npu_moe_gating_top_k(X, 2, input_ids=INDEX)),
        ("tid2eid", lambda: torch_npu.npu_moe_gating_top_k(X, 3, input_ids=INDEX, tid2eid=IDS)),
        ("expanded_src_to_dst_row", lambda: torch_npu.npu_moe_finalize_routing(X, *[None] * 4, INDEX, None, k=3)),
        ("norm_type", lambda: torch_npu.npu_moe_gating_top_k(X, 2, norm_type=2)),
        ("group_count", lambda: torch_npu.npu_moe_gating_top_k(X, 2, group_count=4)),
        ("k_group", lambda: torch_npu.npu_moe_gating_top_k(X, 2, k_group=2)),
        ("padded_mode", lambda: torch_npu.npu_moe_token_permute(X, IDS, padded_mode=True)),
        ("padded_mode", lambda: torch_npu.npu_moe_token_unpermute(X, INDEX, padded_mode=True)),
        ("row_idx", lambda: torch_npu.npu_moe_init_routing(X, IDS.T, IDS, 4)),
        ("active_num", lambda: torch_npu.npu_moe_init_routing(X, IDS, IDS, -1)),
        ("num_expert", lambda: torch_npu.npu_moe_compute_expert_tokens(INDEX, 0)),
        ("drop_pad_mode", lambda: torch_npu.npu_moe_finalize_routing(X, None, None, None, None, INDEX, None, 4)),
        ("expanded_permuted_rows", lambda: torch_npu.npu_moe_finalize_routing(X, *[None] * 4, INDEX, None, 1)),
        ("skip2", lambda: torch_npu.npu_moe_finalize_routing(X, None, X.half(), None, None, INDEX, None)),
        ("export_for_source_row", lambda: torch_npu.npu_moe_finalize_routing(X, None, None, X, None, INDEX, None)),
    ],
)
def test_what_is_not_supported_is_refused(name, call):
    with pytest.raises(ArgumentError, match=f"^{name} must be"):
        call()
