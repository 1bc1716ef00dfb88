"""`moeroute demo`."""

import itertools
from collections.abc import Iterator, Sequence

import torch
import typer
from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor
from torch.nn.functional import silu

import moeroute
from moeroute.bench import MODELS, OURS, Batch, Case, Result, Row, pytorch_peers, run
from moeroute.bench.report import duration, machine_line, times
from moeroute.cli.options import Device
from moeroute.verify import accuracy, formulas

_MODEL = MODELS["granite"]
_TOKENS = 1024
_RANK_COLOURS = ["cyan", "magenta", "yellow", "green"]
_LOCAL = _MODEL.experts // len(_RANK_COLOURS)
_STEPS = {
    "Gate": Case("cann_gate", _MODEL, _TOKENS),
    "Plan + permute": Case("permute", _MODEL, _TOKENS),
    "Unpermute": Case("unpermute", _MODEL, _TOKENS),
    "Experts, T = 64": Case("experts", _MODEL, 64),  # On some processors PyTorch would take seconds over them all.
}
_CHART_LINES = 6


def demo(device: Device = "cpu") -> None:
    """Route one batch as four expert-parallel ranks, check the sum against float64, and time each step."""
    console = Console(highlight=False)
    batch = Batch(Case("experts", _MODEL, _TOKENS), torch.device(device), 0, {})
    console.print(f"[bold]One MoE layer the size of Granite 1B-A400M's[/], in bfloat16 on {device}")
    console.print(f"{_TOKENS} tokens of width {_MODEL.hidden}, each to {_MODEL.k} of {_MODEL.experts} experts\n")

    with console.status("Routing. The first run compiles the kernels."):
        probs, ids, _ = moeroute.moe_gating_top_k_softmax(batch.logits, k=_MODEL.k)
        load = moeroute.expert_load(ids, _MODEL.experts).tolist()
        edges = [0, *itertools.accumulate(load)][::_LOCAL]
        ranges = list(itertools.pairwise(edges))
        parts = [_run_rank(batch, probs, ids, load, rank, bounds) for rank, bounds in enumerate(ranges)]
        exact_probs, exact_ids = formulas.gate(batch.logits, _MODEL.k)
        exact = formulas.apply_experts(batch.tokens, exact_ids, exact_probs, *batch.projections)
    console.print(f"[bold]Tokens per expert[/], {min(load)} to {max(load)}", *_load_chart(load, ranges), sep="\n")

    console.print("\n[bold]The ranks' outputs add up to the float64 result[/]")
    for count in range(1, len(parts) + 1):
        verdict = accuracy.judge_by_row(torch.stack(parts[:count]).sum(0), exact)
        ranks = "rank " + " + ".join(f"[{colour}]{rank}[/]" for rank, colour in enumerate(_RANK_COLOURS[:count]))
        console.print(f"{ranks}{'    ' * (len(parts) - count)}   mean error {verdict.mere:.4f}")
    outcome = "[bold green]Passes[/]" if verdict.passed else "[bold red]Fails[/]"
    console.print(f"{outcome} the accuracy standard, whose limit for bfloat16 is {verdict.threshold:.4f}.\n")
    if not verdict.passed:
        raise typer.Exit(1)

    steps = [Row(title, [case]) for title, case in _STEPS.items()]
    report = run(steps, pytorch_peers(), device, seconds=0.3)
    console.print("[bold]Time per step[/], beside the fastest eager PyTorch formulation")
    console.print(_timing_chart({row.title: results[-1] for row, results in report.rows}))
    console.print(Text("\n" + machine_line(report.machine), "dim"))


def _run_rank(batch: Batch, probs: Tensor, ids: Tensor, load: list[int], rank: int, bounds: tuple[int, int]) -> Tensor:
    """What one rank does: take its range of the sorted rows, run its experts, and sum its share of the output."""
    local = slice(rank * _LOCAL, (rank + 1) * _LOCAL)
    gate_up_proj, down_proj = (weights[local] for weights in batch.projections)
    rows, positions = moeroute.moe_token_permute_with_ep(batch.tokens, ids, bounds)
    offsets = torch.tensor(load[local], device=rows.device).cumsum(0)
    gates, values = moeroute.grouped_linear(rows, gate_up_proj, offsets).chunk(2, -1)
    rows = moeroute.grouped_linear(silu(gates) * values, down_proj, offsets)
    return moeroute.moe_token_unpermute_with_ep(rows, positions, probs, _MODEL.k, bounds)


def _load_chart(load: Sequence[int], ranges: Sequence[tuple[int, int]]) -> Iterator[Text]:
    """Each rank's experts as columns of blocks, above its range of rows."""
    eighths = [round(8 * _CHART_LINES * count / max(load)) for count in load]
    groups = [eighths[first : first + _LOCAL] for first in range(0, len(load), _LOCAL)]
    lines = [
        ["".join(" ▁▂▃▄▅▆▇█"[min(max(height - 8 * line, 0), 8)] + " " for height in group) for group in groups]
        for line in reversed(range(_CHART_LINES))
    ]
    lines += [[f"rank {rank}" for rank in range(len(ranges))], [f"rows {start}-{end - 1}" for start, end in ranges]]
    for cells in lines:
        yield Text.assemble(*((cell.ljust(2 * _LOCAL + 3), c) for cell, c in zip(cells, _RANK_COLOURS, strict=True)))


def _timing_chart(steps: dict[str, Result]) -> Table:
    table = Table.grid("step", "who", "bar", "time", "ratio", padding=(0, 2))
    table.columns[3].justify = table.columns[4].justify = "right"
    for title, result in steps.items():
        ours, theirs = result.seconds[OURS], result.seconds[result.rival() or OURS]
        ours_bar, their_bar = (
            Bar(max(ours, theirs), 0, seconds, width=32, color=colour)
            for seconds, colour in ((ours, "green"), (theirs, "bright_black"))
        )
        table.add_row(title, "moeroute", ours_bar, duration(ours), Text(times(result.ratio()), "bold"))
        table.add_row("", "PyTorch", their_bar, duration(theirs), "")
    return table
