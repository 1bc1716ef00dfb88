"""Many seeded random calls, long loops and oversized arguments. `make stress` makes 100,000 calls."""

import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from test_arguments import BAD_CALLS, VALID

import moeroute
from support import Inputs, guard_outputs
from support.random_calls import CALLS, EVERY_GATE, FEW_GATES, Draw

CALLS_PER_TEST = 2000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def stress(seeds, backend, device, largest, gates):
    if backend == "reference" or (backend == "triton" and device.type == "cpu"):
        pytest.skip("stress is for compiled kernels; the property tests make the same calls here")
    for seed in seeds:
        call = CALLS[seed % len(CALLS)]
        try:
            with guard_outputs():
                for variation in range(3 if seed % 11 == 0 else 1):  # Later ones find their calls prepared.
                    call(Draw(random.Random(seed), device, largest, gates, variation))
        except Exception as error:
            error.add_note(f"in {call.__name__}, seed {seed}")
            raise


def test_a_slice_of_the_random_calls(backend, device):
    stress(range(300), backend, device, 300, FEW_GATES)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first_seed", range(0, 100_000, CALLS_PER_TEST))
def test_all_the_random_calls(backend, device, first_seed):
    stress(range(first_seed, first_seed + CALLS_PER_TEST), backend, device, 700, EVERY_GATE)


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory_bytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def growth_over_a_loop(steps):
    torch.set_num_threads(1)
    inputs = Inputs("cpu")

    def loop(count):
        for step in range(count):
            logits, tokens = (inputs.normal(1 + step % 50, width).requires_grad_() for width in (13, 64))
            with torch.set_grad_enabled(step % 3 == 0):
                weights, ids, plan = moeroute.route(logits, 2)
                result = moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights)
                if result.requires_grad:
                    result.sum().backward()
            rows, positions = moeroute.moe_token_permute_with_ep(tokens.detach(), ids, (0, len(ids)))
            moeroute.prepare_unpermute_with_ep(rows, positions, None, 2, (0, len(ids))).run()

    loop(2000)
    before = memory_bytes("VmRSS")
    loop(steps)
    return memory_bytes("VmRSS") - before


@on_linux
@pytest.mark.parametrize("steps", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(steps):
    assert in_a_fresh_process(growth_over_a_loop, steps) < 2**20


def refusals_under_a_memory_cap():
    import resource

    cap = memory_bytes("VmSize") + 2**27
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    refused = 0
    for function, changes, message in BAD_CALLS:
        with pytest.raises(moeroute.ArgumentError, match=message):
            getattr(moeroute, function)(**VALID[function] | changes)
        refused += 1
    return refused


@on_linux
def test_oversized_arguments_are_refused_before_memory_is_asked_for():
    assert in_a_fresh_process(refusals_under_a_memory_cap) == len(BAD_CALLS)
