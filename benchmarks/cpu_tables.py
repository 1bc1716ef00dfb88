"""The command that times rows of cases on the CPU, and publishes their tables."""

from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from grids import grid_within
from moeroute.bench import OURS, Report
from moeroute.bench.results import describe_machine
from publishing import RESULTS, publish

MOST_ROW_BYTES = 2**30

grid = partial(grid_within, MOST_ROW_BYTES)


def median_result(results):
    return sorted(results, key=lambda result: result.ratio() or 1 / result.seconds[OURS])[(len(results) - 1) // 2]


def run_command(page, every_row, measure_row, missing_peers):
    """`measure_row(row, seconds, compiled)` gives a row's results."""
    names = ", ".join(every_row)

    def main(
        rows: Annotated[list[str] | None, typer.Argument(help=f"Any of {names}. All by default.")] = None,
        compiled: Annotated[bool, typer.Option(help="Add the peers under torch.compile, if there are any.")] = True,
        seconds: Annotated[float, typer.Option(min=0, help="Least time for each case.")] = 0.4,
        runs: Annotated[int, typer.Option(min=1, help="Whole runs. A case reports the one with its median ratio.")] = 1,
        output: Annotated[Path, typer.Option(help="Gets .json, .md and .png.")] = RESULTS / page,
    ):
        if unknown := set(rows or ()) - set(every_row):
            raise typer.BadParameter(f"no row is called {', '.join(unknown)}; there are {names}")
        chosen = [every_row[name] for name in rows or every_row]
        every_run = [[measure_row(row, seconds, compiled) for row in chosen] for _ in range(runs)]
        typical = [[*map(median_result, zip(*results, strict=True))] for results in zip(*every_run, strict=True)]
        missing = {peer.name: "not available" for peer in missing_peers}
        machine = describe_machine(torch.device("cpu")) | missing | {"runs": runs}
        publish(Report(machine, list(zip(chosen, typical, strict=True))), output)

    typer.run(main)
