"""The load-balancing loss and the z-loss: each token's term, or its gradient."""

import math
from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import exp, score, slope, total
from moeroute.backends.cpu.jit.memory import fill_bytes, first_lanes, load, read, read_index, scratch, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, F64, I8, I32, Value, fma, full, where
from moeroute.backends.cpu.routing.kernels.softmax import find_max
from moeroute.backends.protocol import RENORMALIZE_EPSILON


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

    @traced
    def add_scores(sums: Any, row: Any, expert: Value, count: Any = None) -> Any:
        """They are kept, for the gradient."""
        logits, loads, kept, row_max = row
        x = load_floats(kind, LANES, logits + expert * size, count)
        scores = exp(x - row_max) if softmax else score(scoring, x, row_max)
        store(kept + 4 * expert, scores)
        scores = (scores if count is None else where(first_lanes(LANES, count), scores, 0.0)).to(F64)
        return sums[0] + scores, fma(scores, loads_at(loads, expert, count).to(F64), sums[1]) if balancing else sums[1]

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
    ) -> None:
        """With `grad` the gradient is written, and otherwise the terms."""
        tokens, whole, kept = sequences * length, experts & -LANES, scratch(workspace, part * 4 * (experts + 16))
        last = (part + 1) * tokens // parts
        for token in range(part * tokens // parts, last):
            sequence = token // length if sequences > 1 else 0
            start, out = logits + token * stride * size, grad_logits + token * experts * size
            if not is_real(token, ids, itemsize, k, mask, balancing):
                if grad:
                    fill_bytes(out, experts * size, 0)
                continue
            row_max = find_max(kind, size, start, experts) if softmax else full(F32, 0, 0)
            row = start, loads + 4 * sequence * experts, kept, row_max
            sums = full(F64, LANES, 0), full(F64, LANES, 0)
            for expert in range(0, whole, LANES):
                sums = add_scores(sums, row, expert)
            if whole < experts:
                sums = add_scores(sums, row, whole, experts - whole)
            row_sum = total(sums[0]) + RENORMALIZE_EPSILON
            # Both gradients are slope * (load - centre) / sum, the z-loss's with loads of 0.
            centre: Any = total(sums[1]) / row_sum if balancing else -2 * (row_max + math.log(row_sum))
            if not grad:
                write(F64, terms, token, centre if balancing else centre * centre / 4)
                continue
            nearest = int(centre + 0.5) if balancing and centre > 0 else 0  # Loads near the centre cancel as integers.
            pull = nearest, centre - nearest, read(F32, grad, 0) * read(F32, factor, sequence) / row_sum
            for expert in range(0, whole, LANES):
                store_floats(kind, out + expert * size, gradient(row, pull, expert))
            if whole < experts:
                # A whole vector is quicker, and what it spills into this part's later rows is replaced.
                room = min(LANES, (last - token) * experts - whole)
                store_floats(kind, out + whole * size, gradient(row, pull, whole, experts - whole), room)

    return loss
