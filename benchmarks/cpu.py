"""The CPU's tables for routing, each row against its goal.

python benchmarks/cpu.py [ROW]...
"""

from torch import bfloat16, float16, float32

import entry_points
import gate_peers
import real_loop
from cpu_tables import grid, run_command
from moeroute import Groups
from moeroute.bench import COPY, MODELS, Case, Model, pytorch_peers, run
from publishing import Goal, GoalRow

BEYOND_THE_CACHES = 2**27

EVERY_MODEL = list(MODELS.values())
SOFTMAX_MODELS = [model for model in EVERY_MODEL if model.groups is None]
MIXTRAL, GRANITE, QWEN15, QWEN3, DEEPSEEK = map(MODELS.get, ("mixtral", "granite", "qwen1.5", "qwen3", "deepseek-v3"))
ODD = Model.unnamed(77, 4, 1001, renormalize=False)
CANN_EXAMPLES = [
    Case("cann_gate", Model.unnamed(64, 8), 1024, float16),
    Case("cann_gate_finished", Model.unnamed(64, 8), 1024, float16),
    Case("cann_gate_3d", Model.unnamed(64, 4), 4096, float32),
]
LARGE_K = [Model.unnamed(*sizes, renormalize=False) for sizes in [(64, 17), (256, 32), (999, 100), (2048, 1024)]]
OTHER_GATES = [
    Model.unnamed(experts, k, renormalize=renormalize)
    for experts, k, renormalize in [
        (16, 2, True),
        (48, 6, False),
        (64, 8, False),
        (160, 6, True),
        (384, 8, True),
        (256, 16, True),
    ]
]
MANY_EXPERTS = [Model.unnamed(4096, 8), Model.unnamed(6000, 16, renormalize=False), Model.unnamed(16_384, 4)]
BIASED = [Model.unnamed(experts, 8, groups=Groups(1, 1, 1)) for experts in (256, 384)]
NARROW = [Model.unnamed(*sizes) for sizes in [(64, 8, 16), (32, 4, 40), (128, 8, 72), (16, 2, 127), (64, 6, 200)]]
EVERY_TYPE = [bfloat16, float16, float32]


def mostly_bfloat16(work, models, tokens, **options):
    """Every model in bfloat16, and one in the other types: each type costs the compiled peers new graphs."""
    return grid(work, models, tokens, **options) + grid(work, [QWEN3], tokens, [float16, float32], **options)


def beyond_the_caches(work):
    cases = mostly_bfloat16(work, EVERY_MODEL, [4096]) + grid(work, [GRANITE], [32768])
    return [case for case in cases if case.row_bytes >= BEYOND_THE_CACHES]


ALL_SIZES = [1, 8, 64, 512, 4096]
LARGE = [512, 4096, 32768]
ROWS = {
    "gate": GoalRow(
        "Gate, T >= 512", mostly_bfloat16("gate", [*SOFTMAX_MODELS, ODD], LARGE) + CANN_EXAMPLES, [Goal(20, 6)]
    ),
    "other-gates": GoalRow("Gate, other shapes", grid("gate", OTHER_GATES, [2048, 16_384], EVERY_TYPE), [Goal(35, 12)]),
    "many-experts": GoalRow("Gate, E >= 4096", grid("gate", MANY_EXPERTS, [512], EVERY_TYPE), [Goal(10, 8)]),
    "biased": GoalRow("Biased gate", grid("gate", BIASED, [1, 64, 4096], [float32]), [Goal(), Goal(against="SGLang")]),
    "large-k": GoalRow("Gate, k > 16", grid("gate", LARGE_K, [64, 2048], [bfloat16, float32]), [Goal(4, 2)]),
    "small-gate": GoalRow("Gate, T <= 16", mostly_bfloat16("gate", SOFTMAX_MODELS, [1, 8, 16]), [Goal(1.5, 1)]),
    "grouped": GoalRow("Grouped gate, T >= 512", grid("gate", [DEEPSEEK], LARGE, [bfloat16, float32]), [Goal(20, 6)]),
    "permute": GoalRow("Plan + permute", mostly_bfloat16("permute", [*EVERY_MODEL, ODD], ALL_SIZES), [Goal(2.5, 0.95)]),
    "unpermute": GoalRow(
        "Unpermute",
        mostly_bfloat16("unpermute", [*EVERY_MODEL, ODD], ALL_SIZES)
        + grid("unpermute_eighth", [GRANITE, QWEN3, DEEPSEEK], ALL_SIZES),
        [Goal(2.4, 0.95)],
    ),
    "real-loop": GoalRow(
        "Plan to unpermute, real loop",
        grid("shuffle", [MIXTRAL, GRANITE, QWEN3], [32, 256, 2048]) + grid("shuffle", [QWEN15], [512], [float32]),
        [Goal(2.5, 1.2)],
    ),
    "narrow": GoalRow(
        "Rows of 16 to 200 values",
        [
            case
            for work in ("permute_out", "unpermute")
            for case in grid(work, NARROW, [1024, 16_384], [bfloat16, float32])
        ],
        [Goal(1.3, 0.95)],
    ),
    "permute-out": GoalRow("Permute into out", beyond_the_caches("permute_out"), [Goal(worst=0.85, against=COPY)]),
    "unpermute-out": GoalRow(
        "Unpermute into out", beyond_the_caches("unpermute_out"), [Goal(worst=0.85, against=COPY)]
    ),
    "path": GoalRow("Gate to unpermute", grid("path", [GRANITE, QWEN3], ALL_SIZES)),
    "training": GoalRow(
        "Forward + backward",
        grid("path", [MIXTRAL, GRANITE, QWEN3], [64, 512, 4096], backward=True)
        + grid("path", [DEEPSEEK], [64, 512], backward=True)
        + grid("path", [QWEN3], [64, 512], [float32], backward=True),
        [Goal(3.5, 1.5), Goal(against="embedding_bag")],
    ),
}


def measure_row(row, seconds, compiled):
    if row is ROWS["real-loop"]:
        return [real_loop.measure(case, entry_points.PEERS, entry_points.WORKLOADS) for case in row.cases]
    return run([row], pytorch_peers(compiled) + gate_peers.INSTALLED, "cpu", seconds).rows[0][1]


if __name__ == "__main__":
    run_command("cpu", ROWS, measure_row, [peer for peer in gate_peers.PEERS if peer not in gate_peers.INSTALLED])
