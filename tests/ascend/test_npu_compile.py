"""Every adapter under `torch.compile(fullgraph=True)`, with one graph for all batch sizes."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import moeroute
import moeroute.ascend as torch_npu
from support import Inputs
from support.operators import assert_operators_conform


def by_ids(logits, x, weight):
    y, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(logits, k=2, renorm=1, finished=logits[:, 0] > 1)
    counting = {"expert_num": 6, "expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    rows, index, counts, _ = torch_npu.npu_moe_init_routing_v2(x, ids, active_expert_range=[1, 4], **counting)
    (rows,) = torch_npu.npu_grouped_matmul([rows], [weight], group_list=counts, group_list_type=1, split_item=2)
    (outer,) = torch_npu.npu_grouped_matmul([rows.T], [rows], group_list=counts, group_list_type=1, group_type=2)
    rows = torch_npu.npu_swiglu(rows) + torch_npu.npu_clipped_swiglu(rows, group_index=counts)
    return torch_npu.npu_moe_token_unpermute(rows, index, y), outer


def by_map(logits, x, weight):
    routing_map, results = logits >= logits.topk(2).values[:, -1:], []
    for pads in (False, True):
        options = {"probs": logits, "drop_and_pad": pads}
        size = (6 if pads else 2) * len(x)
        rows, shares, index = torch_npu.npu_moe_token_permute_with_routing_map(
            x, routing_map, num_out_tokens=size, **options
        )
        rows = rows * shares[:, None]
        results += [
            torch_npu.npu_moe_token_unpermute_with_routing_map(rows, index, x.shape, routing_map=routing_map, **options)
        ]
    weights, ids, plan = moeroute.route(logits, 2, capacity=len(x), pad_to_capacity=True, priority=True)
    loss = moeroute.load_balancing_loss(logits[None], ids[None], per_sequence=True)
    return results, loss, weights, plan


def with_rare_options(logits, x, weight):
    table = torch.arange(6).view(3, 2)
    y, ids, scores = torch_npu.npu_moe_gating_top_k(logits, 2, input_ids=logits.argmax(1), tid2eid=table, out_flag=True)
    counting = {"expert_num": 6, "expert_tokens_num_flag": True, "expert_tokens_num_type": 2}
    ends = (logits[:, :3] > 1).sum(0).cumsum(0)
    return (
        (y, scores, torch_npu.npu_swiglu(x[None])),
        torch_npu.npu_moe_init_routing_v2(x, ids, scale=y[:, 0], active_num=len(x)),
        torch_npu.npu_moe_init_routing_v2(
            x, ids, quant_mode=0, scale=x[0, :1], active_expert_range=[1, 4], row_idx_type=1
        ),
        torch_npu.npu_moe_init_routing_v2(
            x, ids, quant_mode=1, scale=weight[0].T[:6], drop_pad_mode=1, expert_capacity=len(x), **counting
        ),
        torch_npu.npu_grouped_matmul([x], [weight], group_list=ends),
        torch_npu.npu_grouped_matmul([x], list(weight), group_list=ends, split_item=2),
        torch_npu.npu_grouped_matmul([x], [weight], group_list=[1, 1, len(x)], split_item=2),
        torch_npu.npu_grouped_matmul([x, x, x], [weight]),
        torch_npu.npu_moe_finalize_routing(torch.cat([x, x]), x, None, None, None, ids.flatten(), None, k=2),
    )


def batch(inputs, count):
    return [inputs.normal(*shape).requires_grad_() for shape in [(count, 6), (count, 10), (3, 10, 8)]]


def with_gradients(step, tensors):
    results = tree_leaves(step(*tensors))
    total = sum(result.square().sum() for result in results if result.requires_grad)
    return results, torch.autograd.grad(total, tensors, materialize_grads=True)


@pytest.mark.parametrize("step", [by_ids, by_map, pytest.param(with_rare_options, marks=pytest.mark.slow)])
def test_one_graph_serves_every_batch_size(step):
    torch.compiler.reset()
    counter, inputs = CompileCounterWithBackend("aot_eager"), Inputs("cpu")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for count in (5, 23):
        tensors = batch(inputs, count)
        for tensor in tensors[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(step, tensors))
    assert counter.frame_count == 1


def test_strided_and_narrow_indices():
    def step(x, ids, probs):
        rows, positions, _ = torch_npu.npu_moe_init_routing(x, torch.arange(8).view(2, 4).T, ids[:, :2], 4)
        owners = (positions % 4).short()
        return torch_npu.npu_moe_token_unpermute_with_routing_map(rows, owners, x.shape, probs=probs, drop_and_pad=True)

    inputs = Inputs("cpu")
    tensors = inputs.normal(4, 5), inputs.integers(0, 4, 4, 3), inputs.normal(4, 2)
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*tensors), step(*tensors))


@pytest.mark.slow
@pytest.mark.parametrize("step", [by_ids, by_map])
def test_opcheck(step):
    inputs = Inputs("cpu")
    assert_operators_conform(lambda: with_gradients(step, batch(inputs, 5)))
