"""Launching the kernels that count each expert's load, and compare the loads."""

from collections.abc import Callable

import torch
from torch import Tensor, int32

from moeroute.backends.cpu.launch import CPU, Kernel, parts, workspace
from moeroute.backends.cpu.limits import LINE
from moeroute.backends.protocol import CountLaunch, ImbalanceLaunch
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Flat

_SLOTS_PER_THREAD = 32_768
_SORTED_SLOTS_PER_THREAD = 262_144  # A running count is usually of sorted ids, which go ten times as fast.


def tallies_size(experts: int) -> int:
    """In bytes, with one more tally for the ids out of range, and in whole lines so that no two threads share one."""
    return (4 * experts + LINE) & -LINE


def count_by_sequence(experts: int, running: bool, ids: Flat) -> Callable[[int, int, Tensor, Tensor], None]:
    """The launch takes the numbers of threads and of sequences, the ids and `counts` [sequences, E]."""
    size = tallies_size(experts)
    new_tallies, kernel = (
        workspace(size),
        Kernel("routing.kernels.count", ids.itemsize).bind(
            "workspace ids counts", "slots sequences", tallies_size=size, experts=experts, running=running
        ),
    )
    return lambda threads, sequences, ids, counts: kernel(
        threads, new_tallies and new_tallies(threads), ids, counts, ids.numel(), sequences
    )


def count_slots(experts: int, running: bool, ids: Flat) -> CountLaunch:
    count, new_shares = count_by_sequence(experts, running, ids), allocator(CPU, int32, experts)
    least = (_SORTED_SLOTS_PER_THREAD if running else _SLOTS_PER_THREAD) + experts

    def launch(ids: Tensor, counts: Tensor) -> None:
        if (threads := parts(ids.numel(), least)) == 1:
            return count(1, 1, ids, counts)
        count(threads, threads, ids, shares := new_shares(threads))
        torch.sum(shares, 0, dtype=int32, out=counts)

    return launch


def imbalance(load: Fixed) -> ImbalanceLaunch:
    kernel = Kernel("routing.kernels.imbalance", load.dtype).bind("load signs", experts=load.shape[0])
    return lambda load, signs: kernel(1, load, signs)
