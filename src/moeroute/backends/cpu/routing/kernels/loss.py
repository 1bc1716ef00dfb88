"""The load-balancing loss and the z-loss: each token's term, or its gradient."""

import math
from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import exp, score, slope, total
from moeroute.backends.cpu.jit.memory import fill_bytes, first_lanes, load, read, read_index, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, F64, I8, I32, Value, branch, fma, full, where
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


def build(dtype: str, scoring: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    softmax = scoring == "softmax"

    def logits_and_scores(row: Value, expert: Value, count: Any, row_max: Value) -> tuple[Value, Value]:
        logits = load_floats(kind, 16, row + expert * size, count)
        return logits, exp(logits - row_max) if softmax else score(scoring, logits, row_max)

    def loads_at(loads: Value, expert: Value, count: Any) -> Value:
        return branch(loads != 0, lambda: load(I32, 16, loads + 4 * expert, count), lambda: full(I32, 16, 0)).to(F64)

    @traced
    def add_scores(sums: Any, row: Value, loads: Value, expert: Value, row_max: Value, count: Any = None) -> Any:
        _, scores = logits_and_scores(row, expert, count, row_max)
        scores = (scores if count is None else where(first_lanes(16, count), scores, 0.0)).to(F64)
        return sums[0] + scores, fma(scores, loads_at(loads, expert, count), sums[1])

    @traced
    def store_gradient(
        out: Value, row: Value, loads: Value, expert: Value, row_max: Value, centre: Value, scale: Value, count: Value
    ) -> None:
        logits, scores = logits_and_scores(row, expert, count, row_max)
        pull = ((loads_at(loads, expert, count) - centre) * scale).to(F32)
        store_floats(kind, out + expert * size, slope(scoring, logits, scores) * pull, count)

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
    ) -> None:
        """With `grad` the gradient is written, and otherwise the terms."""
        tokens = sequences * length
        for token in range(part * tokens // parts, (part + 1) * tokens // parts):
            sequence = token // length if sequences > 1 else 0
            its_loads = loads and loads + 4 * sequence * experts
            row, out = logits + token * stride * size, grad_logits + token * experts * size
            if not is_real(token, ids, itemsize, k, mask, loads != 0):
                if grad:
                    fill_bytes(out, experts * size, 0)
                continue
            row_max = find_max(kind, size, row, experts) if softmax else full(F32, 0, 0)
            sums, whole = (full(F64, 16, 0), full(F64, 16, 0)), experts & -16
            for expert in range(0, whole, 16):
                sums = add_scores(sums, row, its_loads, expert, row_max)
            if whole < experts:
                sums = add_scores(sums, row, its_loads, whole, row_max, experts - whole)
            row_sum = total(sums[0]) + RENORMALIZE_EPSILON
            # Both gradients are slope * (load - centre) / sum, the z-loss's with loads of 0.
            centre = total(sums[1]) / row_sum if loads else -2 * (row_max + math.log(row_sum))
            if not grad:
                write(F64, terms, token, centre if loads else centre * centre / 4)
                continue
            scale = read(F32, grad, 0) * read(F32, factor, sequence) / row_sum
            for expert in range(0, experts, 16):
                store_gradient(out, row, its_loads, expert, row_max, centre, scale, min(16, experts - expert))

    return loss
