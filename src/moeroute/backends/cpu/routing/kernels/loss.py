"""The load-balancing loss and the z-loss: each token's term, or its gradient."""

import math
import operator
from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import exp, score, slope, total
from moeroute.backends.cpu.jit.memory import (
    fill_bytes,
    first_lanes,
    load,
    read,
    read_index,
    scratch,
    stack,
    store,
    write,
)
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, F64, I8, I32, Value, fma, full, pairwise, where
from moeroute.backends.cpu.limits import LOSS_BATCH
from moeroute.backends.cpu.routing.kernels.softmax import find_max
from moeroute.backends.protocol import RENORMALIZE_EPSILON

_CHAINS = 4  # Of independent arithmetic, to hide the exponential's latency.
_RUN = _CHAINS * LANES


@inlined
def is_real(token: int, ids: int, itemsize: int, k: int, mask: int, balancing: bool) -> bool:
    if not balancing:
        return mask == 0 or read(I8, mask, token) != 0
    slot = token * k
    while slot < (token + 1) * k and read_index(ids, itemsize, slot) == -1:
        slot += 1
    return slot < (token + 1) * k


def build(dtype: str, scoring: str, balancing: bool) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    softmax = scoring == "softmax"

    def loads_at(loads: Value, expert: Value, count: Any) -> Value:
        return load(I32, LANES, loads + 4 * expert, count) if balancing else full(I32, LANES, 0)

    @inlined
    def row_of(source: Any, first: int, i: int, scores: int, maxima: int) -> Any:
        """The logits, loads, scores and max of a batch's token."""
        logits, stride, length, loads, experts = source
        sequence = (first + i) // length if length else 0
        row_max = read(F32, maxima, i) if softmax else full(F32, 0, 0)
        start, kept = logits + (first + i) * stride * size, scores + 4 * i * (experts + 16)
        return start, loads + 4 * sequence * experts, kept, row_max

    def scores_at(row: Any, expert: Value, count: Any) -> Value:
        logits, _, _, row_max = row
        x = load_floats(kind, LANES, logits + expert * size, count)
        scores = exp(x - row_max) if softmax else score(scoring, x, row_max)
        return scores if count is None else where(first_lanes(LANES, count), scores, 0.0)

    @traced
    def add_scores(sums: Any, row: Any, first: Value, vectors: int, count: Any = None) -> Any:
        experts = [first + i * LANES for i in range(vectors)]
        scores = [scores_at(row, expert, count) for expert in experts]
        for expert, vector in zip(experts, scores, strict=True):
            store(row[2] + 4 * expert, vector)  # For the gradient.
        if not balancing:
            return sums[0] + pairwise(operator.add, scores).to(F64), sums[1]
        for expert, narrow in zip(experts, scores, strict=True):  # Their mean load will cancel in the gradient.
            wide = narrow.to(F64)
            sums = sums[0] + wide, fma(wide, loads_at(row[1], expert, count).to(F64), sums[1])
        return sums

    @traced
    def gradient(row: Any, pull: Any, expert: Value, count: Any = None) -> Value:
        (logits, loads, kept, _), (nearest, rest, scale) = row, pull
        x, scores = load_floats(kind, LANES, logits + expert * size, count), load(F32, LANES, kept + 4 * expert)
        return slope(scoring, x, scores) * (((loads_at(loads, expert, count) - nearest).to(F32) - rest) * scale)

    def loss(
        part: int,
        parts: int,
        logits: Pointer,
        stride: int,
        sequences: int,
        length: int,
        experts: int,
        ids: OptionalPointer,
        itemsize: int,
        k: int,
        mask: OptionalPointer,
        loads: OptionalPointer,
        terms: OptionalPointer,
        factor: OptionalPointer,
        grad: OptionalPointer,
        grad_logits: OptionalPointer,
        workspace: OptionalPointer,
        workspace_size: int,
        batch: int,
    ) -> None:
        """With `grad` the gradient is written, and otherwise the terms, which for padding may be anything."""
        tokens, whole, scores = sequences * length, experts & -LANES, scratch(workspace, part * workspace_size)
        last, maxima, totals = (part + 1) * tokens // parts, stack(LOSS_BATCH, 4), stack(2, LOSS_BATCH, 8)
        centres = totals + 8 * LOSS_BATCH
        # One token's steps each wait for the last, so a batch takes each step together.
        for first in range(part * tokens // parts, last, max(batch, 1)):
            count, source = min(batch, last - first), (logits, stride, length if sequences > 1 else 0, loads, experts)
            for i in range(count if softmax else 0):
                write(F32, maxima, i, find_max(kind, size, logits + (first + i) * stride * size, experts))
            for i in range(count):
                row, sums = row_of(source, first, i, scores, maxima), (full(F64, LANES, 0), full(F64, LANES, 0))
                for expert in range(0, experts & -_RUN, _RUN):
                    sums = add_scores(sums, row, expert, _CHAINS)
                for expert in range(experts & -_RUN, whole, LANES):
                    sums = add_scores(sums, row, expert, 1)
                if whole < experts:
                    sums = add_scores(sums, row, whole, 1, experts - whole)
                write(F64, totals, i, total(sums[0]) + RENORMALIZE_EPSILON)
                if balancing:
                    write(F64, centres, i, total(sums[1]))
            for i in range(count):
                # Both gradients are slope * (load - centre) / sum, the z-loss's with loads of 0.
                row_sum = read(F64, totals, i)
                centre = (
                    read(F64, centres, i) / row_sum if balancing else -2 * (read(F32, maxima, i) + math.log(row_sum))
                )
                write(F64, centres, i, centre)
                if not grad:
                    write(F64, terms, first + i, centre if balancing else centre * centre / 4)
            for i in range(count if grad else 0):
                token, centre = first + i, read(F64, centres, i)
                row, out = row_of(source, first, i, scores, maxima), grad_logits + token * experts * size
                if not is_real(token, ids, itemsize, k, mask, balancing):
                    fill_bytes(out, experts * size, 0)
                    continue
                share = read(F32, grad, 0) * read(F32, factor, token // length if sequences > 1 else 0)
                nearest = int(centre + 0.5) if balancing and centre > 0 else 0  # Loads near it cancel as integers.
                pull = nearest, centre - nearest, share / read(F64, totals, i)
                for expert in range(0, whole, LANES):
                    store_floats(kind, out + expert * size, gradient(row, pull, expert))
                if whole < experts:
                    # A whole vector is quicker, and what it spills into this part's later rows is replaced.
                    room = min(LANES, (last - token) * experts - whole)
                    store_floats(kind, out + whole * size, gradient(row, pull, whole, experts - whole), room)

    return loss
