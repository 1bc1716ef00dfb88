"""Many seeded random calls, sequences of them, long loops and oversized arguments. `make stress` runs them all."""

import random

import pytest
import torch
from test_arguments import BAD_CALLS, VALID

import moeroute
from support import Inputs, guard_outputs, noting
from support.processes import cap_memory, in_a_fresh_process, memory_bytes, on_linux
from support.random_calls import CALLS, EVERY_GATE, FEW_GATES, Draw
from support.sequences import layers, run_sequence

CALLS_PER_TEST = 2000
SEQUENCES_PER_TEST = 20


def stress(seeds, backend, device, largest, gates):
    if backend == "reference" or (backend == "triton" and device.type == "cpu"):
        pytest.skip("stress is for compiled kernels; the property tests make the same calls here")
    for seed in seeds:
        call = CALLS[seed % len(CALLS)]
        with noting(f"{call.__name__}, seed {seed}"), guard_outputs():
            for variation in range(3 if seed % 11 == 0 else 1):  # Later ones find their calls prepared.
                call(Draw(random.Random(seed), device, largest, gates, variation))


def test_a_slice_of_the_random_calls(backend, device):
    stress(range(300), backend, device, 300, FEW_GATES)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first_seed", range(0, 100_000, CALLS_PER_TEST))
def test_all_the_random_calls(backend, device, first_seed):
    stress(range(first_seed, first_seed + CALLS_PER_TEST), backend, device, 700, EVERY_GATE)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first_seed", range(0, 200, SEQUENCES_PER_TEST))
def test_sequences_of_changing_modes_threads_and_sizes(first_seed, set_threads):
    kept = list(layers("cpu"))
    for seed in range(first_seed, first_seed + SEQUENCES_PER_TEST):
        with noting(f"seed {seed}"):
            run_sequence(Draw(random.Random(seed), "cpu", 300), kept, 50, CALLS)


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
    cap_memory(2**27)
    refused = 0
    for function, changes, message in BAD_CALLS:
        with pytest.raises(moeroute.ArgumentError, match=message):
            getattr(moeroute, function)(**VALID[function] | changes)
        refused += 1
    return refused


@on_linux
def test_oversized_arguments_are_refused_before_memory_is_asked_for():
    assert in_a_fresh_process(refusals_under_a_memory_cap) == len(BAD_CALLS)
