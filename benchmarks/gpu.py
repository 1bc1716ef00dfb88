"""The GPU's tables, each row against its goal, with every peer that is installed.

python benchmarks/gpu.py [ROW]...
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import torch
import torch._inductor.config
import typer
from torch import bfloat16, float16, float32

import moeroute
from expert_peers import INSTALLED
from gpu_block import PATCHED_BLOCK, UNPATCHED_BLOCK
from gpu_peers import installed_peers
from grids import grid_within
from moeroute.bench import (
    COPY,
    MODELS,
    OURS,
    WORKLOADS,
    Batch,
    Case,
    Model,
    Peer,
    Workload,
    pytorch_peers,
    run,
    transforms,
)
from moeroute.bench.workloads import experts_call, judge_gate
from moeroute.ops.quantization import FORMATS
from moeroute.verify.accuracy import judge_equal
from publishing import RESULTS, Goal, GoalRow, publish

MOST_ROW_BYTES = 2**31
WORKER_BYTES = 5 * 2**30  # Of GPU memory, for each process that fills the compilers' caches.

EVERY_MODEL = list(MODELS.values())
MIXTRAL, GRANITE, QWEN3, DEEPSEEK = map(MODELS.get, ("mixtral", "granite", "qwen3", "deepseek-v3"))
SOFTMAX_MODELS = [model for model in EVERY_MODEL if model.groups is None]
ODD = Model.unnamed(77, 5, 1001, renormalize=False)
WIDE = [Model.unnamed(*sizes, renormalize=False) for sizes in [(256, 32), (999, 100), (2048, 1024), (20_000, 8)]]
SMALL, LARGE = [1, 8, 64, 512], [4096, 32768]
TRANSFORMERS = [peer for peer in INSTALLED if peer.name == "transformers"]

WORKLOADS["block"] = PATCHED_BLOCK
WORKLOADS["route"] = Workload(lambda b: partial(moeroute.route, b.logits, b.model.k, **b.options), judge_gate)
WORKLOADS["plan"] = Workload(
    lambda b: partial(moeroute.make_plan, b.ids, b.model.experts),
    lambda b, plan: judge_equal((plan.row_to_slot, b.ids.flatten().argsort(stable=True).int())),
)


def grid(work, models, *arguments, **options):
    if work == "gate":  # Without rows to hold, more batches fit in a pass.
        models = [model._replace(hidden=0) for model in models]
    return grid_within(MOST_ROW_BYTES, work, models, *arguments, **options)


def large_rows(work):
    return grid(work, EVERY_MODEL, LARGE) + grid(work, [QWEN3], [4096], [float16, float32])


TWICE_VLLM, BEHIND_NONE, NEAR_COPY = Goal(mean=2, against="vLLM"), Goal(worst=1), Goal(worst=0.9, against=COPY)
ROWS = {
    "gate": GoalRow(
        "Gate, T >= 4096",
        grid("gate", SOFTMAX_MODELS, LARGE, [bfloat16, float32]) + grid("gate", [QWEN3], LARGE, [float16]),
        [TWICE_VLLM, BEHIND_NONE],
    ),
    "grouped": GoalRow(
        "Grouped gate, T >= 4096", grid("gate", [DEEPSEEK], LARGE, [bfloat16, float32]), [TWICE_VLLM, BEHIND_NONE]
    ),
    "small-gate": GoalRow("Gate, T <= 512", grid("gate", EVERY_MODEL, [8, 512])),
    "path": GoalRow("Gate to unpermute, T <= 512", grid("path", EVERY_MODEL, SMALL), [Goal(2, 1, "vLLM"), Goal()]),
    "permute": GoalRow("Plan + permute, T >= 4096", large_rows("permute"), [BEHIND_NONE]),
    "permute-out": GoalRow("Permute, T >= 4096", large_rows("permute_out"), [NEAR_COPY]),
    "unpermute": GoalRow("Unpermute, T >= 4096", large_rows("unpermute"), [NEAR_COPY, BEHIND_NONE]),
    "training": GoalRow(
        "Forward + backward", grid("path", [MIXTRAL, QWEN3, DEEPSEEK], [512, 4096], backward=True), [BEHIND_NONE]
    ),
    "experts": GoalRow(
        "Experts",
        grid("experts", [MIXTRAL, GRANITE, QWEN3], [1, 16, 256, 1024, 4096])
        + grid("experts", [QWEN3], [16384])
        + grid("experts", [GRANITE], [16, 4096], [float16, float32]),
        [Goal(worst=1, against="transformers"), Goal()],
    ),
    "experts-training": GoalRow(
        "Experts, forward + backward",
        grid("experts", [QWEN3], [256, 4096], backward=True) + grid("experts", [GRANITE], [4096], backward=True),
        [Goal(1.3, 1, "transformers")],
    ),
    "formats": GoalRow(
        "Experts in each format, T <= 64",
        [Case("experts_reading", QWEN3, count, format=format) for format in (None, *FORMATS) for count in (1, 16, 64)],
        [Goal(worst=0.85, against=COPY), Goal(against="dequantised")],
    ),
    "formats-large": GoalRow(
        "Quantised experts, T = 4096",
        [Case("experts", QWEN3, 4096, backward=both, format=format) for format in FORMATS for both in (False, True)],
        [Goal(against="dequantised"), Goal(against="transformers")],
    ),
    "block": GoalRow(
        "A patched block",
        grid("block", [QWEN3], [1, 64, 4096]) + grid("block", [QWEN3], [4096], backward=True),
        [BEHIND_NONE],
    ),
    "unusual": GoalRow(
        "Unusual shapes",
        grid("gate", WIDE, [64, 1024])
        + grid("path", [ODD], [20, 300, 2000, 20_000])
        + grid("unpermute_eighth", [QWEN3], [64, 4096]),
    ),
    "host": GoalRow(
        "One token", [Case(work, QWEN3, 1) for work in ("gate", "plan", "route", "permute_out", "unpermute")], []
    ),
}


def when_worth_compiling(peer):
    """Each shape costs torch.compile seconds, and it is no contender where launches dominate."""

    def prepare(batch):
        case = batch.case
        large = case.tokens in LARGE and case.dtype is bfloat16 and case.work != "unpermute_eighth"
        return peer.prepare(batch) if large or case.backward else None

    return peer._replace(prepare=prepare) if peer.compiled else peer


def dequantized(batch):
    return experts_call(moeroute.apply_experts, batch, batch.floating_projections) if batch.case.format else None


@cache
def all_peers():
    installed, versions = installed_peers()
    installed += [*TRANSFORMERS, UNPATCHED_BLOCK, Peer("dequantised", ["experts", "experts_reading"], dequantized)]
    return [*map(when_worth_compiling, pytorch_peers(compiled=True)), *installed], versions


def compile_case(case):
    # Inductor would keep the tuning that it did while other processes had the GPU.
    torch._inductor.config.autotune_local_cache = False
    batch = Batch(case, torch.device("cuda"), 0, {})
    for peer in [Peer(OURS, [case.work], WORKLOADS[case.work].prepare), *all_peers()[0]]:
        with suppress(Exception):  # The timed run meets the same error, and reports it.
            if case.work in peer.works and (call := peer.prepare(batch)):
                call = transforms.compiled(call, batch) if peer.compiled else call
                (transforms.with_backward(call, batch) if case.backward else call)()
    del batch
    torch.cuda.empty_cache()


def fill_caches(cases):
    """Compiling takes far longer than timing, so do it first on every core, for the compilers to keep on disk."""
    workers = min(os.cpu_count(), torch.cuda.mem_get_info()[0] // WORKER_BYTES)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_case, sorted(cases, key=lambda case: not case.backward)))


def main(
    rows: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(ROWS)}. All by default.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Least time for each case and mode.")] = 0.05,
    output: Annotated[Path, typer.Option(help="Gets .json, .md and .png.")] = RESULTS / "gpu",
):
    if unknown := set(rows or ()) - set(ROWS):
        raise typer.BadParameter(f"no row is called {', '.join(unknown)}; there are {', '.join(ROWS)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch finds none.")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    chosen, (peers, versions) = [ROWS[name] for name in rows or ROWS], all_peers()
    if not TRANSFORMERS:
        versions["transformers"], chosen = "missing", [row for row in chosen if row is not ROWS["block"]]
    print("Peers:", ", ".join(f"{name} {version}" for name, version in versions.items()))
    fill_caches([case for row in chosen for case in row.cases])
    report = run(chosen, peers, "cuda", seconds)
    report.machine.update(versions)
    publish(report, output)


if __name__ == "__main__":
    typer.run(main)
