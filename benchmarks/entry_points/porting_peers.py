"""What code from Ascend or Megatron falls back on in plain PyTorch."""

import torch
from torch.nn import functional

from moeroute.bench import formulations


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def choice_from_map(routing_map, k, probs):
    experts = torch.arange(routing_map.shape[1], dtype=torch.int32).expand_as(routing_map)
    return probs.masked_select(routing_map).view(-1, k), experts.masked_select(routing_map).view(-1, k)


def padded_rows(tokens, routing_map, capacity, probs):
    """[E*C, H], by `masked_select` on the map that is left after dropping the latest, or the least `probs`."""
    if probs is not None:
        order = probs.masked_fill(~routing_map, -torch.inf).T.argsort(descending=True, stable=True)
        is_kept = torch.zeros_like(routing_map).T.scatter(1, order[:, :capacity], True) & routing_map.T
        place = is_kept.cumsum(1) - 1
    else:
        place = routing_map.T.cumsum(1) - 1
        is_kept = routing_map.T & (place < capacity)
    experts, count = is_kept.shape
    owners = torch.arange(count).expand(experts, -1).masked_select(is_kept)
    targets = (place + capacity * torch.arange(experts)[:, None]).masked_select(is_kept)
    return tokens.new_zeros(experts * capacity, tokens.shape[1]).index_copy_(0, targets, tokens.index_select(0, owners))


def sequence_loss(logits, ids):
    sequences, _, experts = logits.shape
    scores, flat = wide(logits).softmax(-1).mean(1), ids.flatten(1).long()
    load = scores.new_zeros(sequences, experts).scatter_add_(1, flat, scores.new_ones(flat.shape))
    return (scores * load).sum(1).mean() * (experts / flat.shape[1])


def softmax_v2(x, k):
    best, ids = x.topk(k)
    return wide(best).softmax(-1).to(x.dtype), ids.int()


def init_routing_v2(x, ids, experts, quantizes):
    order = ids.flatten().argsort(stable=True)
    rows, row_scale = x.index_select(0, order // ids.shape[1]), None
    if quantizes:
        rows = rows.float()
        row_scale = rows.abs().amax(1) / 127
        rows = (rows / row_scale[:, None]).round().to(torch.int8)
    return rows, formulations.invert(order), torch.bincount(ids.flatten(), minlength=experts), row_scale


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def clipped_swiglu(x):
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def grouped_matmul(x, weight, sizes):
    return torch.cat([run @ matrix for run, matrix in zip(x.split(sizes.tolist()), weight, strict=True)])


def grouped_outer(x, weight, sizes):
    sizes = sizes.tolist()
    return torch.stack([left @ right for left, right in zip(x.split(sizes, 1), weight.split(sizes), strict=True)])


def permute_by_map(tokens, routing_map, probs, size, pads):
    by_expert = routing_map.T.contiguous()
    if pads:
        owners = by_expert.to(torch.int8).argsort(descending=True, stable=True)[:, : size // len(by_expert)]
        return tokens.index_select(0, owners.flatten()), probs.T.gather(1, owners).flatten(), owners.flatten()
    owners = torch.arange(len(tokens)).expand_as(by_expert).masked_select(by_expert)
    return tokens.index_select(0, owners), probs.T.masked_select(by_expert), owners.argsort(stable=True)


def unpermute_by_map(rows, index, routing_map, probs, pads):
    count, experts = probs.shape
    if not pads:
        return formulations.embedding_bag(rows, index.view(count, -1), probs.masked_select(routing_map).view(count, -1))
    shares = probs.T.gather(1, index.view(experts, -1).long()).reshape(-1, 1)
    terms = wide(rows) * shares
    return terms.new_zeros(count, rows.shape[1]).index_add_(0, index, terms).to(rows.dtype)
