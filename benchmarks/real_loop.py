"""Plan, permute and unpermute as a program calls them, which a tight loop on one shape flatters.

T changes on every call. Between calls there is a pause, and other tensors come and go. The figure is the mean.
"""

import random
import statistics
import time
from functools import partial

import torch

import moeroute
from moeroute.bench import OURS, Batch, Case, Result, formulations
from moeroute.verify import accuracy

WORK = "real loop"
_STEPS, _UNTIMED_STEPS = 60, 8
_PAUSE_SECONDS = 0.005
_OTHER_TENSORS = 3


def ours(tokens, ids, weights, experts):
    plan = moeroute.make_plan(ids, experts)
    return moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights)


def in_pytorch(combine, tokens, ids, weights, experts):
    rows, order, _ = formulations.sort_and_select(tokens, ids, experts)
    return combine(rows, formulations.invert(order).view(ids.shape), weights)


CONTENDERS = {
    OURS: ours,
    "embedding_bag": partial(in_pytorch, formulations.embedding_bag),
    "gather+bmm": partial(in_pytorch, formulations.gather_bmm),
}


def measure(case: Case, steps: int = _STEPS) -> Result:
    """T is drawn from a quarter of `case.tokens` up to it. Contenders take each T in turn, in random order."""
    batch, draw = Batch(case, torch.device("cpu"), 0, {}), random.Random(0)
    seconds, others = {name: [] for name in CONTENDERS}, [None] * _OTHER_TENSORS
    for step in range(_UNTIMED_STEPS + steps):
        count = draw.randint(max(case.tokens // 4, 1), case.tokens)
        ids, weights = batch.ids[-count:], batch.weights[-count:]
        for name in draw.sample(list(CONTENDERS), len(CONTENDERS)):
            others[draw.randrange(_OTHER_TENSORS)] = torch.ones(draw.randint(1, 2 * count), case.model.hidden // 2)
            time.sleep(_PAUSE_SECONDS)
            tokens = batch.tokens[-count:].clone()  # Just written, as by a model's last operator.
            start = time.perf_counter()
            result = CONTENDERS[name](tokens, ids, weights, case.model.experts)
            seconds[name].append(time.perf_counter() - start)
            if step == 0:
                verdict = accuracy.judge_by_row(result, tokens.double() * weights.double().sum(1, keepdim=True))
                assert verdict.passed, (name, verdict)
            del result
    means = {name: statistics.fmean(times[_UNTIMED_STEPS:]) for name, times in seconds.items()}
    return Result(case, "calls", torch.get_num_threads(), means, None, {})
