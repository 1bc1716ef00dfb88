"""mypy catches the mistakes that the layers are typed to catch."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
MISTAKES = {
    # An operator called with the wrong spec, with too few arguments, and with a tensor for a size.
    "ops/gate.py": ("_gate_backward(spec, grad_weights,", "_gate_backward(logits, grad_weights,"),
    "ops/permute.py": ("index, None, None, None, tokens, start, end)", "index, None)"),
    "ops/fused_experts.py": ("[0]), ids, MAX_INDEX)", "[0]), ids, grad)"),
    # A prepared call with its arguments out of order, and one prepared for too few operands.
    "ops/plan.py": ("(options, expert_ids, capacity)", "(options, capacity, expert_ids)"),
    "ops/route.py": ("else None, mask, replay)", "else None, mask)"),
    # A launch given the wrong arguments.
    "ops/unpermute.py": ("launch(tokens, start, end, rows, index, weights, out)", "launch(rows, index, weights, out)"),
    # A back end whose launch has two tensors swapped.
    "backends/cpu/routing/gate.py": ("grad_weights: Tensor, logits: Tensor,", "logits: Tensor, grad_weights: Tensor,"),
    # Back ends that lack a function, or give one another signature. Both show where they are loaded.
    "backends/shapes.py": ("gate = gate_backward = ", "gate = "),
    "backends/reference/plan.py": ("def sort_slots(ids: Slots)", "def sort_slots(ids: Slots, stable: bool)"),
}


def test_each_planted_mistake_is_found(tmp_path):
    package = shutil.copytree(ROOT / "src" / "moeroute", tmp_path / "src" / "moeroute")
    for name, (right, wrong) in MISTAKES.items():
        source = (package / name).read_text()
        assert source.count(right) == 1, name
        (package / name).write_text(source.replace(right, wrong))
    if (ROOT / ".mypy_cache").exists():  # It spares reading PyTorch's types again.
        shutil.copytree(ROOT / ".mypy_cache", tmp_path / ".mypy_cache")
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^src/moeroute/(\S+):\d+: error", report, re.MULTILINE)
    assert set(found) == {*list(MISTAKES)[:-2], "backends/selection.py"}, report
    assert found.count("backends/selection.py") == 2, report
