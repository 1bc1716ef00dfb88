"""The `moeroute` command."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from moeroute.backends.selection import load
from moeroute.cli import app
from moeroute.runtime import cache

pytestmark = pytest.mark.usefixtures("one_thread")


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], env={"COLUMNS": "80"})


def words(result):
    """The output without its line breaks and borders."""
    return " ".join(result.output.replace("│", " ").split())


def assert_succeeds_within_80_columns(result):
    assert result.exit_code == 0, result.output or result.exception
    assert max(map(len, result.output.splitlines())) <= 80 and "…" not in result.output


@pytest.fixture
def broken_unpermute(monkeypatch):
    cache.forget()
    monkeypatch.setattr(load("cpu"), "unpermute", lambda *metas: lambda *arguments: arguments[-1].fill_(1))
    yield
    cache.forget()


def test_the_module_runs_as_the_command():
    output = subprocess.run([sys.executable, "-m", "moeroute", "--help"], capture_output=True, text=True, check=True)
    assert all(command in output.stdout for command in ("demo", "check", "bench"))


def test_demo():
    result = invoke("demo")
    assert_succeeds_within_80_columns(result)
    assert all(text in words(result) for text in ("rank 3", "-8191", "Passes the accuracy standard", "PyTorch"))


def test_check():
    result = invoke("check")
    assert_succeeds_within_80_columns(result)
    assert all(text in words(result) for text in ("reference back end", "cpu back end", "MERE MARE", "All 56 cases"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo"], "Fails the accuracy standard"),
        (["check"], "FAIL"),
        (["bench", "--work", "unpermute"], "misses the accuracy standard"),
    ],
)
def test_a_wrong_kernel_fails_each_command(broken_unpermute, arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 1 and message in words(result)


def test_bench_writes_json_and_a_chart_for_named_and_own_shapes(tmp_path):
    cases = ["--work", "permute", "--work", "training", "--model", "granite", "--shape", "13,2,67,5", "--tokens", 70]
    result = invoke("bench", *cases, "--seconds", 0, "--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg")
    assert_succeeds_within_80_columns(result)
    report = json.loads((tmp_path / "a.json").read_text())
    timed = [(r["case"]["model"]["hidden"], r["case"]["backward"]) for row in report["rows"] for r in row["results"]]
    assert timed == [(1024, False), (67, False), (1024, True), (67, True)]
    assert {"device", "threads", "torch", "numba"} <= set(report["machine"])
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["check", "--device", "cuda:99"], "there is no cuda:99"),
        (["bench", "--device", "[/bold]"], "'[/bold]'"),
        (["bench", "--model", "gpt-2"], "'mixtral'"),
        (["bench", "--work", "sort"], "'gate'"),
        (["bench", "--dtype", "int8"], "'float32'"),
        (["bench", "--tokens", "0"], "--tokens"),
        (["bench", "--seconds", "nan"], "--seconds"),
        (["bench", "--shape", "8,2"], "four positive integers"),
        (["bench", "--shape", "8,2,-1,x"], "four positive integers"),
        (["bench", "--shape", "8,9,16,16"], "k <= E"),
        (["bench", "--json", "no/such/folder/a.json"], "not a directory"),
        (["bench", "--chart", "a.gif"], "must end in .png"),
        (["bench", "--tokens", 10**8], "--memory is 8"),
        (["bench", "--tokens", 10**400], "below 2^31"),
        (["bench", "--work", "experts", "--model", "deepseek-v3"], "--memory is 8"),
        (["bench", "--work", "cann-gate", "--shape", "2048,1025,1,1"], "k up to 1024"),
    ],
)
def test_a_bad_option_is_explained(arguments, message):
    result = invoke(*arguments)
    assert result.exit_code == 2 and message in words(result)
