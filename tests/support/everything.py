"""One call of every operator."""

import torch

import moeroute
import moeroute.ascend as torch_npu
from moeroute.ops.linear import router_logits
from support import Inputs


def everything(seed, count=6, layout=lambda x: x):
    inputs = Inputs("cpu", seed)
    logits, tokens, bias = (layout(inputs.normal(*shape)) for shape in [(count, 8), (count, 20), (8,)])
    weights, ids, plan = moeroute.route(logits, 2, capacity=count // 3, align=2)
    rows, bounds = moeroute.permute(tokens, plan), (2, count + 3)
    probs, choice, row_idx = moeroute.moe_gating_top_k_softmax(logits, inputs.flags(count), 2)
    part, positions = moeroute.moe_token_permute_with_ep(tokens, choice, bounds)
    batched, mask = logits.unflatten(0, (2, -1)), inputs.flags(2, count // 2)
    return (
        *(weights, ids, plan, rows, part, positions),
        moeroute.gate(batched, 2, scoring="sigmoid", bias=bias, mask=mask),
        moeroute.make_plan(layout(ids), 8, local_experts=range(2, 7)),
        moeroute.expert_load(ids, 8),
        moeroute.unpermute(layout(rows), plan, weights, out=torch.empty(count, 20)),
        moeroute.moe_token_unpermute_with_ep(part, positions, probs, 2, bounds),
        torch_npu.npu_moe_token_permute(tokens, ids, count + 1),
        torch_npu.npu_moe_init_routing(tokens, row_idx, ids, count),
        torch_npu.npu_moe_compute_expert_tokens(ids, 8),
        (moeroute.z_loss(batched, mask), moeroute.load_balancing_loss(logits, ids)),
        moeroute.choice_from_map(layout(logits > 0), 2, logits),
        moeroute.make_plan(ids, 8, capacity=count // 6, pad_to_capacity=True, priority=layout(weights)),
        router_logits(tokens, inputs.normal(8, 20)),
        moeroute.apply_experts(tokens, ids, weights, *(inputs.normal(8, 20, n) for n in (20, 10))),
        torch_npu.npu_moe_finalize_routing(part, tokens, None, None, probs, positions, None),
    )


def training_step(seed, count=9):
    """The loss and the gradients of a layer."""
    torch.manual_seed(0)
    layer = moeroute.MoE(20, 16, 8, 2, renormalize=True, capacity_factor=1.0)
    x = Inputs("cpu", seed).normal(count, 20).requires_grad_()
    output, (logits, _, ids) = layer(x, return_routing=True)
    loss = output.square().sum() + moeroute.load_balancing_loss(logits, ids) + moeroute.z_loss(logits)
    return loss, torch.autograd.grad(loss, (x, *layer.parameters()))
