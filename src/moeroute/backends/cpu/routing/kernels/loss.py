"""The load-balancing loss and the z-loss: the loads, each token's term, their mean, or the gradient."""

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
def _is_real(token: int, padding: Any, balancing: bool) -> bool:
    ids, itemsize, k, mask = padding
    if not balancing:
        return mask == 0 or read(I8, mask, token) != 0
    slot = token * k
    while slot < (token + 1) * k and read_index(ids, itemsize, slot) == -1:
        slot += 1
    return slot < (token + 1) * k


@inlined
def _count(ids: int, itemsize: int, slots: int, loads: int, experts: int) -> None:
    fill_bytes(loads, 4 * experts, 0)
    for slot in range(slots):
        expert = read_index(ids, itemsize, slot)
        if 0 <= expert < experts:
            write(I32, loads, expert, read(I32, loads, expert) + 1)


@inlined
def _average(
    terms: int, sequences: int, length: int, padding: Any, loads: int, experts: int, result: int, factor: int
) -> None:
    """Over each sequence's real tokens, and then over the sequences that have any."""
    occupied, mean = 0, 0.0
    for sequence in range(sequences):
        for token in range(sequence * length, (sequence + 1) * length):
            if _is_real(token, padding, loads != 0):
                occupied += 1
                break
    for sequence in range(sequences):
        real, summed, slots = 0, 0.0, 0
        for token in range(sequence * length, (sequence + 1) * length):
            if _is_real(token, padding, loads != 0):
                real, summed = real + 1, summed + read(F64, terms, token)
        for expert in range(experts if loads else 0):
            slots += read(I32, loads, sequence * experts + expert)
        share = (experts / max(slots, 1) if loads else 1.0) / max(real * occupied, 1)
        write(F32, factor, sequence, share)
        mean += summed * share
    write(F32, result, 0, mean)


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
        all_loads: OptionalPointer,
        terms: OptionalPointer,
        result: OptionalPointer,
        factor: OptionalPointer,
        grad: OptionalPointer,
        grad_logits: OptionalPointer,
    ) -> None:
        """Write the mean if there is a `result`; else the `terms`, or with `grad` the gradient; or else the loads."""
        if result:
            _average(terms, sequences, length, (ids, itemsize, k, mask), all_loads, experts, result, factor)
            return
        if all_loads and not terms and not grad:
            for sequence in range(part * sequences // parts, (part + 1) * sequences // parts):
                _count(
                    ids + sequence * length * k * itemsize,
                    itemsize,
                    length * k,
                    all_loads + 4 * sequence * experts,
                    experts,
                )
            return
        tokens = sequences * length
        for token in range(part * tokens // parts, (part + 1) * tokens // parts):
            sequence = token // length if sequences > 1 else 0
            loads = all_loads and all_loads + 4 * sequence * experts
            row, out = logits + token * stride * size, grad_logits + token * experts * size
            if not _is_real(token, (ids, itemsize, k, mask), loads != 0):
                if grad:
                    fill_bytes(out, experts * size, 0)
                continue
            row_max = find_max(kind, size, row, experts) if softmax else full(F32, 0, 0)
            sums, whole = (full(F64, 16, 0), full(F64, 16, 0)), experts & -16
            for expert in range(0, whole, 16):
                sums = add_scores(sums, row, loads, expert, row_max)
            if whole < experts:
                sums = add_scores(sums, row, loads, whole, row_max, experts - whole)
            row_sum = total(sums[0]) + RENORMALIZE_EPSILON
            # Both gradients are slope * (load - centre) / sum, the z-loss's with loads of 0.
            centre = total(sums[1]) / row_sum if loads else -2 * (row_max + math.log(row_sum))
            if not grad:
                write(F64, terms, token, centre if loads else centre * centre / 4)
                continue
            scale = read(F32, grad, 0) * read(F32, factor, sequence) / row_sum
            for expert in range(0, experts, 16):
                store_gradient(out, row, loads, expert, row_max, centre, scale, min(16, experts - expert))

    return loss
