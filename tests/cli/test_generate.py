"""`moeroute generate`."""

import re

import pytest
import torch
from typer.testing import CliRunner

from moeroute import use_backend
from moeroute.cli import app
from support.hf import save_checkpoint

pytestmark = pytest.mark.usefixtures("one_thread")

WORDS = [f"[/w{index}]\x1b[2J\x9b:smile:" for index in range(64)]


def invoke(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], env={"COLUMNS": "300"})


@pytest.fixture(autouse=True)
def without_compiling():
    with use_backend("reference"):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_checkpoint(path := tmp_path_factory.mktemp("model"), "granitemoe", WORDS)
    return path


def test_the_answer_is_the_models_and_stays_text(folder):
    from moeroute import hf

    formats = ["--quantize", "int4", "--quantize-dense", "int8"]
    result = invoke(folder, *formats, "--prompt", f"{WORDS[5]} {WORDS[9]}", "--tokens", 4)
    assert result.exit_code == 0, result.output or result.exception
    model = hf.load(folder, quantize="int4", quantize_dense="int8")
    ids = model.generate(torch.tensor([[5, 9]]), max_new_tokens=4, do_sample=False)[0, 2:].tolist()
    answer, _, speeds, memory, _, *layers = result.stdout.splitlines()
    assert answer.split() == [rf"[/w{index}]\x1b[2J\x9b:smile:" for index in ids if index]
    assert re.search(r"Prompt: 2 tokens at [\d.]+ tokens/s. Answer: 4 tokens at [\d.]+ tokens/s", speeds)
    assert memory.startswith("Weights: 0.00 GB.") and ["█" in line for line in layers] == [True, True]


def test_one_token_has_no_rate(folder):
    assert "Answer: 1 token." in invoke(folder, "--tokens", 1).stdout


def test_bad_input_is_named(folder, tmp_path):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes()[: 100 if file.suffix == ".safetensors" else None])
    for arguments, message in [
        ([folder, "--quantize", "int3"], "must be one of int8, int4, fp8, mxfp4"),
        ([folder, "--tokens", 0], "--tokens"),
        ([folder, "--prompt", " "], "must be some text"),
        ([tmp_path / "absent[/red]\x1b[2J"], r"absent[/red]\x1b[2J"),
        ([tmp_path], "model.safetensors is cut short"),
    ]:
        result = invoke(*arguments)
        assert result.exit_code == 2 and message in result.output and "\x1b[2J" not in result.output
