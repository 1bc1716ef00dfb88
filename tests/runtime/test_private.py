"""Without any one of PyTorch's private names, or all of them, every call gives the same result.

Each case needs a fresh import of moeroute. Run as a script, this file forks one for each after importing torch once.
"""

import contextlib
import importlib
import multiprocessing
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch


@contextlib.contextmanager
def without(name):
    """PyTorch needs some of these itself, so they are gone only while moeroute is imported."""
    module, _, path = name.partition(":")
    first, _, rest = path.partition(".")
    owner = importlib.import_module(module)
    with mock.patch.object(owner, first, object()):
        if not rest:  # A native class is immutable, so one of its methods goes by way of a stand-in for the class.
            delattr(owner, first)
        try:
            yield
        finally:
            setattr(owner, first, None)


def digest(names):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(without(name))
        private = importlib.import_module("moeroute.runtime.private")
    looked_up = list(private.NAMES)
    import moeroute
    from support.everything import everything, training_step

    results = [(everything(0, count), training_step(0, count)) for count in (6, 6, 10)]
    rows, index = torch.ones(4, 2), torch.arange(4)
    executor = moeroute.prepare_unpermute_with_ep(rows, index, None, 2, (0, 4))
    rows.data = 3 * rows
    assert executor.run().tolist() == [[6, 6], [6, 6]]
    gradient = torch.func.grad(lambda x: moeroute.gate(x, 2).weights.sum())(torch.arange(8.0))
    return looked_up, [x.tolist() for x in torch.utils._pytree.tree_leaves((results, gradient))]


def test_each_private_name_can_go():
    done = subprocess.run(
        [sys.executable, "-m", "runtime.test_private"], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(done.stdout) >= 13


if __name__ == "__main__":
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # Or each child would.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        names, expected = pool.apply(digest, [[]])
        for missing in [*([name] for name in names), names]:
            assert pool.apply(digest, [missing])[1] == expected, missing
    print(len(names))
