"""Measurements, their summaries, and the machine that gave them."""

import importlib.metadata
import os
import platform
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moeroute.bench.cases import Case
from moeroute.runtime.loading import import_module

OURS = "moeroute"
COPY = "copy"
"""A plain copy that moves as many bytes as the work. It is timed with the peers, but is not one."""

_REQUIRED = ("moeroute", "torch", "numba")
_OPTIONAL = ("triton", "transformers", "zentorch")
_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA")


class Result(NamedTuple):
    case: Case
    mode: str
    """"calls", or "graph" for CUDA graph replay."""
    threads: int
    seconds: dict[str, float]
    """The median per call of each contender."""
    moved_bytes: int | None
    left_out: dict[str, str]
    """Peers that were not timed, and why."""

    def rival(self, against: str = "") -> str | None:
        """The fastest contender whose name starts with `against`; by default the fastest peer."""
        names = [name for name in self.seconds if name != OURS and name.startswith(against)]
        return min((n for n in names if n != COPY or against == COPY), key=self.seconds.__getitem__, default=None)

    def ratio(self, against: str = "") -> float | None:
        """How many times as fast moeroute is."""
        rival = self.rival(against)
        return None if rival is None else self.seconds[rival] / self.seconds[OURS]


@dataclass(frozen=True)
class Row:
    """Cases that are summarised together."""

    title: str
    cases: Sequence[Case]


class Summary(NamedTuple):
    title: str
    mode: str
    against: str
    """As for `Result.rival`."""
    ratios: list[float]
    worst_case: Case

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def worst(self) -> float:
        return min(self.ratios)


def summarise(title: str, results: Sequence[Result], against: str = "") -> Iterator[Summary]:
    """One summary for each mode in which the rival was timed."""
    for mode in dict.fromkeys(result.mode for result in results):
        if rated := [(ratio, r.case) for r in results if r.mode == mode and (ratio := r.ratio(against))]:
            worst_case = min(rated, key=lambda pair: pair[0])[1]
            yield Summary(title, mode, against, [ratio for ratio, _ in rated], worst_case)


class Report(NamedTuple):
    machine: dict[str, Any]
    rows: list[tuple[Row, list[Result]]]

    def summaries(self) -> list[Summary]:
        """Each row against its fastest peers."""
        return [summary for row, results in self.rows for summary in summarise(row.title, results)]


def describe_machine(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {import_module('llvmlite.binding').get_host_cpu_name()}"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _REQUIRED},
        **{name: importlib.metadata.version(name) for name in _OPTIONAL if name in sys.modules},
        **{name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }
