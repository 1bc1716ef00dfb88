"""CANN's operators and its two-phase call, on every back end."""

from math import log

import pytest
import torch

from moeroute import (
    ArgumentError,
    moe_gating_top_k_softmax,
    moe_token_permute_with_ep,
    moe_token_unpermute_with_ep,
    prepare_unpermute_with_ep,
)
from moeroute.verify.accuracy import judge_gate, judge_unpermute
from support import assert_near, assert_same_bits, each_dtype, each_layout

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.fixture
def example(inputs):
    """The rows, indices and probabilities of CANN's example."""
    rows = inputs.tensor([[2.0, 2], [1, 1], [3, 3], [2, 2]])
    return rows, inputs.tensor([2, 0, 4, 1, 5, 3], torch.int32), rows.new_ones(3, 2)


def test_finished_changes_only_the_expert_ids(inputs):
    x = inputs.tensor([[log(n) for n in (1, 2, 3, 4)]] * 3)
    y, expert_idx, row_idx = moe_gating_top_k_softmax(x, inputs.tensor([False, True, False]), 2)
    assert_near(y, [[0.4, 0.3]] * 3)
    assert expert_idx.tolist() == [[3, 2], [4, 4], [3, 2]]
    assert row_idx.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_batch_of_sequences_numbers_its_rows_flat_and_k_defaults_to_one(inputs):
    x = inputs.normal(2, 3, 5)
    _, expert_idx, row_idx = moe_gating_top_k_softmax(x)
    assert_same_bits(expert_idx, x.argmax(-1, keepdim=True).int())
    assert row_idx.tolist() == [[[0], [1], [2]], [[3], [4], [5]]]


@each_dtype
@pytest.mark.parametrize(("shape", "k"), [((0, 64), 8), ((33, 64), 8), ((1, 1100), 1024)])
def test_gating_accuracy(inputs, dtype, shape, k):
    x = inputs.normal(*shape, dtype=dtype, spread=2)
    y, expert_idx, row_idx = moe_gating_top_k_softmax(x, k=k)
    assert (y.dtype, row_idx.dtype, row_idx.shape) == (dtype, torch.int32, y.shape)
    assert judge_gate((y, expert_idx), x, k).passed


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [((1, 5), [1, 4, 3]), ([0, 4], [5, 1, 2]), (None, [0, 0, 0]), ((2, 2), [0, 0, 0]), ((2**32, 2**32 + 4), [0, 0, 0])],
)
def test_unpermute_reads_only_its_range(example, bounds, expected):
    rows, indices, probs = example
    for factors in (probs, None):
        assert moe_token_unpermute_with_ep(rows, indices, factors, 2, bounds).tolist() == [[n, n] for n in expected]


def test_a_range_beyond_32_bits(example):
    rows, indices, probs = example
    result = moe_token_unpermute_with_ep(rows, indices.long() + 2**40, probs, 2, (2**40 + 1, 2**40 + 5))
    assert result.tolist() == [[1, 1], [4, 4], [3, 3]]


@pytest.mark.parametrize(("k", "weighted"), [(512, True), (600, False)])
def test_the_longest_sums(inputs, k, weighted):
    rows, indices = inputs.normal(9, 5), inputs.integers(-1, 10, k)
    probs = inputs.normal(1, k) if weighted else None
    result = moe_token_unpermute_with_ep(rows, indices, probs, k, (0, 9))
    assert judge_unpermute(result, rows, indices.view(1, k), probs).passed


def test_permute_sorts_stably_with_negative_ids_last(inputs):
    indices = inputs.tensor([[-1, 3], [4, 0], [-7, 3]])
    rows, positions = moe_token_permute_with_ep(inputs.tensor([[10.0], [11], [12]]), indices, (1, 5))
    assert positions.tolist() == [4, 1, 3, 0, 5, 2] and positions.dtype == torch.int32
    assert rows.flatten().tolist() == [10, 12, 11, 10]


@pytest.mark.parametrize("count", [0, 19])
def test_the_ranks_parts_add_up_to_the_whole(inputs, count):
    tokens = inputs.normal(count, 33)
    probs, ids, _ = moe_gating_top_k_softmax(inputs.normal(count, 13), k=4)
    total = 0
    for rank in range(4):
        bounds = (rank * count, (rank + 1) * count)
        rows, positions = moe_token_permute_with_ep(tokens, ids, bounds)
        total = total + moe_token_unpermute_with_ep(rows, positions, probs, 4, bounds)
    torch.testing.assert_close(total, tokens * probs.sum(1, keepdim=True))


def test_an_executor_writes_nothing_until_it_runs_and_then_reads_current_contents(example):
    rows, indices, probs = example
    out = rows.new_full((3, 2), 7)
    executor = prepare_unpermute_with_ep(rows, indices, probs, 2, (1, 5), out=out)
    assert (out == 7).all() and executor.workspace_size == 0
    assert executor.run() is out and out.tolist() == [[1, 1], [4, 4], [3, 3]]
    rows *= 10
    indices[0] = -1
    probs[1] = 0.5
    assert executor.run().tolist() == [[0, 0], [20, 20], [30, 30]]


@each_layout
def test_an_executor_follows_strided_inputs(inputs, layout):
    tensors = layout(inputs.normal(9, 5)), layout(inputs.integers(-1, 12, 14)), layout(inputs.normal(7, 2))
    executor = prepare_unpermute_with_ep(*tensors, 2, (1, 10))
    assert executor.workspace_size <= sum(tensor.nbytes for tensor in tensors)
    for value in (3, 4):
        for tensor in tensors:
            tensor[(0,) * tensor.dim()] = value
        copies = (tensor.contiguous() for tensor in tensors)
        assert_same_bits(executor.run(), moe_token_unpermute_with_ep(*copies, 2, (1, 10)))


def test_an_executor_outlives_inference_mode_and_no_grad(example):
    rows, indices, probs = example
    with torch.inference_mode():
        executor = prepare_unpermute_with_ep(rows, indices.short(), probs.requires_grad_(), 2, (1, 5))
    assert executor.run().tolist() == [[1, 1], [4, 4], [3, 3]]
    with torch.profiler.profile() as recording:
        assert not executor.run().requires_grad
    assert "moeroute::unpermute_into" in {event.name for event in recording.events()}


@pytest.mark.parametrize(
    "swap", [lambda x, new: setattr(x, "data", new), lambda x, new: x.set_(new)], ids=["data", "set_"]
)
def test_an_executor_follows_a_tensor_to_new_memory(example, swap):
    rows, indices, probs = example
    executor = prepare_unpermute_with_ep(rows, indices, probs, 2, (1, 5))
    executor.run()
    swap(rows, 10 * rows)
    assert executor.run().tolist() == [[10, 10], [40, 40], [30, 30]]
    swap(probs, (2 * probs).T.contiguous().T)
    swap(indices, indices.flip(0))
    swap(executor.out, torch.zeros_like(executor.out))
    assert executor.run().tolist() == [[60, 60], [80, 80], [20, 20]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows, out: rows.resize_(1, 2), "range must be"),
        (lambda rows, out: out.resize_(2, 2), "out must be of shape"),
        (lambda rows, out: setattr(rows, "data", rows.half()), "out must be torch.float16"),
        (lambda rows, out: out.set_(rows[:3]), "overlapping"),
        (lambda rows, out: rows.untyped_storage().resize_(0), "freed"),
    ],
)
def test_an_executor_refuses_tensors_that_no_longer_fit(example, spoil, message):
    rows, indices, probs = example
    out = torch.empty_like(probs)
    executor = prepare_unpermute_with_ep(rows, indices, probs, 2, (1, 5), out=out)
    executor.run()
    spoil(rows, out)
    with pytest.raises(ArgumentError, match=message):
        executor.run()
