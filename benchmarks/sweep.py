"""Look for slow spots on the CPU: random cases through every public way in, ranked from the worst ratio up.

python benchmarks/sweep.py ratios --minutes 10
python benchmarks/sweep.py growth
"""

import itertools
import math
import os
import random
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

import real_loop
from entry_points import NOT_TRACEABLE, PEERS, WITH_EXPERTS, WITH_GROUPS, WITHOUT_GRADIENT, WORKLOADS
from moeroute import Groups
from moeroute.bench import OURS, Batch, Case, Model, Report, Row, measure
from moeroute.bench.report import Sheet, duration, show, times, to_json
from moeroute.bench.results import describe_machine
from moeroute.bench.transforms import with_backward
from moeroute.verify.accuracy import DTYPES
from publishing import store

CPU = torch.device("cpu")
MOST_TOKENS, MOST_MODEL_TOKENS = 300_000, 2048
MOST_ELEMENTS = 2**25
MOST_PRODUCTS = 2**28
REAL_LOOP_STEPS = 16
FORMATS = ("int8", "int4", "fp8", "mxfp4")
# For ten times the tokens. Time gets room, since the larger case also falls out of the caches.
MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 25, 10.5

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_show_locals=False)


def known_works(names):
    if unknown := set(names or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{', '.join(unknown)} is not among {', '.join(WORKLOADS)}")
    return names or list(WORKLOADS)


Works = Annotated[list[str] | None, typer.Option(help="Only this way in. Can be repeated.")]


def draw_case(rng, work, compiled_share):
    def size(low, high):
        """Even on a logarithmic scale."""
        return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))

    tokens = size(1, MOST_MODEL_TOKENS if work == "model" else MOST_TOKENS)
    if work == "cann_gate_3d":
        tokens += -tokens % 4
    experts, groups = size(2, min(1000, MOST_ELEMENTS // tokens)), None
    k = size(1, min(experts, 1000 if "gate" in work and rng.random() < 0.2 else 12))
    if work in WITH_GROUPS and rng.random() < 0.25:
        count = rng.choice([2, 3, 8])
        groups = Groups(count, rng.randint(1, count - 1), rng.randint(1, 2))
        experts = count * max(experts // count, k, 2)
    hidden = size(8, min(8000, MOST_ELEMENTS // (tokens * k)))
    width = size(8, min(2000, MOST_PRODUCTS // (tokens * k * hidden), MOST_ELEMENTS // (experts * hidden)))
    if work in ("quantized", "model"):  # Whole groups; and transformers' own product needs aligned rows.
        hidden, width = hidden + -hidden % 32, width + -width % 32
    if work == "dense":  # Its weight is all the experts' rows.
        experts, k = 1, 1
    sizes = (experts, k, hidden, width) if work in WITH_EXPERTS else (experts, k, hidden)
    return Case(
        work,
        Model.unnamed(*sizes, renormalize=rng.random() < 0.5, groups=groups),
        tokens,
        rng.choice(list(DTYPES.values())),
        backward=rng.random() < 0.3 and work not in WITHOUT_GRADIENT,
        compiled=rng.random() < compiled_share and work not in NOT_TRACEABLE,
        strided=rng.random() < 0.3,
        skew=rng.choice([0, 0.25, 2]),
        format=rng.choice(FORMATS) if work == "quantized" else None,
    )


@app.command()
def ratios(
    minutes: Annotated[float, typer.Option(min=0, help="Start no case after this long.")] = 10,
    work: Works = None,
    seed: Annotated[int, typer.Option(help="Of the first case. Each case prints its own.")] = 0,
    compiled: Annotated[float, typer.Option(min=0, max=1, help="Share of cases where all is compiled.")] = 0.03,
    real: Annotated[float, typer.Option(min=0, max=1, help="Share of the others that run in a real loop.")] = 0.2,
    worst: Annotated[int, typer.Option(min=1, help="How many cases to list.")] = 30,
    json: Annotated[Path | None, typer.Option(help="Write every timing here.")] = None,
):
    """Rank random cases by their ratio to the fastest peer. Exits with 1 if a case fails."""
    works, deadline = known_works(work), time.monotonic() + 60 * minutes
    results, failures = {}, 0
    for number in itertools.count(seed):
        rng = random.Random(number)
        case = draw_case(rng, works[number % len(works)], compiled)
        torch.set_num_threads(rng.choice([1, 2]))
        peers = [peer._replace(compiled=case.compiled) for peer in PEERS]
        is_real = rng.random() < real and not case.compiled
        flags = " grouped" * bool(case.model.groups) + " real-loop" * is_real
        label = f"seed {number}: {case}{flags} threads={torch.get_num_threads()}"
        try:
            if is_real:
                result = real_loop.measure(case, peers, WORKLOADS, REAL_LOOP_STEPS)
            else:
                (result,) = measure(case, peers, CPU, 0.1, WORKLOADS)
        except Exception as error:  # One fault must not hide the others.
            failures += 1
            print(f"FAILED  {label}: {type(error).__name__}: {error}", flush=True)
        else:
            print(f"{times(result.ratio()):>6}  {label}", *[] if result.ratio() else [result.left_out], flush=True)
            results[label] = result
        if time.monotonic() >= deadline:
            break

    ranked = sorted(((label, r) for label, r in results.items() if r.ratio()), key=lambda pair: pair[1].ratio())
    lines = [
        {"Ratio": times(r.ratio()), "Ours": duration(r.seconds[OURS]), "Case": label, "Fastest peer": r.rival()}
        for label, r in ranked[:worst]
    ]
    if lines:
        behind = sum(r.ratio() < 1 for _, r in ranked)
        show([sheet := Sheet("The worst ratios", lines)], machine := describe_machine(CPU) | {"threads": "as drawn"})
        store("sweep", sheet, machine | {"cases": len(ranked), "behind a peer": behind})
        print(f"{behind} of {len(ranked)} cases are behind a peer.")
    if json is not None:
        timed = [result for _, result in ranked]
        json.write_text(to_json(Report(describe_machine(CPU), [(Row("Sweep", [r.case for r in timed]), timed)])))
    if failures:
        print(f"{failures} cases failed.")
        raise typer.Exit(1)


def peak_bytes(case):
    """The most that PyTorch's allocator holds during one call, beyond the inputs."""
    batch = Batch(case, CPU, 0, {})
    call = WORKLOADS[case.work].prepare(batch)
    call = with_backward(call, batch) if case.backward else call
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


@app.command()
def growth(work: Works = None):
    """Compare time and peak memory at 30,000 and 300,000 tokens. Exits with 1 if either grows faster than the job."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.
    lines = []
    for name in known_works(work):
        for backward in [False] if name in WITHOUT_GRADIENT else [False, True]:
            format, width = ("int4", 32) if name == "quantized" else (None, 16)
            model = Model.unnamed(64, 4, *(64, width) if name in WITH_EXPERTS else (256,))
            counts = MOST_TOKENS // 10, MOST_TOKENS
            cases = [Case(name, model, count, backward=backward, format=format) for count in counts]
            small, large = (measure(case, [], CPU, 0.2, WORKLOADS)[0].seconds[OURS] for case in cases)
            least, most = map(peak_bytes, cases)
            linear = large <= MOST_TIME_GROWTH * small and most <= MOST_MEMORY_GROWTH * least
            lines.append(
                {
                    "Work": name + " backward" * backward,
                    "Time": duration(large),
                    "Time grew": times(large / small),
                    "Peak": f"{most / 2**20:.1f} MiB",
                    "Peak grew": times(most / least) if least else "",
                    "Linear": "yes" if linear else "NO",
                }
            )
    show([sheet := Sheet("At ten times the tokens", lines)], machine := describe_machine(CPU))
    store("sweep", sheet, machine)
    raise typer.Exit(any(line["Linear"] == "NO" for line in lines))


if __name__ == "__main__":
    app()
