"""The goals that the project holds its benchmarks to, and the files in results/ that say whether they are met."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moeroute.bench import COPY, Report, Row
from moeroute.bench.report import Sheet, case_sheets, machine_line, show, summary_sheet, to_json
from moeroute.bench.results import Summary, summarise

RESULTS = Path("benchmarks/results")


class Goal(NamedTuple):
    """The least geometric mean and the least single ratio, against the contenders whose names start with `against`."""

    mean: float | None = None
    worst: float | None = None
    against: str = ""

    def cells(self, summary: Summary) -> dict[str, str]:
        if self.mean is None and self.worst is None:
            return {"Goal": "", "Met": ""}
        met = summary.mean >= (self.mean or 0) and summary.worst >= (self.worst or 0)
        limits = " / ".join(f"{limit:g}x" if limit else "-" for limit in (self.mean, self.worst))
        return {"Goal": limits, "Met": "yes" if met else "no"}


@dataclass(frozen=True)
class GoalRow(Row):
    goals: Sequence[Goal] = (Goal(),)


def publish(report: Report, stem: Path) -> None:
    """Show a report on `GoalRow`s, and write it beside `stem` as .json, .md and .png."""
    rated = list(_rate(report))
    summaries = [summary for summary, _ in rated]
    overview = summary_sheet(summaries)
    lines = [line | goal.cells(summary) for line, (summary, goal) in zip(overview.lines, rated, strict=True)]
    overview, details = overview._replace(lines=lines), list(case_sheets(report))
    show([*details, overview], report.machine)

    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.json").write_text(to_json(report))
    tables = [_markdown(sheet) for sheet in (overview, *details) if sheet.lines]
    Path(f"{stem}.md").write_text("\n".join([machine_line(report.machine) + "\n", *tables]))
    from moeroute.bench.chart import draw  # matplotlib is optional, and the timings are safe by now.

    draw([summary for summary in summaries if summary.against != COPY], report.machine, Path(f"{stem}.png"))


def store(page: str, sheet: Sheet, machine: dict[str, object]) -> None:
    """Put `sheet`, with this program's command line, in a page of results/. It replaces any of the same title."""
    path, command = RESULTS / f"{page}.md", shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])
    path.parent.mkdir(parents=True, exist_ok=True)
    found = re.findall(r"^## (?:(?!^## ).)*", path.read_text() if path.exists() else "", re.MULTILINE | re.DOTALL)
    found.append(f"{_markdown(sheet)}\n`{command}` on {machine_line(machine)}")
    sections = {section.partition("\n")[0]: section.rstrip() + "\n" for section in found}
    path.write_text("\n".join(sections.values()))


def _rate(report: Report) -> Iterator[tuple[Summary, Goal]]:
    for row, results in report.rows:
        for goal in row.goals:
            for summary in summarise(row.title, results, goal.against):
                yield summary, goal


def _markdown(sheet: Sheet) -> str:
    rule = ["--:" if sheet.is_numeric(heading) else "---" for heading in sheet.headings]
    cells = [[line[heading].replace("|", r"\|") for heading in sheet.headings] for line in sheet.lines]
    return f"## {sheet.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (sheet.headings, rule, *cells))
