"""A cut or altered checkpoint gives the whole of the right weights, or an error that says where the fault is."""

import json
import random
import re
import shutil

import pytest
import torch

from moeroute import ArgumentError, hf
from support import damage, noting
from support.checkpoints import EXPERTS, Checkpoint, fp8_checkpoint, int4_checkpoint, mxfp4_checkpoint, values
from support.processes import cap_memory, in_a_fresh_process, on_linux

LOADS_PER_TEST = 500
NAMES_A_PLACE = r"config|\.json|\.safetensors|\.bin|model\.|lm_head|scheme|no experts"


def pickled(checkpoint, folder):
    (checkpoint.write(folder) / "model.safetensors").unlink()
    torch.save(checkpoint.tensors, folder / "pytorch_model.bin")


def torchao_checkpoint():
    def encode(weight):
        codes, scales = torch.randint(-128, 128, weight.shape).char(), torch.rand(len(weight), 1) / 256
        return {"_qdata": codes, "_scale": scales}, codes * scales

    checkpoint = Checkpoint().encode(EXPERTS, encode)
    checkpoint.tensors = {re.sub(r"\.(?=weight_)", "._", name): part for name, part in checkpoint.tensors.items()}
    checkpoint.config["quantization_config"] = {
        "quant_method": "torchao",
        "quant_type": {"_type": "Int8WeightOnlyConfig"},
    }
    return checkpoint


# How to make each, and its number of shards. With none it is pickled.
CHECKPOINTS = {
    "fp8": (lambda: fp8_checkpoint(sizes=(("hidden", 160), ("width", 136))), 2),
    "int4": (lambda: int4_checkpoint(symmetric=False), 2),
    "mxfp4": (mxfp4_checkpoint, 1),
    "torchao": (torchao_checkpoint, 2),
    "floating": (lambda: Checkpoint("granitemoe"), 3),
    "pickled": (lambda: fp8_checkpoint("mixtral"), 0),
}


def refusals(kind, root):
    torch.set_num_threads(1)
    make, shards = CHECKPOINTS[kind]
    checkpoint, whole, folder, refused = make(), root / "whole", root / "damaged", 0
    checkpoint.write(whole, shards) if shards else pickled(checkpoint, whole)
    (whole / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6], "max_new_tokens": 7}))
    expected = checkpoint.expected()
    torch.testing.assert_close(values(hf.load(whole)), expected, rtol=0, atol=0)
    cap_memory(2**30)
    for seed in range(LOADS_PER_TEST):
        draw = random.Random(f"{kind} {seed}")
        spoil = draw.choice(damage.OF_SAFETENSORS if shards else damage.OF_PICKLES)
        with noting(f"seed {seed}, which {spoil(draw, shutil.copytree(whole, folder))}"):
            try:
                model = hf.load(folder)
            except ArgumentError as error:
                assert re.search(NAMES_A_PLACE, str(error)), error
                refused += 1
            else:
                torch.testing.assert_close(values(model), expected, rtol=0, atol=0)
                assert spoil is damage.alter_another_json_file or model.generation_config.eos_token_id == [5, 6]
        shutil.rmtree(folder)
    return refused


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_damaged_checkpoints_under_a_memory_cap(tmp_path, kind):
    assert LOADS_PER_TEST / 2 < in_a_fresh_process(refusals, kind, tmp_path) < LOADS_PER_TEST
