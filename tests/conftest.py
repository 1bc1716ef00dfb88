"""Fixtures that run a test once per back end. Pick one with `-k reference`, `-k cpu` or `-k triton`."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import moeroute
from moeroute.backends.selection import NAMES
from support import Inputs, guard_outputs, interpreter

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=NAMES)
def backend(request):
    """The name of the back end that serves the test's calls."""
    if request.param == "triton":
        pytest.importorskip("triton")
        interpreter.speed_up()
    with moeroute.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def interpreted(backend, device):
    """Whether kernels run in Triton's interpreter, which needs small shapes."""
    return backend == "triton" and device.type == "cpu"


@pytest.fixture
def inputs(device):
    return Inputs(device)


@pytest.fixture
def guarded(backend):
    """Poison each output before its kernel runs, and fail if a byte beside one changes."""
    with guard_outputs():
        yield


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(set_threads):
    """For many short calls: while other tests keep the cores busy, each threaded one waits a whole time slice."""
    set_threads(1)
