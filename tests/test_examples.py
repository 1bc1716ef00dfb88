"""The scripts in examples/, at small sizes."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.layers import each_device
from support.ranks import LOOPBACK, Ranks

EXAMPLES = Path(__file__).parent.parent / "examples"


def example(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@each_device
def test_training_lowers_the_loss_and_evens_the_load(device, capsys, set_threads):
    set_threads(1)
    example("train")["main"](steps=100, device=device)
    _, first, *_, last = (line.split()[1:3] for line in capsys.readouterr().out.splitlines())
    assert float(last[0]) < float(first[0]) / 4
    assert float(last[1]) < 1.6 < 2.5 < float(first[1])


def train_in_parallel(steps, folder, copies, fsdp):
    assert example("train_parallel")["train"](steps, "cpu", folder, copies, fsdp) < 0.6  # It starts above 1.


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as started:
        yield started


def test_parallel_training_learns_on_one_mesh_and_resumes_on_another(ranks, tmp_path):
    ranks.run(4, train_in_parallel, 30, tmp_path, 2, False)
    ranks.run(3, train_in_parallel, 0, tmp_path, 1, True)


def check_ascend_block():
    assert example("ascend_block")["check_block"](19) < 1e-5


def test_a_block_in_torch_npus_names_matches_the_layer_on_uneven_ranks(ranks):
    ranks.run(3, check_ascend_block)


@pytest.mark.slow
def test_parallel_training_under_torchrun(tmp_path):
    def first_loss(ranks, *options):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        script = [EXAMPLES / "train_parallel.py", "--steps=60", f"--checkpoint={tmp_path}", *options]
        command = [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *script]
        finished = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300)
        assert finished.returncode == 0, finished.stderr[-4000:]
        return float(finished.stdout.split()[6])

    assert first_loss(4) > 1 > 0.6 > first_loss(3, "--fsdp")


@pytest.mark.parametrize(("family", "routers"), [("granitemoe", 2), ("llama4_text", 0)])
def test_generation_shows_both_answers_and_the_load(tmp_path, capsys, family, routers):
    pytest.importorskip("support.hf").save_checkpoint(tmp_path, family, [f"[/w{i}]" for i in range(64)])
    example("generate")["main"]("[/w5] [/w9]", str(tmp_path), 4, "cuda" if torch.cuda.is_available() else "cpu")
    output = capsys.readouterr().out
    assert (output.count("tokens/s"), output.count("[/w")) == (2, 8)  # Words that look like markup stay words.
    assert f"{routers} of 2 routers" in output
    assert ["█" in line for line in output.splitlines()[-3:]] == [False, True, True]


def test_fine_tuning_teaches_the_facts_and_saves_the_adapter(tmp_path, capsys, one_thread):
    pytest.importorskip("peft")
    script = example("fine_tune")
    facts = ["".join(fact) for fact in script["FACTS"].items()]
    words = dict.fromkeys(["<pad>", *" ".join(facts).split(), *map(str, range(64))])
    pytest.importorskip("support.hf").save_checkpoint(tmp_path, "granitemoe", list(words)[:64])
    script["main"](str(tmp_path), steps=30, learning_rate=0.02, output=tmp_path / "adapter")
    before, after = capsys.readouterr().out.split("After")
    assert [(fact in before, fact in after) for fact in facts] == [(False, True)] * 3
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
