"""The PyTorch formulations as peers of each workload."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeroute.bench import formulations as pytorch
from moeroute.bench.cases import Batch
from moeroute.bench.workloads import Call, Peer, cann_gate_arguments, experts_call, ranged_arguments

Formulation = Callable[..., Any]
_SORT_FROM_K = 17
_SOFTMAX = (pytorch.softmax_topk, pytorch.topk_softmax, pytorch.softmax_sort)
_BIASED = (pytorch.biased_topk,)
_GROUPED = (pytorch.masked_groups, pytorch.gathered_groups)


def _gate(formulation: Formulation, batch: Batch) -> Call | None:
    groups = batch.model.groups
    if formulation not in (_SOFTMAX if groups is None else _BIASED if groups.keep == groups.count else _GROUPED):
        return None
    if formulation is pytorch.softmax_sort and batch.model.k < _SORT_FROM_K:
        return None
    return partial(formulation, batch.logits, batch.model.k, **batch.options)


def _select_into(batch: Batch) -> Call:
    sources = batch.plan.row_to_slot.long() // batch.model.k
    return partial(torch.index_select, batch.tokens, 0, sources, out=batch.out(sources.shape[0]))


def _weights(batch: Batch) -> Tensor:
    """In the type that PyTorch wants, as its own gate could have given them."""
    return batch.weights.to(batch.case.dtype)


def _unpermute(formulation: Formulation, batch: Batch) -> Call:
    return partial(formulation, batch.rows, batch.plan.slot_to_row.long(), _weights(batch))


def _ranged(formulation: Formulation, batch: Batch, **options: Formulation) -> Call:
    rows, index, _, k, bounds = ranged_arguments(batch)
    return partial(formulation, rows, index, _weights(batch), k, bounds, **options)


def best_gate(batch: Batch) -> Formulation:
    if batch.model.groups is not None:
        return pytorch.gathered_groups
    return pytorch.topk_softmax if batch.model.renormalize else pytorch.softmax_topk


def _path(combine: Formulation, batch: Batch) -> Call:
    return partial(pytorch.path, batch.logits, batch.tokens, batch.model.k, batch.options, best_gate(batch), combine)


def _path_with_own_backward(batch: Batch) -> Call | None:
    arguments = batch.logits, batch.tokens, batch.model.k, batch.options, best_gate(batch)
    return partial(pytorch.path_with_own_backward, *arguments) if batch.case.backward else None


_CANN_GATES = ["cann_gate", "cann_gate_finished", "cann_gate_3d"]
_UNPERMUTES = ["unpermute", "unpermute_out"]
_EAGER_OR_COMPILED = [
    Peer("softmax+topk", ["gate"], partial(_gate, pytorch.softmax_topk)),
    Peer("topk+softmax", ["gate"], partial(_gate, pytorch.topk_softmax)),
    Peer("biased topk", ["gate"], partial(_gate, pytorch.biased_topk)),
    Peer("masked groups", ["gate"], partial(_gate, pytorch.masked_groups)),
    Peer("gathered groups", ["gate"], partial(_gate, pytorch.gathered_groups)),
    Peer("own backward", ["path"], _path_with_own_backward),
    Peer("softmax+topk", _CANN_GATES, lambda b: partial(pytorch.cann_gate, *cann_gate_arguments(b))),
]
_EAGER = [
    Peer("softmax+sort", ["gate"], partial(_gate, pytorch.softmax_sort)),
    Peer("argsort+select", ["permute"], lambda b: partial(pytorch.sort_and_select, b.tokens, b.ids, b.model.experts)),
    Peer("index_select", ["permute_out"], _select_into),
    Peer("embedding_bag", _UNPERMUTES, partial(_unpermute, pytorch.embedding_bag)),
    Peer("gather+bmm", _UNPERMUTES, partial(_unpermute, pytorch.gather_bmm)),
    Peer("embedding_bag", ["unpermute_eighth"], partial(_ranged, pytorch.ranged_embedding_bag)),
    Peer("masked bag", ["unpermute_eighth"], partial(_ranged, pytorch.ranged, combine=pytorch.embedding_bag)),
    Peer("embedding_bag", ["path"], partial(_path, pytorch.embedding_bag)),
    Peer("gather+bmm", ["path"], partial(_path, pytorch.gather_bmm)),
    Peer("grouped_mm", ["experts"], lambda b: experts_call(pytorch.grouped_experts, b, b.floating_projections)),
    Peer("expert loop", ["experts"], lambda b: experts_call(pytorch.looped_experts, b, b.floating_projections)),
]
_COMPILED = [
    Peer("gather+sum", _UNPERMUTES, partial(_unpermute, pytorch.gather_sum)),
    Peer("gather+sum", ["unpermute_eighth"], partial(_ranged, pytorch.ranged, combine=pytorch.gather_sum)),
    Peer("gather+sum", ["path"], partial(_path, pytorch.gather_sum)),
]


def pytorch_peers(compiled: bool = False) -> list[Peer]:
    """With `compiled`, also those under torch.compile, which takes some seconds for each."""
    extra = [peer._replace(name=f"compiled {peer.name}", compiled=True) for peer in _EAGER_OR_COMPILED + _COMPILED]
    return _EAGER_OR_COMPILED + _EAGER + (extra if compiled else [])
