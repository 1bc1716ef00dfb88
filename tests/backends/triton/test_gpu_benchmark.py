"""The GPU benchmark's own workloads, on the CPU."""

from pathlib import Path

import pytest
import torch

from moeroute.bench import Case, Model
from moeroute.bench.harness import measure

pytest.importorskip("transformers")


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
def test_each_workload_is_right_and_agrees_with_its_peer(monkeypatch, backward):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from gpu_experts import EXPERT_PEERS, EXPERT_WORKLOADS

    for work in EXPERT_WORKLOADS:
        case = Case(work, Model.unnamed(8, 2, 128, 64), 70, backward=backward)
        (result,) = measure(case, EXPERT_PEERS, torch.device("cpu"), 0, EXPERT_WORKLOADS)
        assert not result.left_out, case
        assert work == "experts_floating" or result.rival(), case
