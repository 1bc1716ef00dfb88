"""Calls as a program makes them, which a tight loop on one shape flatters.

T changes on every call. Between calls there is a pause, and other tensors come and go. The figure is the mean.
"""

import random
import statistics
import time

import torch

from moeroute.bench import OURS, Batch, Case, Result, harness
from moeroute.bench.transforms import with_backward

_UNTIMED_STEPS = 4
_PAUSE_SECONDS = 0.005
_OTHER_TENSORS = 3
_CPU = torch.device("cpu")


def measure(case: Case, peers, workloads, steps: int = 60) -> Result:
    """T is drawn from a quarter of `case.tokens` up to it, in steps of 4. Contenders take each T in random order.

    They are those that the harness finds to be right, and within reach in a tight loop.
    """
    (tight,) = harness.measure(case, peers, _CPU, 0, workloads)
    reach = 3 * tight.seconds[tight.rival() or OURS]
    rivals = [peer for peer in peers if case.work in peer.works and tight.seconds.get(peer.name, 2 * reach) <= reach]
    contenders = {OURS: workloads[case.work].prepare} | {peer.name: peer.prepare for peer in rivals}
    seconds, others, draw = {name: [] for name in contenders}, [None] * _OTHER_TENSORS, random.Random(0)
    for _ in range(_UNTIMED_STEPS + steps):
        count = draw.randrange(case.tokens, (case.tokens - 1) // 4, -4)
        batch = Batch(case._replace(tokens=count), _CPU, 0, {})
        calls = {name: prepare(batch) for name, prepare in contenders.items()}
        for name in draw.sample(list(calls), len(calls)):
            call = with_backward(calls[name], batch) if case.backward else calls[name]
            others[draw.randrange(_OTHER_TENSORS)] = torch.ones(draw.randint(1, 2 * count), case.model.hidden // 2)
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            result = call()
            seconds[name].append(time.perf_counter() - start)
            del result
    means = {name: statistics.fmean(times[_UNTIMED_STEPS:]) for name, times in seconds.items()}
    return Result(case, "calls", torch.get_num_threads(), means, None, tight.left_out)
