"""Every public way into moeroute that the harness has no workload for, each beside its plain-PyTorch formula."""

import math
from functools import partial

import torch
from torch import Tensor

import moeroute
import moeroute.hf
import porting_peers
from expert_peers import as_parameter, transformers_experts
from moeroute import ascend
from moeroute.bench import Peer, Workload, formulations, pytorch_peers, workloads
from moeroute.bench.peers import best_gate
from moeroute.bench.transforms import first
from moeroute.verify import accuracy, formulas

WORKLOADS = {name: work for name, work in workloads.WORKLOADS.items() if name != "experts_reading"}  # It has no peer.
PEERS = pytorch_peers()


def add(name, ours, theirs, arguments, judge=None):
    """Both functions take `arguments(batch)`. By default the judge is `theirs` in float64."""

    def in_float64(batch, result):
        wide = (x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments(batch))
        actual, exact = torch.atleast_1d(first(result), first(theirs(*wide)))
        if actual.is_floating_point():
            return accuracy.judge_by_row(actual, exact, floor=exact.abs().mean())
        return accuracy.judge_equal((actual.long(), exact.long()))

    WORKLOADS[name] = Workload(lambda batch: partial(ours, *arguments(batch)), judge or in_float64)
    PEERS.append(Peer("PyTorch", [name], lambda batch: partial(theirs, *arguments(batch))))


def add_like(name, known, prepare):
    """Another way to do a known workload's work, with the same judge and peers."""
    WORKLOADS[name] = WORKLOADS[known]._replace(prepare=prepare)
    PEERS.extend([peer._replace(works=[name]) for peer in PEERS if known in peer.works])


def make_plan(ids, experts):
    order = ids.flatten().argsort(stable=True)
    counts = formulations.count(ids.flatten(), experts)
    return formulations.invert(order).view(ids.shape), order, counts, counts.cumsum(0)


def route(logits, k, options, gate):
    weights, ids = gate(logits, k, **options)
    return weights, ids, make_plan(ids, logits.shape[1])


def permute_range(tokens, ids, bounds):
    order = ids.flatten().argsort(stable=True)
    return tokens.index_select(0, order[bounds[0] : bounds[1]] // ids.shape[1]), formulations.invert(order)


def load_balancing_loss(logits, ids):
    scores = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).mean(0)
    return (scores * formulations.count(ids.flatten(), logits.shape[1])).sum() * (logits.shape[1] / ids.numel())


def z_loss(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1).square().mean()


def our_bias_update(load):
    bias = torch.zeros(load.shape)
    moeroute.update_selection_bias(bias, load, 0.5)
    return bias


def bias_update(load):
    return torch.zeros(load.shape).add_((load.sum() - load * load.shape[0]).sign(), alpha=0.5)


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


def as_map(batch):
    """The routing map, and probs that are 0 outside it."""
    ids, shape, dtype = batch.ids.long(), batch.logits.shape, batch.case.dtype
    probs = torch.zeros(shape, dtype=dtype).scatter_(1, ids, batch.weights.to(dtype))
    return torch.zeros(shape, dtype=torch.bool).scatter_(1, ids, True), probs


def mean_load(batch):
    return math.ceil(batch.ids.numel() / batch.model.experts)


def choice_arguments(batch):
    routing_map, probs = as_map(batch)
    return routing_map, batch.model.k, probs


def our_padded_rows(tokens, routing_map, capacity, options):
    weights, ids = moeroute.choice_from_map(routing_map, options["k"], options["probs"])
    plan = moeroute.make_plan(
        ids,
        routing_map.shape[1],
        capacity=capacity,
        pad_to_capacity=True,
        priority=None if options["probs"] is None else weights,
    )
    return moeroute.permute(tokens, plan)


def padded_rows(tokens, routing_map, capacity, options):
    return porting_peers.padded_rows(tokens, routing_map, capacity, options["probs"])


def padded_arguments(by_priority, batch):
    """The priorities get no gradient, so they are no argument of their own."""
    routing_map, probs = as_map(batch)
    return batch.tokens, routing_map, mean_load(batch), {"k": batch.model.k, "probs": probs if by_priority else None}


def sequence_arguments(batch):
    sequences = math.gcd(batch.case.tokens, 12)
    return batch.logits.unflatten(0, (sequences, -1)), batch.ids.unflatten(0, (sequences, -1))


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


def layer_arguments(batch):
    _, experts, k, hidden, width, renormalize, _ = batch.model
    layer = moeroute.MoE(hidden, width, experts, k, renormalize=renormalize, device="meta")
    weights = (batch.activation("router", experts, hidden) * hidden**-0.5, *batch.projections)
    layer.router_weight, layer.gate_up_proj, layer.down_proj = (as_parameter(x, batch) for x in weights)
    return batch.tokens, layer


def layer(experts, tokens, layer):
    logits = torch.nn.functional.linear(tokens.float(), layer.router_weight.float())
    weights, ids = formulations.topk_softmax(logits, layer.k, layer.renormalize)
    return experts(tokens, ids, weights, layer.gate_up_proj, layer.down_proj)


def judge_layer(batch, result):
    tokens, layer = layer_arguments(batch)
    tokens = workloads.sample(tokens, 2)
    weights, ids = formulas.gate(tokens.double() @ layer.router_weight.double().T, layer.k, **batch.options)
    exact = formulas.apply_experts(tokens, ids, weights, *batch.projections)
    return accuracy.judge_by_row(workloads.sample(result, 2), exact)


def gate_arguments(batch):
    return batch.logits, batch.model.k, batch.options, best_gate(batch)


add("make_plan", moeroute.make_plan, make_plan, lambda b: (b.ids, b.model.experts))
add("route", lambda x, k, options, _: moeroute.route(x, k, **options), route, gate_arguments, workloads.judge_gate)
add("cann_permute", moeroute.moe_token_permute_with_ep, permute_range, lambda b: (b.tokens, b.ids, b.eighth))
add_like(
    "two_phase",
    "unpermute_eighth",
    lambda b: partial(moeroute.prepare_unpermute_with_ep(*workloads.ranged_arguments(b)).run),
)

add("expert_load", moeroute.expert_load, formulations.count, lambda b: (b.ids.flatten(), b.model.experts))
add("balancing_loss", moeroute.load_balancing_loss, load_balancing_loss, lambda b: (b.logits, b.ids))
add("z_loss", moeroute.z_loss, z_loss, lambda b: (b.logits,))
add("bias_update", our_bias_update, bias_update, lambda b: (b.plan.counts,))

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

add("choice_from_map", moeroute.choice_from_map, porting_peers.choice_from_map, choice_arguments)
add("pad_to_capacity", our_padded_rows, padded_rows, partial(padded_arguments, False))
add("priority", our_padded_rows, padded_rows, partial(padded_arguments, True))
add(
    "sequence_loss",
    lambda logits, ids: moeroute.load_balancing_loss(logits, ids, per_sequence=True),
    porting_peers.sequence_loss,
    sequence_arguments,
)

PEERS.append(Peer("transformers", ["experts"], transformers_experts))
add_like("hf", "experts", partial(transformers_experts, implementation="moeroute"))
WORKLOADS["layer"] = WORKLOADS["experts"]._replace(
    prepare=lambda b: partial(lambda tokens, layer: layer(tokens), *layer_arguments(b)), judge=judge_layer
)
PEERS += [
    Peer("grouped_mm", ["layer"], lambda b: partial(layer, formulations.grouped_experts, *layer_arguments(b))),
    Peer("expert loop", ["layer"], lambda b: partial(layer, formulations.looped_experts, *layer_arguments(b))),
]

WITH_EXPERTS = {"experts", "hf", "layer", "npu_matmul", "npu_outer"}
WITH_GROUPS = {"gate", "route", "path", "npu_gate"}
WITHOUT_GRADIENT = {"permute_out", "unpermute_out", "two_phase", "make_plan", "expert_load", "bias_update", "npu_count"}
WITHOUT_GRADIENT |= {"npu_init_int8"}
NOT_TRACEABLE = {"two_phase"}
