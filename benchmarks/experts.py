"""The CPU's tables for the experts, each row against its goal.

python benchmarks/experts.py [ROW]...
"""

import torch
from torch import bfloat16, float16, float32

import expert_peers
import ggml_peer
from cpu_tables import grid, run_command
from moeroute.bench import COPY, MODELS, Model, run
from moeroute.ops.quantization import FORMATS
from publishing import Goal, GoalRow

GRANITE, QWEN15, QWEN3 = map(MODELS.get, ("granite", "qwen1.5", "qwen3"))
HALF_QWEN3 = Model.unnamed(64, 8, 2048, 768)
PEERS = expert_peers.PEERS + ggml_peer.PEERS
INSTALLED = expert_peers.INSTALLED + ggml_peer.INSTALLED


def in_formats(work, tokens, formats=FORMATS):
    return [case for format in formats for case in grid(work, [GRANITE, HALF_QWEN3], tokens, format=format)]


FEW_ROWS = [1, 8, 32]
# Without AVX-512, PyTorch's backward pass in bfloat16 takes seconds a call, which makes it no peer.
TRAINED_TYPES = [float32, bfloat16] if torch.backends.cpu.get_cpu_capability() == "AVX512" else [float32]
TRANSFORMERS, ZENTORCH = Goal(against="transformers"), Goal(1, 0.9, "zentorch")
ROWS = {
    "decode": GoalRow(
        "Experts, T <= 32", grid("experts", [GRANITE, QWEN15, QWEN3], FEW_ROWS), [TRANSFORMERS, ZENTORCH]
    ),
    "prefill": GoalRow(
        "Experts, T >= 64",
        grid("experts", [QWEN3, QWEN15], [64]) + grid("experts", [GRANITE], [64, 512]),
        [TRANSFORMERS, ZENTORCH],
    ),
    "training": GoalRow(
        "Experts, forward + backward",
        grid("experts", [GRANITE], [512, 1024], TRAINED_TYPES, backward=True),
        [Goal(1.8, 1.4, "transformers")],
    ),
    "formats": GoalRow("Quantised experts", in_formats("experts", [1, 16, 512]), [Goal(2.5, against="llama.cpp")]),
    "reading": GoalRow(
        "Experts' weights, T <= 16",
        in_formats("experts_reading", [1, 16], [None, *FORMATS]),
        [Goal(worst=0.85, against=COPY)],
    ),
    "float32": GoalRow("Experts, float32", grid("experts", [GRANITE], [*FEW_ROWS, 512], [float32]), [TRANSFORMERS]),
    "float16": GoalRow("Experts, float16", grid("experts", [GRANITE], [*FEW_ROWS, 128], [float16]), [TRANSFORMERS]),
}


def measure_row(row, seconds, compiled):
    """On a CPU transformers expands quantised weights, so it is no peer for them."""
    peers = ggml_peer.INSTALLED if row is ROWS["formats"] else INSTALLED
    return run([row], peers, "cpu", seconds).rows[0][1]


if __name__ == "__main__":
    run_command("experts", ROWS, measure_row, [peer for peer in PEERS if peer not in INSTALLED])
