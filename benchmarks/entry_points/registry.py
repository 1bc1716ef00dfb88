"""The workloads and peers of the sweep: the harness's own, and those that the other modules add."""

from functools import partial

import torch
from torch import Tensor

from moeroute.bench import Peer, Workload, pytorch_peers, workloads
from moeroute.bench.transforms import first
from moeroute.verify import accuracy

WORKLOADS = {name: work for name, work in workloads.WORKLOADS.items() if name != "experts_reading"}  # It has no peer.
PEERS = pytorch_peers()


def _widened(x):
    if type(x) in (list, tuple):
        return [*map(_widened, x)]
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x


def add(name, ours, theirs, arguments, judge=None):
    """Both functions take `arguments(batch)`. By default the judge is `theirs` in float64."""

    def in_float64(batch, result):
        actual, exact = torch.atleast_1d(first(result), first(theirs(*_widened(arguments(batch)))))
        if actual.is_floating_point():
            return accuracy.judge_by_row(actual, exact, floor=exact.abs().mean())
        return accuracy.judge_equal((actual.long(), exact.long()))

    WORKLOADS[name] = Workload(lambda batch: partial(ours, *arguments(batch)), judge or in_float64)
    PEERS.append(Peer("PyTorch", [name], lambda batch: partial(theirs, *arguments(batch))))


def add_like(name, known, prepare):
    """Another way to do a known workload's work, with the same judge and peers."""
    WORKLOADS[name] = WORKLOADS[known]._replace(prepare=prepare)
    PEERS.extend([peer._replace(works=[name]) for peer in PEERS if known in peer.works])
