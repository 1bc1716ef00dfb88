"""Figures that are each the median of several whole runs, in processes of their own."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import typer

from moeroute.bench.report import Sheet, show
from moeroute.bench.results import describe_machine
from publishing import store

Runs = Annotated[int, typer.Option(min=1, help="Whole runs. Each figure is its median over them.")]


def in_a_fresh_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def publish_medians(page, title, measure, runs, device="cpu"):
    """`measure()` gives figures by line and then by heading. A ratio among them is the median of the runs' ratios."""
    every_run = [in_a_fresh_process(measure) for _ in range(runs)]
    headings = dict.fromkeys(heading for figures in every_run[0].values() for heading in figures)

    def cell(line, heading):
        if heading not in every_run[0][line]:
            return ""
        median = statistics.median(run[line][heading] for run in every_run)
        return f"{median:,.0f}" if median >= 1000 else f"{median:#.3g}".rstrip(".")

    sheet = Sheet(title, [{"": line} | {heading: cell(line, heading) for heading in headings} for line in every_run[0]])
    machine = describe_machine(torch.device(device)) | {"runs": runs}
    show([sheet], machine)
    store(page, sheet, machine)
