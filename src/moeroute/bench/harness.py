"""Check each contender, then time those that are right."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from torch import Tensor

from moeroute.bench import timing, transforms
from moeroute.bench.cases import Batch, Case
from moeroute.bench.results import COPY, OURS, Report, Result, Row, describe_machine
from moeroute.bench.workloads import WORKLOADS, Call, Peer, Workload, sample

_PEER_TOLERANCE = 0.05  # Peers may round every step to bfloat16.
_GPU_BATCH_BYTES = 2**29
_COLD_BYTES = 2**29  # More than a CPU's caches hold.
_GRAPHS_PER_FUNCTION = 64


class CheckError(RuntimeError):
    """moeroute's result was wrong, so it was not timed."""


def run(rows: Sequence[Row], peers: Sequence[Peer], device: torch.device | str, seconds: float = 0.5) -> Report:
    """Measure every case of `rows`, with a progress bar."""
    device = torch.device(device)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    measured = []
    # Redrawing from a thread would disturb the timings.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=sum(len(row.cases) for row in rows))
        for row in rows:
            results = []
            for case in row.cases:
                progress.update(task, description=str(case), refresh=True)
                results += measure(case, peers, device, seconds)
                progress.advance(task)
            measured.append((row, results))
    return Report(describe_machine(device), measured)


def measure(
    case: Case,
    peers: Sequence[Peer],
    device: torch.device,
    seconds: float,
    workloads: Mapping[str, Workload] = WORKLOADS,
) -> list[Result]:
    """The result for plain calls and, on CUDA, a second for graph replay. Each is timed for at least `seconds`."""
    workload = workloads[case.work]
    batches = _batches(case, workload, device)
    verdict = workload.judge(batches[0], workload.prepare(batches[0])())
    if not verdict.passed:
        raise CheckError(f"{case} misses the accuracy standard: {verdict}")
    with torch.compiler.config.patch(recompile_limit=_GRAPHS_PER_FUNCTION):  # type: ignore[attr-defined]
        ours = _calls(workload.prepare, case.compiled, batches)
        expected = _fingerprint(workload, batches[0], ours[0])
        theirs, left_out = _agreeing_peers(workload, [p for p in peers if case.work in p.works], batches, expected)
        contenders = {OURS: ours} | theirs
        moved = None
        if workload.moved_rows is not None and not case.backward:
            moved = workload.moved_rows(batches[0]) * case.model.hidden * case.dtype.itemsize
            contenders[COPY] = _copies(batches, moved, workload.reads_weights)
        modes = {"calls": {name: timing.plain_sampler(calls, device) for name, calls in contenders.items()}}
        if not _agree(_fingerprint(workload, batches[0], ours[0]), expected):
            raise CheckError(f"{case} gives another result once warm, or a peer has changed its inputs")
        if device.type == "cuda":
            graphs = {name: timing.graph_sampler(calls, device) for name, calls in contenders.items()}
            if graphs[OURS] is not None:
                modes["graph"] = {name: sampler for name, sampler in graphs.items() if sampler is not None}
        return [
            Result(
                case,
                mode,
                torch.get_num_threads(),
                timing.medians(samplers, seconds),
                moved,
                left_out | {name: "cannot be captured in a graph" for name in contenders if name not in samplers},
            )
            for mode, samplers in modes.items()
        ]


def _batches(case: Case, workload: Workload, device: torch.device) -> list[Batch]:
    """On a CPU the batches share activations, which a model would just have written. On a GPU each has its own."""
    most = workload.calls_per_pass
    if device.type == "cuda":
        count = _GPU_BATCH_BYTES // (case.row_bytes + case.tokens * case.model.experts * case.dtype.itemsize)
        return [Batch(case, device, seed, {}) for seed in range(max(2, min(most, count)))]
    activations: dict[Any, Tensor] = {}
    return [Batch(case, device, seed, activations) for seed in range(max(2, min(most, most**2 // (4 * case.tokens))))]


def _agreeing_peers(
    workload: Workload, peers: Sequence[Peer], batches: Sequence[Batch], expected: Tensor
) -> tuple[dict[str, list[Call]], dict[str, str]]:
    """The calls of each peer that gives moeroute's result and gradients, and the reason that each other is left out."""
    batch, case = batches[0], batches[0].case
    contenders, left_out, dissenters = {}, {}, []
    for peer in peers:
        try:
            calls = _calls(peer.prepare, peer.compiled, batches)
            found = _fingerprint(workload, batch, calls[0]) if calls else None
        except Exception as error:  # Any library may refuse a shape or a type, in any way.
            left_out[peer.name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        if found is None:
            continue
        if _agree(found, expected):
            contenders[peer.name] = calls
        else:
            dissenters.append(peer.name)
    if dissenters and not contenders and (case.backward or case.compiled):
        raise CheckError(f"{case} agrees with none of {', '.join(dissenters)}")
    return contenders, left_out | dict.fromkeys(dissenters, "gives a different result")


def _calls(prepare: Callable[[Batch], Call | None], compiled: bool, batches: Sequence[Batch]) -> list[Call]:
    calls = []
    for batch in batches:
        call = prepare(batch)
        if call is None:
            return []
        call = transforms.compiled(call, batch) if compiled else call
        calls.append(transforms.with_backward(call, batch) if batch.case.backward else call)
    return calls


def _fingerprint(workload: Workload, batch: Batch, call: Call) -> Tensor:
    """Some rows of the result and of each gradient. Rows of experts are sorted: a peer may break ties in any way."""
    result = call()
    parts = [workload.essence(batch, transforms.first(result)), *(result[1:] if batch.case.backward else ())]
    samples = [sample(torch.atleast_2d(part).flatten(0, -2)).double() for part in parts]
    widths = (batch.model.experts, batch.model.k)
    return torch.cat([(rows.sort().values if rows.shape[1] in widths else rows).flatten() for rows in samples])


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _PEER_TOLERANCE * expected.norm())


def _copies(batches: Sequence[Batch], moved_bytes: int, is_cold: bool) -> list[Call]:
    """On a CPU, where batches share their memory, a cold copy takes the next piece of a large buffer each time."""
    pieces = 1 + _COLD_BYTES // max(moved_bytes, 2**16) if is_cold and batches[0].device.type == "cpu" else 1
    turns, shape = itertools.cycle(range(pieces)), (pieces, moved_bytes // 8 + 1)

    def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Tensor:
        return targets[turn := next(turns)].copy_(sources[turn])

    def pieces_of(batch: Batch, role: str) -> Sequence[Tensor]:
        return batch.activation(role, *shape, dtype=torch.float32).unbind()

    return [partial(copy, pieces_of(batch, "to"), pieces_of(batch, "from")) for batch in batches]
