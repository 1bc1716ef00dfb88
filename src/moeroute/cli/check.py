"""`moeroute check`."""

import torch
import typer
from rich.console import Console
from rich.progress import track

from moeroute.backends.selection import name_for, use_backend
from moeroute.bench import MODELS, WORKLOADS, Batch, Case, Model
from moeroute.bench.report import SHORT_TYPES, Sheet
from moeroute.bench.workloads import CHECKED_ROWS
from moeroute.cli.options import Device
from moeroute.ops.quantization import FORMATS
from moeroute.verify.accuracy import DTYPES

_TOKENS = CHECKED_ROWS - 5  # Odd, and few enough that every one is compared.
_ROWS = Model.unnamed(128, 8, 1001)
_CHECKS = {
    "CANN gate, finished": ("cann_gate_finished", Model.unnamed(64, 8), _TOKENS),
    "Gate, renormalised": ("gate", _ROWS, _TOKENS),
    "Gate, DeepSeek-V3": ("gate", MODELS["deepseek-v3"], _TOKENS),
    "Gate, k = 100": ("gate", Model.unnamed(999, 100, renormalize=False), _TOKENS),
    "Plan and permute": ("permute", _ROWS, _TOKENS // 8),
    "Unpermute": ("unpermute", _ROWS, _TOKENS),
    "CANN unpermute, one range": ("unpermute_eighth", _ROWS, _TOKENS),
    "Experts": ("experts", Model.unnamed(16, 8, 256, 128), 2),
}
_CASES = [(label, Case(*sizes, dtype)) for label, sizes in _CHECKS.items() for dtype in DTYPES.values()]
_CASES += [(f"Experts, {format}", Case(*_CHECKS["Experts"], format=format)) for format in FORMATS]


def check(device: Device = "cpu") -> None:
    """Hold this machine's back ends to the accuracy standard. Exits with 1 on a failure."""
    console, place = Console(), torch.device(device)
    names = list(dict.fromkeys(["reference", name_for(place)]))
    jobs = [(name, label, case) for name in names for label, case in _CASES]
    lines: dict[str, list[dict[str, str]]] = {name: [] for name in names}
    failures = 0
    for name, label, case in track(jobs, "Compiling and checking", console=Console(stderr=True), transient=True):
        batch = Batch(case, place, 0, {})
        workload = WORKLOADS[case.work]
        with use_backend(name):
            verdict = workload.judge(batch, workload.prepare(batch)())
        failures += not verdict.passed
        figures = zip(("MERE", "MARE", "t"), verdict, strict=False)
        exact = verdict.threshold == torch.inf
        outcome = "pass" if verdict.passed else f"FAIL ({verdict.mismatches} differ)" if verdict.mismatches else "FAIL"
        lines[name].append(
            {"Case": label, "Type": SHORT_TYPES[case.dtype]}
            | {heading: "exact" if exact else f"{figure:.1e}" for heading, figure in figures}
            | {"Result": outcome}
        )
    for name in names:
        console.print(Sheet(f"The {name} back end on {device}", lines[name]), "")
    console.print("Against float64, a case passes when MERE < t, MARE < 10t and its ids are right.", highlight=False)
    if failures:
        console.print(f"{failures} of {len(jobs)} cases failed.", style="bold red", highlight=False)
        raise typer.Exit(1)
    console.print(f"All {len(jobs)} cases passed.", style="bold green", highlight=False)
