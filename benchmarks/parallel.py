"""Two CPU ranks: moeroute's all-to-all against a plain one that sends a row per slot. The experts are the identity.

python benchmarks/parallel.py

All contenders use moeroute's kernels. Ours and the plain one group the rows that they receive by expert, as expert
products need them. The bare one is the plain one without that step, which is the least that a row per slot can cost.
"""

import datetime
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated
from unittest import mock

import torch
import typer
from torch import distributed

from moeroute import MoE, make_plan, permute, shard_experts, unpermute
from moeroute.bench import MODELS, Case
from moeroute.bench.cases import Batch
from whole_runs import Runs, publish_medians

RANKS = 2
CPU = torch.device("cpu")
CASES = [
    *(Case("", MODELS[name], tokens) for name in ("granite", "qwen3") for tokens in (1, 8, 16, 64, 512, 4096)),
    *(Case("", MODELS["deepseek-v3"], tokens) for tokens in (64, 1024)),
    Case("", MODELS["mixtral"], 512),
]


def identity_experts(tokens, expert_ids, weights, gate_up_proj, down_proj):
    plan = make_plan(expert_ids, len(down_proj)).trim()
    return unpermute(permute(tokens, plan), plan, weights)


@functools.cache
def sharded(experts):
    layer = shard_experts(MoE(1, 1, experts, 1, renormalize=True)).requires_grad_(False)
    return layer.share, {"gate_up_proj": layer.gate_up_proj, "down_proj": layer.down_proj}


def ours(tokens, expert_ids, weights, experts):
    """All that a sharded layer does after its gate, checks included."""
    share, parameters = sharded(experts)
    return share.apply_experts(tokens, expert_ids, weights, parameters, None)


def plain(tokens, expert_ids, weights, experts, regroup=True):
    plan = make_plan(expert_ids, experts)
    incoming = torch.empty_like(plan.counts)
    distributed.all_to_all_single(incoming, plan.counts)
    sent, received = (counts.view(RANKS, -1).sum(1).tolist() for counts in (plan.counts, incoming))
    rows, arrived = permute(tokens, plan), tokens.new_empty(sum(received), tokens.shape[1])
    distributed.all_to_all_single(arrived, rows, received, sent)
    if regroup:
        row_experts = torch.arange(experts // RANKS).repeat(RANKS).repeat_interleave(incoming)
        local = make_plan(row_experts.unsqueeze(1), experts // RANKS)
        unpermute(permute(arrived, local), local, out=arrived)
    distributed.all_to_all_single(rows, arrived, sent, received)
    return unpermute(rows, plan, weights)


def checked_bytes(contender, batches):
    """The bytes per call that leave a rank, as a mean over the ranks. A wrong result raises."""
    with mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as spy:
        for tokens, expert_ids, weights, experts in batches:
            expected = tokens.float() * weights.sum(1, keepdim=True)
            torch.testing.assert_close(contender(tokens, expert_ids, weights, experts), expected.to(tokens.dtype))
    total = torch.zeros((), dtype=torch.int64)
    for call in spy.call_args_list:
        parts = call.args[1].split(call.args[3]) if len(call.args) > 2 else call.args[1].chunk(RANKS)
        total += sum(part.nbytes for rank, part in enumerate(parts) if rank != distributed.get_rank())
    distributed.all_reduce(total)
    return total.item() / RANKS / len(batches)


def median_seconds(contenders, batches, seconds):
    """Interleaved. Each sample is the slower rank's, and both ranks stop after the same round."""
    samples = [[] for _ in contenders]
    while len(samples[0]) < 3 or sum(map(sum, samples)) * len(batches) < seconds:
        for contender, taken in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            for batch in batches:
                contender(*batch)
            elapsed = torch.tensor((time.perf_counter() - start) / len(batches))
            distributed.all_reduce(elapsed, distributed.ReduceOp.MAX)
            taken.append(elapsed.item())
    return [statistics.median(taken) for taken in samples]


@mock.patch("moeroute.nn.share.apply_experts", identity_experts)
def run_rank(rank, folder, seconds):
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    timeout = datetime.timedelta(minutes=2)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    figures = {}
    for case in CASES:
        model, activations = case.model, {}
        inputs = [Batch(case, CPU, seed, activations) for seed in range(rank, 3 * RANKS, RANKS)]
        batches = [(b.tokens, b.ids, b.weights, model.experts) for b in inputs]
        sizes = [checked_bytes(contender, batches) for contender in (plain, ours)]
        taken, *others = median_seconds((ours, plain, functools.partial(plain, regroup=False)), batches, seconds)
        figures[f"{model.name} k={model.k} T={case.tokens}"] = {
            "Our kB": sizes[1] / 1000,
            "Fewer bytes": sizes[0] / sizes[1],
            "Our ms": 1000 * taken,
            "Faster than plain": others[0] / taken,
            "Than bare": others[1] / taken,
        }
    if rank == 0:
        Path(folder, "figures").write_text(json.dumps(figures))
    distributed.barrier()
    distributed.destroy_process_group()


def measure(seconds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, seconds), RANKS)
        return json.loads(Path(folder, "figures").read_text())


def main(seconds: Annotated[float, typer.Option(min=0, help="Least time for each case.")] = 1.0, runs: Runs = 1):
    publish_medians("parallel", "For each rank and layer, in bfloat16", functools.partial(measure, seconds), runs)


if __name__ == "__main__":
    typer.run(main)
