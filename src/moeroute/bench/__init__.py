"""The benchmark harness behind `moeroute bench` and the scripts in benchmarks/.

A peer turns a `Batch` into the call to time. What it does before returning that call is not timed:

    def prepare(batch):
        return functools.partial(their_unpermute, batch.rows, batch.plan.slot_to_row.long(), batch.weights)

    cases = [Case("unpermute", MODELS["qwen3"], tokens) for tokens in (1, 4096)]
    peers = [*pytorch_peers(), Peer("theirs", ["unpermute"], prepare)]
    report = run([Row("Unpermute", cases, [Goal(mean=2, worst=0.95)])], peers, "cpu")
    publish(report, Path("results/unpermute"))
"""

from moeroute.bench.cases import MODELS, Batch, Case, Model
from moeroute.bench.harness import CheckError, measure, run
from moeroute.bench.peers import pytorch_peers
from moeroute.bench.report import publish
from moeroute.bench.results import COPY, OURS, Goal, Report, Result, Row
from moeroute.bench.workloads import WORKLOADS, Peer, Workload

__all__ = [
    "COPY",
    "MODELS",
    "OURS",
    "WORKLOADS",
    "Batch",
    "Case",
    "CheckError",
    "Goal",
    "Model",
    "Peer",
    "Report",
    "Result",
    "Row",
    "Workload",
    "measure",
    "publish",
    "pytorch_peers",
    "run",
]
