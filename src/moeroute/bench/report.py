"""A report as terminal tables and JSON."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moeroute.bench.cases import dtype_name
from moeroute.bench.results import COPY, OURS, Report, Result, Summary

SHORT_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class Sheet(NamedTuple):
    """A table of text, given as one mapping from heading to cell per line. Empty columns are not shown."""

    title: str
    lines: Sequence[dict[str, str]]

    @property
    def headings(self) -> list[str]:
        return [heading for heading in self.lines[0] if any(line[heading] for line in self.lines)]

    def is_numeric(self, heading: str) -> bool:
        return all(line[heading][0].isdigit() for line in self.lines if line[heading])

    def __rich__(self) -> Table:
        table = Table(title=Text(self.title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        table.show_edge, table.collapse_padding = False, True
        for heading in self.headings:
            numeric = self.is_numeric(heading)
            table.add_column(heading, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
        for line in self.lines:
            table.add_row(*(Text(line[heading]) for heading in self.headings))
        return table


def duration(seconds: float) -> str:
    factor, unit = (1e6, "us") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * factor:.3g} {unit}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def result_line(result: Result) -> dict[str, str]:
    rival, share, ours = result.rival(), result.ratio(COPY), result.seconds[OURS]
    return {
        "Model": result.case.model.name,
        "T": str(result.case.tokens),
        "Type": result.case.format or SHORT_TYPES[result.case.dtype],
        "Ours": duration(ours),
        "Peer": "" if rival is None else duration(result.seconds[rival]),
        "Ratio": times(result.ratio()),
        "GB/s": "" if result.moved_bytes is None else f"{result.moved_bytes / ours / 1e9:.0f}",
        "Copy": "" if share is None else f"{share:.0%}",
        "Fastest peer": rival or "",
    }


def titled(title: str, mode: str) -> str:
    return title if mode == "calls" else f"{title} (graph replay)"


def _summary_line(summary: Summary) -> dict[str, str]:
    case = summary.worst_case
    return {
        "Work": titled(summary.title, summary.mode),
        "Against": summary.against or "fastest",
        "Mean": times(summary.mean),
        "Worst": times(summary.worst),
        "Worst case": f"{case.model.name} T={case.tokens} {case.format or SHORT_TYPES[case.dtype]}",
    }


def summary_sheet(summaries: Sequence[Summary]) -> Sheet:
    return Sheet("Speed-up: geometric mean and worst", [*map(_summary_line, summaries)])


def case_sheets(report: Report) -> Iterator[Sheet]:
    """Every timing, and then the peers that were left out."""
    for row, results in report.rows:
        mixed = len({case.work for case in row.cases}) > 1
        for mode, work in dict.fromkeys((result.mode, result.case.work) for result in results):
            lines = [result_line(result) for result in results if (result.mode, result.case.work) == (mode, work)]
            yield Sheet(titled(f"{row.title}: {work}" if mixed else row.title, mode), lines)
    reasons = {pair: r.case for _, results in report.rows for r in reversed(results) for pair in r.left_out.items()}
    if reasons:
        yield Sheet("Peers left out", [{"Name": n, "Reason": why, "As in": str(c)} for (n, why), c in reasons.items()])


def machine_line(machine: dict[str, Any]) -> str:
    return ", ".join(str(value) if key == "device" else f"{key} {value}" for key, value in machine.items())


def show(sheets: Sequence[Sheet], machine: dict[str, Any]) -> None:
    console = Console()
    for sheet in sheets:
        if sheet.lines:
            console.print(sheet, "")
    console.print(Text(machine_line(machine), "dim"))


def to_json(report: Report) -> str:
    def record(result: Result) -> dict[str, Any]:
        case = result.case._asdict() | {"model": result.case.model._asdict(), "dtype": dtype_name(result.case.dtype)}
        return result._asdict() | {"case": case, "fastest_peer": result.rival(), "ratio": result.ratio()}

    summaries = [{"title": s.title, "mode": s.mode, "mean": s.mean, "worst": s.worst} for s in report.summaries()]
    rows = [{"title": row.title, "results": [record(result) for result in results]} for row, results in report.rows]
    return json.dumps({"machine": report.machine, "summaries": summaries, "rows": rows}, indent=1) + "\n"
