"""torch_npu's functions, each beside its plain-PyTorch formula."""

from functools import partial

import torch

from entry_points import porting_peers
from entry_points.registry import add, add_like
from entry_points.routing import as_map, gate_arguments, mean_load, permute_range
from moeroute import ascend
from moeroute.bench import formulations, workloads
from moeroute.verify import accuracy


def our_npu_gate(x, k, options, gate):
    if "groups" not in options:
        return ascend.npu_moe_gating_top_k(x, k)
    count, keep, top = options["groups"]
    grouping = {"group_count": count, "k_group": keep, "group_select_mode": top - 1}
    return ascend.npu_moe_gating_top_k(
        x, k, bias=options["bias"], norm_type=1, routed_scaling_factor=options["scale"], **grouping
    )


def npu_gate(x, k, options, gate):
    weights, ids = gate(x, k, **options)
    return weights.to(x.dtype), ids.int()


def npu_gate_arguments(batch):
    if batch.model.groups is None:
        return batch.logits, batch.model.k, {"renormalize": False}, formulations.softmax_topk
    return gate_arguments(batch)


def judge_npu_gate(batch, result):
    logits, k, options, _ = npu_gate_arguments(batch)
    return accuracy.judge_gate([workloads.sample(x) for x in result[:2]], workloads.sample(logits), k, **options)


def init_routing(x, row_idx, expert_idx, active_num):
    ids, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    return x.index_select(0, sources % x.shape[0]), formulations.invert(sources), ids


def init_routing_arguments(batch):
    row_idx = torch.arange(batch.ids.numel(), dtype=torch.int32).view(batch.model.k, -1).T.contiguous()
    return batch.tokens, row_idx, batch.ids, batch.case.tokens


def finalize_routing(rows, skip1, skip2, bias, scales, index, ids):
    total = formulations.embedding_bag(rows, index.view(ids.shape[1], -1).T, scales)
    table = bias.float() if bias.requires_grad else bias  # Its gradient is a long sum, which 16 bits would lose.
    return total + formulations.embedding_bag(table, ids, scales).to(total.dtype) + skip1


def finalize_routing_arguments(batch):
    bias = batch.activation("bias", batch.model.experts, batch.model.hidden)
    scales, index = batch.weights.to(batch.case.dtype), batch.plan.slot_to_row.T.flatten()
    return batch.rows, batch.tokens, None, bias, scales, index, batch.ids


def judge_softmax_v2(batch, result):
    choice = [workloads.sample(x) for x in result[:2]]
    return accuracy.judge_gate(choice, workloads.sample(batch.logits), batch.model.k, renormalize=True)


def our_init_routing_v2(x, ids, experts, quantizes):
    counting = {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    return ascend.npu_moe_init_routing_v2(x, ids, expert_num=experts, quant_mode=1 if quantizes else -1, **counting)


def swiglu_arguments(batch):
    return (batch.activation("pre-activations", batch.ids.numel(), 2 * batch.model.hidden),)


def our_grouped_matmul(group_type, x, weight, sizes):
    options = {"group_list": sizes, "group_list_type": 1, "group_type": group_type, "split_item": 2}
    return ascend.npu_grouped_matmul([x], [weight], **options)[0]


def grouped_matmul_arguments(batch):
    """Ascend stores weights as [E, K, N]."""
    experts, n, k = batch.projections[0].shape
    return batch.rows, batch.projections[0].view(experts, k, n), batch.plan.counts.long()


def grouped_outer_arguments(batch):
    right = batch.activation("right", batch.ids.numel(), batch.model.intermediate)
    return batch.rows.T, right, batch.plan.counts.long()


def our_permute_by_map(tokens, routing_map, size, pads, options):
    return ascend.npu_moe_token_permute_with_routing_map(
        tokens, routing_map, probs=options["probs"], num_out_tokens=size, drop_and_pad=pads
    )


def permute_by_map(tokens, routing_map, size, pads, options):
    return porting_peers.permute_by_map(tokens, routing_map, options["probs"], size, pads)


def permute_by_map_arguments(pads, batch):
    (routing_map, probs), size = as_map(batch), mean_load(batch) * batch.model.experts if pads else batch.ids.numel()
    return batch.tokens, routing_map, size, pads, {"probs": probs}


def our_unpermute_by_map(rows, index, routing_map, probs, pads):
    return ascend.npu_moe_token_unpermute_with_routing_map(
        rows, index, (probs.shape[0], rows.shape[1]), probs=probs, routing_map=routing_map, drop_and_pad=pads
    )


def unpermute_by_map_arguments(pads, batch):
    _, _, index = our_permute_by_map(*permute_by_map_arguments(pads, batch))
    return batch.activation("rows", len(index), batch.model.hidden), index, *as_map(batch), pads


add_like("npu_softmax", "cann_gate", lambda b: partial(ascend.npu_moe_gating_top_k_softmax, b.logits, None, b.model.k))
add("npu_gate", our_npu_gate, npu_gate, npu_gate_arguments, judge_npu_gate)
add(
    "npu_permute",
    ascend.npu_moe_token_permute,
    lambda tokens, ids: permute_range(tokens, ids, (0, ids.numel())),
    lambda b: (b.tokens, b.ids),
)
add_like(
    "npu_unpermute",
    "unpermute",
    lambda b: partial(ascend.npu_moe_token_unpermute, b.rows, b.plan.slot_to_row.flatten(), b.weights),
)
add("npu_init", ascend.npu_moe_init_routing, init_routing, init_routing_arguments)
add(
    "npu_count",
    ascend.npu_moe_compute_expert_tokens,
    lambda ids, experts: torch.searchsorted(ids, torch.arange(experts, dtype=ids.dtype), right=True, out_int32=True),
    lambda b: (b.ids.flatten().sort().values, b.model.experts),
)
add("npu_finalize", ascend.npu_moe_finalize_routing, finalize_routing, finalize_routing_arguments)
add(
    "npu_softmax_v2",
    lambda x, k: ascend.npu_moe_gating_top_k_softmax_v2(x, k=k, renorm=1),
    porting_peers.softmax_v2,
    lambda b: (b.logits, b.model.k),
    judge_softmax_v2,
)
add(
    "npu_init_v2",
    our_init_routing_v2,
    porting_peers.init_routing_v2,
    lambda b: (b.tokens, b.ids, b.model.experts, False),
)
add(
    "npu_init_int8",
    our_init_routing_v2,
    porting_peers.init_routing_v2,
    lambda b: (b.tokens, b.ids, b.model.experts, True),
)
add("npu_swiglu", ascend.npu_swiglu, porting_peers.swiglu, swiglu_arguments)
add("npu_clipped_swiglu", ascend.npu_clipped_swiglu, porting_peers.clipped_swiglu, swiglu_arguments)
add("npu_matmul", lambda *x: our_grouped_matmul(0, *x), porting_peers.grouped_matmul, grouped_matmul_arguments)
add("npu_outer", lambda *x: our_grouped_matmul(2, *x), porting_peers.grouped_outer, grouped_outer_arguments)
for suffix, pads in ("", False), ("_padded", True):
    add(f"npu_map_permute{suffix}", our_permute_by_map, permute_by_map, partial(permute_by_map_arguments, pads))
    arguments = partial(unpermute_by_map_arguments, pads)
    add(f"npu_map_unpermute{suffix}", our_unpermute_by_map, porting_peers.unpermute_by_map, arguments)

add(
    "npu_matmul_list",
    lambda x, weights: ascend.npu_grouped_matmul(x, weights),
    lambda x, weights: [run @ weight for run, weight in zip(x, weights, strict=True)],
    lambda b: (list(b.rows.tensor_split(b.model.experts)), list(grouped_matmul_arguments(b)[1])),
)
