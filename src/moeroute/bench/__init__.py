"""The benchmark harness behind `moeroute bench` and the scripts in benchmarks/.

A peer turns a `Batch` into the call to time. What it does before returning that call is not timed:

    def prepare(batch):
        return functools.partial(their_unpermute, batch.rows, batch.plan.slot_to_row.long(), batch.weights)

    cases = [Case("unpermute", MODELS["qwen3"], tokens) for tokens in (1, 4096)]
    peers = [*pytorch_peers(), Peer("theirs", ["unpermute"], prepare)]
    report = run([Row("Unpermute", cases)], peers, "cpu")
    print(report.summaries()[0].mean)
"""

from moeroute.bench.cases import MODELS, Batch, Case, Model
from moeroute.bench.harness import CheckError, measure, run
from moeroute.bench.peers import pytorch_peers
from moeroute.bench.results import COPY, OURS, Report, Result, Row
from moeroute.bench.workloads import WORKLOADS, Peer, Workload

__all__ = [
    "COPY",
    "MODELS",
    "OURS",
    "WORKLOADS",
    "Batch",
    "Case",
    "CheckError",
    "Model",
    "Peer",
    "Report",
    "Result",
    "Row",
    "Workload",
    "measure",
    "pytorch_peers",
    "run",
]
