"""`moeroute bench`."""

import enum
import importlib.util
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from moeroute.ascend.cann import MAX_GATE_K, MAX_WEIGHTED_K
from moeroute.bench import MODELS, Case, CheckError, Model, Row, pytorch_peers, run
from moeroute.bench.report import case_sheets, show, summary_sheet, to_json
from moeroute.bench.workloads import CHECKED_ROWS
from moeroute.cli.options import Device
from moeroute.ops.quantization import FORMATS
from moeroute.runtime.checks import MAX_EXPERTS, MAX_INDEX
from moeroute.verify.accuracy import DTYPES

_WORKS = {
    "gate": ("Gate", "gate"),
    "cann-gate": ("CANN gate", "cann_gate"),
    "permute": ("Plan + permute", "permute"),
    "unpermute": ("Unpermute", "unpermute"),
    "unpermute-eighth": ("Unpermute, one eighth", "unpermute_eighth"),
    "unpermute-out": ("Unpermute into out", "unpermute_out"),
    "path": ("Gate to unpermute", "path"),
    "training": ("Forward + backward", "path"),
    "experts": ("Experts", "experts"),
    "experts-training": ("Experts, forward + backward", "experts"),
}
_DEFAULT_WORKS = ["gate", "permute", "unpermute", "training"]
_DEFAULT_MODELS = ["granite", "qwen3", "deepseek-v3"]
_DEFAULT_TOKENS = [1, 64, 1024]

if TYPE_CHECKING:
    Work = str
    ModelName = str
    Dtype = str
    Format = str
else:
    Work, ModelName, Dtype, Format = (enum.StrEnum("Choice", [*names]) for names in (_WORKS, MODELS, DTYPES, FORMATS))


def _parse_shape(text: str) -> Model:
    parts = text.split(",")
    if len(parts) != 4 or not all(part.strip().isdecimal() and 0 < int(part) <= MAX_INDEX for part in parts):
        raise typer.BadParameter(f"must be four positive integers E,k,H,I, but was {text!r}", param_hint="--shape")
    experts, k, hidden, intermediate = sizes = [int(part) for part in parts]
    if not k <= experts <= MAX_EXPERTS:
        raise typer.BadParameter(f"must have k <= E <= {MAX_EXPERTS}, but was {text!r}", param_hint="--shape")
    return Model(",".join(map(str, sizes)), experts, k, hidden, intermediate)


def _check_number(value: float) -> float:
    if math.isnan(value):
        raise typer.BadParameter("must be a number")
    return value


def _check_output(path: Path | None) -> Path | None:
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"{path.parent} is not a directory that can be written")
    return path


def _check_chart(path: Path | None) -> Path | None:
    if path is not None and path.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"must end in .png, .svg or .pdf, but was {path.name!r}")
    if path is not None and importlib.util.find_spec("matplotlib") is None:
        raise typer.BadParameter("needs matplotlib: pip install matplotlib")
    return _check_output(path)


def _obstacle(case: Case, memory: float) -> str | None:
    most_k = {"cann_gate": MAX_GATE_K, "unpermute_eighth": MAX_WEIGHTED_K}.get(case.work, MAX_EXPERTS)
    if case.model.k > most_k:
        return f"CANN's operator takes k up to {most_k}"
    if case.tokens * case.model.k > MAX_INDEX:
        return "T*k must be below 2^31"
    # Logits in float32 with the peers' temporaries, and rows with their copies, gradients and float64 check.
    needed = 32 * case.tokens * case.model.experts
    if "gate" not in case.work:
        needed += (10 if case.backward else 5) * case.row_bytes + 16 * case._replace(
            tokens=min(case.tokens, CHECKED_ROWS)
        ).row_bytes
    if case.work == "experts":
        needed += (
            2 if case.format else 4 if case.backward else 1
        ) * case.expert_bytes + 4 * case.expert_bytes // case.model.experts
    return f"it needs about {needed / 2**30:.1f} GiB, and --memory is {memory:g}" if needed > memory * 2**30 else None


def bench(
    work: Annotated[
        list[Work] | None,
        Option(metavar="NAME", help=f"{', '.join(_WORKS)}.", show_default=", ".join(_DEFAULT_WORKS)),
    ] = None,
    model: Annotated[
        list[ModelName] | None,
        Option(metavar="NAME", help=f"{', '.join(MODELS)}.", show_default=", ".join(_DEFAULT_MODELS)),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="E,k,H,I", help="Your own experts, top k, hidden size and expert width.")
    ] = None,
    tokens: Annotated[
        list[int] | None, Option(metavar="T", min=1, show_default=", ".join(map(str, _DEFAULT_TOKENS)))
    ] = None,
    dtype: Annotated[
        list[Dtype] | None, Option(metavar="NAME", help=f"{', '.join(DTYPES)}.", show_default="bfloat16")
    ] = None,
    quantize: Annotated[
        list[Format] | None, Option(metavar="FORMAT", help=f"Time the experts in {', '.join(FORMATS)}.")
    ] = None,
    device: Device = "cpu",
    compiled: Annotated[bool, Option("--compiled", help="Add peers under torch.compile. Slow to start.")] = False,
    seconds: Annotated[
        float, Option(metavar="S", min=0, callback=_check_number, help="Least time for each case.")
    ] = 0.3,
    memory: Annotated[
        float, Option(metavar="GIB", min=0, callback=_check_number, help="Skip cases that would need more.")
    ] = 8,
    json: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, callback=_check_output, help="Write every timing.")
    ] = None,
    chart: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, callback=_check_chart, help="Draw a .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time each operator against the fastest PyTorch formulation. The first six options can be repeated."""
    models = [MODELS[name] for name in model or ([] if shape else _DEFAULT_MODELS)] + [*map(_parse_shape, shape or [])]
    rows = []
    for name in work or (["experts"] if quantize else _DEFAULT_WORKS):
        title, workload = _WORKS[name]
        formats = [*map(str, quantize)] if quantize and workload == "experts" else [None]
        cases = {
            case: _obstacle(case, memory)
            for kind in dtype or ["bfloat16"]
            for format in formats
            for sizes in models
            for count in tokens or _DEFAULT_TOKENS
            for case in [Case(workload, sizes, count, DTYPES[kind], backward=name.endswith("training"), format=format)]
        }
        for case, obstacle in cases.items():
            if obstacle:
                typer.echo(f"Skipping {case}: {obstacle}", err=True)
        rows.append(Row(title, [case for case, obstacle in cases.items() if not obstacle]))
    if not any(row.cases for row in rows):
        raise typer.BadParameter("every case was skipped")
    try:
        report = run(rows, pytorch_peers(compiled), device, seconds)
    except CheckError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from error
    summaries = report.summaries()
    show([*case_sheets(report), summary_sheet(summaries)], report.machine)
    if json is not None:
        json.write_text(to_json(report))
    if chart is not None:
        from moeroute.bench.chart import draw  # matplotlib is optional.

        draw(summaries, report.machine, chart)
