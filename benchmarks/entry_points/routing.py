"""The core's and CANN's routing functions, each beside its plain-PyTorch formula."""

import math
from functools import partial

import torch

import moeroute
from entry_points import porting_peers
from entry_points.registry import PEERS, add, add_like
from moeroute.bench import Peer, formulations, workloads
from moeroute.bench.peers import best_gate
from moeroute.verify import accuracy


def make_plan(ids, experts):
    order = ids.flatten().argsort(stable=True)
    counts = formulations.count(ids.flatten(), experts)
    return formulations.invert(order).view(ids.shape), order, counts, counts.cumsum(0)


def route(logits, k, options, gate):
    weights, ids = gate(logits, k, **options)
    return weights, ids, make_plan(ids, logits.shape[1])


def gate_arguments(batch):
    return batch.logits, batch.model.k, batch.options, best_gate(batch)


def our_shuffle(tokens, ids, weights, experts):
    plan = moeroute.make_plan(ids, experts)
    return moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights)


def shuffle(tokens, ids, weights, experts, combine=formulations.embedding_bag):
    rows, order, _ = formulations.sort_and_select(tokens, ids, experts)
    return combine(rows, formulations.invert(order).view(ids.shape), weights)


def shuffle_arguments(batch):
    return batch.tokens, batch.ids, batch.weights, batch.model.experts


def judge_shuffle(batch, result):
    tokens, weights = workloads.sample(batch.tokens).double(), workloads.sample(batch.weights).double()
    return accuracy.judge_by_row(workloads.sample(result), tokens * weights.sum(1, keepdim=True))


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

add("choice_from_map", moeroute.choice_from_map, porting_peers.choice_from_map, choice_arguments)
add("pad_to_capacity", our_padded_rows, padded_rows, partial(padded_arguments, False))
add("priority", our_padded_rows, padded_rows, partial(padded_arguments, True))
add(
    "sequence_loss",
    lambda logits, ids: moeroute.load_balancing_loss(logits, ids, per_sequence=True),
    porting_peers.sequence_loss,
    sequence_arguments,
)


add("shuffle", our_shuffle, shuffle, shuffle_arguments, judge_shuffle)
PEERS.append(
    Peer("gather+bmm", ["shuffle"], lambda b: partial(shuffle, *shuffle_arguments(b), formulations.gather_bmm))
)
