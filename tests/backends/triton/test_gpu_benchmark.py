"""The GPU benchmark's rows on experts, shrunk to run on the CPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from moeroute.bench import WORKLOADS, Model
from moeroute.bench.harness import measure

pytest.importorskip("transformers")
pytest.importorskip("triton")

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.slow
@pytest.mark.parametrize("row", ["experts-training", "formats", "formats-large", "block"])
def test_each_kind_of_case_is_right_and_has_the_rivals_that_its_goals_name(monkeypatch, row):
    monkeypatch.syspath_prepend(BENCHMARKS)
    with mock.patch.dict(WORKLOADS):  # The script adds its own.
        gpu = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "gpu.py")))
        small = {"model": Model.unnamed(8, 2, 128, 64), "tokens": 70}
        for case in dict.fromkeys(case._replace(**small) for case in gpu.ROWS[row].cases):
            (result,) = measure(case, gpu.all_peers()[0], torch.device("cpu"), 0)
            assert not result.left_out, case
            for goal in gpu.ROWS[row].goals:
                assert result.rival(goal.against) or (goal.against == "dequantised" and not case.format), case
