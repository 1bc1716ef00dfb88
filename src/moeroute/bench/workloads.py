"""Each kind of work: moeroute's public call, and how its result is checked."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moeroute
from moeroute.bench.cases import Batch
from moeroute.verify import accuracy, formulas
from moeroute.verify.accuracy import Verdict

CHECKED_ROWS = 256

Call = partial[Any]
"""Gives the workload's result, alone or first in a tuple. Its floating positional arguments get gradients."""


class Peer(NamedTuple):
    name: str
    works: Collection[str]
    prepare: Callable[[Batch], Call | None]
    """None where the peer does not serve the case."""
    compiled: bool = False


class Workload(NamedTuple):
    prepare: Callable[[Batch], Call]
    judge: Callable[[Batch, Any], Verdict]
    moved_rows: Callable[[Batch], int] | None = None
    """Rows read plus rows written, for work that memory bounds."""
    essence: Callable[[Batch, Tensor], Tensor] = lambda batch, result: result
    """The part of a result on which a peer must agree."""
    calls_per_pass: int = 32
    """How many differently routed batches the smallest cases take in turn."""
    reads_weights: bool = False
    """What it moves comes from memory, never from the caches, so the copy's must too."""


def sample(tensor: Tensor, most: int = CHECKED_ROWS) -> Tensor:
    """Evenly spaced rows, the first and the last among them. Checking them all would take longer than timing."""
    count = tensor.shape[0]
    return tensor[torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).long().to(tensor.device)]


def judge_gate(batch: Batch, result: Any) -> Verdict:
    return accuracy.judge_gate([sample(x) for x in result[:2]], sample(batch.logits), batch.model.k, **batch.options)


def cann_gate_arguments(batch: Batch) -> tuple[Tensor, Tensor | None, int]:
    work, logits = batch.case.work, batch.logits
    x = logits.unflatten(0, (4, -1)) if work == "cann_gate_3d" else logits
    return x, batch.finished if work == "cann_gate_finished" else None, batch.model.k


def _judge_cann_gate(batch: Batch, result: Any) -> Verdict:
    x, finished, k = cann_gate_arguments(batch)
    weights, ids = formulas.gate(sample(batch.logits), k)
    if finished is not None:
        ids[sample(finished)] = x.shape[-1]
    y, expert_idx, _ = (sample(part.flatten(0, -2)) for part in result)
    return accuracy.judge(y, weights)._replace(mismatches=accuracy.judge_equal((expert_idx, ids)).mismatches)


def _plan_and_permute(tokens: Tensor, ids: Tensor, experts: int) -> Tensor:
    return moeroute.permute(tokens, moeroute.make_plan(ids, experts))


def judge_permute(batch: Batch, rows: Tensor) -> Verdict:
    sources = batch.ids.flatten().argsort(stable=True) // batch.model.k
    return accuracy.judge_equal((sample(rows), batch.tokens[sample(sources)]))


def _sums_by_expert(batch: Batch, rows: Tensor) -> Tensor:
    """A peer may order each expert's rows as it likes."""
    columns = rows[:, :8].double()
    totals = columns.new_zeros(batch.model.experts, columns.shape[1])
    return totals.index_add(0, batch.ids.flatten().sort().values, columns)


def ranged_arguments(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int, tuple[int, int]]:
    start, end = batch.eighth
    return batch.rows[start:end], batch.plan.slot_to_row.flatten(), batch.weights, batch.model.k, (start, end)


def judge_unpermute(batch: Batch, result: Tensor, bounds: tuple[int, int] | None = None) -> Verdict:
    index = batch.plan.slot_to_row
    start, end = bounds or (0, index.numel())
    rows, index = batch.rows[sample(index).flatten()], sample(index)
    places = torch.arange(index.numel(), device=index.device).view(index.shape)
    return accuracy.judge_unpermute(
        sample(result), rows, places.where((index >= start) & (index < end), -1), sample(batch.weights)
    )


def _path(logits: Tensor, tokens: Tensor, k: int, options: dict[str, Any]) -> Tensor:
    weights, _, plan = moeroute.route(logits, k, **options)
    return moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights)


def _judge_path(batch: Batch, result: Tensor) -> Verdict:
    weights, _ = formulas.gate(sample(batch.logits), batch.model.k, expert_ids=sample(batch.ids), **batch.options)
    exact = sample(batch.tokens) * weights.sum(1, keepdim=True)
    return accuracy.judge_by_row(sample(result), exact)


def experts_call(function: Callable[..., Tensor], batch: Batch, projections: tuple[Tensor, Tensor]) -> Call:
    """Quantised weights, and what stands in for them, go by keyword, so that they get no gradient."""
    routed = batch.tokens, batch.ids, batch.weights
    if batch.case.format is None:
        return partial(function, *routed, *projections)
    return partial(function, *routed, gate_up_proj=projections[0], down_proj=projections[1])


def judge_experts(batch: Batch, result: Tensor) -> Verdict:
    tokens, ids, weights, found = (sample(x, 2) for x in (batch.tokens, batch.ids, batch.weights, result))
    exact = formulas.apply_experts(tokens, ids, weights, *batch.projections)
    return accuracy.judge_quantized(found, exact) if batch.case.format else accuracy.judge_by_row(found, exact)


def _weights_as_rows(batch: Batch) -> int:
    """The weights of the experts in use, which are nearly all that few tokens move, in rows of the same bytes."""
    size = sum(weight.nbytes for weight in batch.projections) * batch.ids.unique().numel() // batch.model.experts
    return size // (batch.model.hidden * batch.case.dtype.itemsize)


def _tokens_and_rows(batch: Batch) -> int:
    return batch.case.tokens * (1 + batch.model.k)


_CANN_GATE = Workload(lambda b: partial(moeroute.moe_gating_top_k_softmax, *cann_gate_arguments(b)), _judge_cann_gate)
_EXPERTS = Workload(lambda b: experts_call(moeroute.apply_experts, b, b.projections), judge_experts, calls_per_pass=8)

WORKLOADS = {
    "gate": Workload(lambda b: partial(moeroute.gate, b.logits, b.model.k, **b.options), judge_gate),
    "cann_gate": _CANN_GATE,
    "cann_gate_finished": _CANN_GATE,
    "cann_gate_3d": _CANN_GATE,
    "permute": Workload(
        lambda b: partial(_plan_and_permute, b.tokens, b.ids, b.model.experts),
        judge_permute,
        _tokens_and_rows,
        _sums_by_expert,
    ),
    "permute_out": Workload(
        lambda b: partial(moeroute.permute, b.tokens, b.plan, out=b.out(b.ids.numel())),
        judge_permute,
        _tokens_and_rows,
        _sums_by_expert,
    ),
    "unpermute": Workload(
        lambda b: partial(moeroute.unpermute, b.rows, b.plan, b.weights), judge_unpermute, _tokens_and_rows
    ),
    "unpermute_out": Workload(
        lambda b: partial(moeroute.unpermute, b.rows, b.plan, b.weights, out=b.out(b.case.tokens)),
        judge_unpermute,
        _tokens_and_rows,
    ),
    "unpermute_eighth": Workload(
        lambda b: partial(moeroute.moe_token_unpermute_with_ep, *ranged_arguments(b)),
        lambda b, result: judge_unpermute(b, result, b.eighth),
        lambda b: b.case.tokens + b.eighth[1] - b.eighth[0],
    ),
    "path": Workload(lambda b: partial(_path, b.logits, b.tokens, b.model.k, b.options), _judge_path),
    "experts": _EXPERTS,
    "experts_reading": _EXPERTS._replace(moved_rows=_weights_as_rows, reads_weights=True),
}
"""By name. "permute" includes making the plan, and "path" is gate, plan, permute and unpermute.

"experts_reading" is the experts, set beside a copy that moves as many bytes as their weights.
"""
