"""The benchmark harness: what it times is right, and what it reports follows from the timings."""

import importlib
import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from moeroute import Groups
from moeroute.bench import (
    COPY,
    OURS,
    WORKLOADS,
    Batch,
    Case,
    CheckError,
    Model,
    Peer,
    Report,
    Result,
    Row,
    measure,
    pytorch_peers,
)
from moeroute.bench.formulations import embedding_bag

pytestmark = pytest.mark.usefixtures("one_thread")

CPU = torch.device("cpu")
PLAIN = Model.unnamed(16, 2, 64, 32)
GROUPED = Model.unnamed(32, 8, 64, 32, groups=Groups(8, 4, 2))
UNPERMUTE = Case("unpermute", PLAIN, 100, torch.float32)


@pytest.mark.parametrize("work", [work for work in WORKLOADS if work != "experts_reading"])  # Its one peer is a copy.
def test_every_pytorch_formulation_agrees_with_us(work):
    # Those meant for the compiler are checked uncompiled.
    peers = [peer._replace(compiled=False) for peer in pytorch_peers(compiled=True)]
    for model in (
        PLAIN,
        PLAIN._replace(renormalize=False),
        GROUPED,
        GROUPED._replace(groups=Groups(1, 1, 1)),
        Model.unnamed(48, 40, 64, 32),
    ):
        for backward in (False,) if work.endswith("_out") else (False, True):
            (result,) = measure(Case(work, model, 100, torch.float32, backward=backward), peers, CPU, 0)
            assert not result.left_out and result.ratio() > 0


def test_peers_that_are_wrong_or_fail_are_named_and_not_timed():
    def unpermute(batch):
        return embedding_bag(batch.rows, batch.plan.slot_to_row, batch.weights)

    peers = [
        Peer("right", ["unpermute"], lambda batch: partial(unpermute, batch)),
        Peer("shuffled", ["unpermute"], lambda batch: partial(torch.flip, unpermute(batch), [1])),
        Peer("failing", ["unpermute"], lambda batch: partial(int, "x")),
        Peer("declining", ["unpermute"], lambda batch: None),
    ]
    (result,) = measure(UNPERMUTE, peers, CPU, 0)
    assert set(result.seconds) == {OURS, "right", COPY} and set(result.left_out) == {"shuffled", "failing"}
    assert result.moved_bytes == (200 + 100) * 64 * 4


def test_a_wrong_result_of_ours_or_a_changed_input_stops_the_run():
    wrong = WORKLOADS["unpermute"]._replace(prepare=lambda batch: batch.tokens.clone)
    with pytest.raises(CheckError, match="accuracy standard"):
        measure(UNPERMUTE, [], CPU, 0, {"unpermute": wrong})
    with pytest.raises(CheckError, match="changed its inputs"):
        measure(UNPERMUTE, [Peer("vandal", ["unpermute"], lambda batch: batch.rows.zero_)], CPU, 0)


def test_routing_is_skewed_and_differs_between_batches():
    first, second = (Batch(Case("gate", Model.unnamed(128, 8), 4096), CPU, seed, {}) for seed in (0, 1))
    assert not torch.equal(first.ids, second.ids)
    assert 2 < first.plan.counts.max() / first.plan.counts.float().mean() < 4


RESULTS = [
    Result(UNPERMUTE._replace(tokens=tokens), "calls", 1, {OURS: 2, "a": a, "b": b, COPY: 1}, 8e9, {})
    for tokens, a, b in ((1, 16, 32), (7, 8, 1))
]


def test_a_report_rates_us_against_the_fastest_peer():
    (summary,) = Report({}, [(Row("Unpermute", [UNPERMUTE]), RESULTS)]).summaries()
    assert (summary.ratios, summary.mean, summary.worst, summary.worst_case.tokens) == (
        [8, 0.5],
        pytest.approx(2),
        0.5,
        7,
    )


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def test_publishing_holds_a_row_to_its_goals_and_keeps_text_as_text(scripts, tmp_path, capsys):
    from publishing import Goal, GoalRow, publish

    title = r"[bold]a|b $\x$"
    row = GoalRow(title, [UNPERMUTE], [Goal(2, 1), Goal(5, 4, "a"), Goal(against="b"), Goal(1, against="absent")])
    publish(Report({"device": "test"}, [(row, RESULTS)]), tmp_path / "out")
    assert title in capsys.readouterr().out
    markdown = (tmp_path / "out.md").read_text()
    assert all(cells in markdown for cells in ("| 2x / 1x | no |", "| 5x / 4x | yes |", "fp32 |  |  |"))
    assert "| 7 | fp32 | 2 s | 1 s | 0.50x | 4 | 50% | b |" in markdown and "absent" not in markdown
    assert json.loads((tmp_path / "out.json").read_text())["rows"][0]["results"][1]["fastest_peer"] == "b"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_stored_table_replaces_the_one_of_its_title(scripts, tmp_path, monkeypatch):
    from publishing import RESULTS, Sheet, store

    monkeypatch.chdir(tmp_path)
    for title, figure in ("First", "1.5"), ("Second", "2.5"), ("First", "3.5"):
        store("page", Sheet(title, [{"Ratio": figure}]), {"device": "test"})
    lines = (RESULTS / "page.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("##") or ".5 |" in line] == [
        *("## First", "| 3.5 |", "## Second", "| 2.5 |")
    ]


@pytest.mark.parametrize("script", ["cpu", "experts", "gpu"])
def test_each_row_of_the_tables_has_cases_of_known_work(scripts, script):
    with mock.patch.dict(WORKLOADS):  # A script may add its own.
        for row in importlib.import_module(script).ROWS.values():
            assert row.cases and {case.work for case in row.cases} <= {*WORKLOADS, "shuffle"}


def test_every_way_in_that_the_sweep_times_agrees_with_its_peers(scripts):
    from entry_points import PEERS, WITH_GROUPS, WITHOUT_GRADIENT
    from entry_points import WORKLOADS as WAYS_IN

    for work in sorted(set(WAYS_IN) - set(WORKLOADS)):
        model = GROUPED if work in WITH_GROUPS else PLAIN
        case = Case(work, model, 100, torch.float32, backward=work not in WITHOUT_GRADIENT)
        (result,) = measure(case, PEERS, CPU, 0, WAYS_IN)
        assert not result.left_out and result.ratio() > 0, case


def test_the_real_loop_times_contenders_that_agree(scripts):
    import entry_points
    import real_loop

    result = real_loop.measure(Case("shuffle", PLAIN, 40), entry_points.PEERS, entry_points.WORKLOADS, steps=2)
    assert not result.left_out and result.ratio() > 0
