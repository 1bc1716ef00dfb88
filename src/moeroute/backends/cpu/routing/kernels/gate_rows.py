"""The gate for any k and E, and for replayed choices: one token at a time, with its experts across the lanes."""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, for_code, load_floats_at, read_float, store_floats, widen
from moeroute.backends.cpu.jit.functions import score, total
from moeroute.backends.cpu.jit.memory import (
    fill_bytes,
    first_lanes,
    load,
    prefetch,
    read,
    read_index,
    scratch,
    store,
    write,
)
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import F32, F64, I8, I32, I64, Value, constants, full, where
from moeroute.backends.cpu.routing.kernels.few_of_many import build_few_of_many
from moeroute.backends.cpu.routing.kernels.normalization import best_two, divisor, group_key, rating, weight
from moeroute.backends.cpu.routing.kernels.ranking import EXCLUDED, sort_key
from moeroute.backends.cpu.routing.kernels.selection import build_selection
from moeroute.backends.cpu.routing.kernels.softmax import find_max, precise_sum_exp, sum_exp

_PREFETCH_BYTES = 2048


@traced
def _store_weights(
    array: Value, code: Value, slot: Value, scores: Value, ids: Value, by: Value, scale: Value, count: Value
) -> None:
    weights = where(load(I32, 16, ids, count) >= 0, weight(load(F32, 16, scores), by, scale), 0.0)
    for_code(code, lambda out: store_floats(out, array + slot * out.size, weights, count))


@traced
def _row_numbers(token: Value, choice: Value, count: Value) -> Value:
    return (constants(I32, range(16)) + choice) * count + token


def build(dtype: str, scoring: str, biased: bool, grouped: bool) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    entry_kind = I64 if biased or grouped or kind is F32 else I32
    softmax = scoring == "softmax"
    ranks_logits = not (biased or grouped)
    select, few_of_many = build_selection(entry_kind), build_few_of_many(kind if ranks_logits else I32)

    @traced
    def store_keys(
        array: Value, row: Value, bias: Any, expert: Value, row_max: Value, row_sum: Value, count: Any = None
    ) -> None:
        prefetch(row + expert * size + _PREFETCH_BYTES)
        stored = load(kind, 16, row + expert * size, count)
        if biased:
            biases = load_floats_at(bias[1], 16, bias[0], expert, count)
            keys = sort_key(F32, rating(scoring, widen(kind, stored), row_max, row_sum) + biases)
        else:
            keys = sort_key(kind, stored)
        store(array + 4 * expert, keys if count is None else where(first_lanes(16, count), keys, EXCLUDED))

    @inlined
    def rate_groups(
        keys: int, ratings: int, group_size: int, groups: int, top: int, row_max: float, row_sum: float
    ) -> None:
        for group in range(groups):
            first = second = full(I32, 0, EXCLUDED)
            for expert in range(group * group_size, (group + 1) * group_size):
                first, second = best_two(first, second, load(I32, 0, keys + 4 * expert))
            write(I32, ratings, group, group_key(scoring, kind, biased, first, second, top, row_max, row_sum))
        store(ratings + 4 * groups, full(I32, 16, EXCLUDED))

    @traced
    def score_in_place(address: Value, ids: Value, count: Value, row_max: Value) -> Value:
        valid = first_lanes(16, count) & (load(I32, 16, ids, count) >= 0)
        scores = where(valid, score(scoring, load(F32, 16, address), row_max), 0.0)
        store(address, scores)
        return scores.to(F64)

    def gate(
        part: int,
        parts: int,
        logits: Pointer,
        stride: int,
        count: int,
        bias: OptionalPointer,
        mask: OptionalPointer,
        finished: OptionalPointer,
        weights: Pointer,
        ids: Pointer,
        row_idx: OptionalPointer,
        experts: int,
        k: int,
        renormalize: int,
        scale: float,
        groups: int,
        kept_groups: int,
        group_top: int,
        bias_code: int,
        weights_code: int,
        replay: OptionalPointer,
        replay_itemsize: int,
        workspace: OptionalPointer,
        workspace_size: int,
    ) -> None:
        keys = scratch(workspace, part * workspace_size)
        ratings = keys + 4 * ((experts + 15) & -16)
        entries = ratings + 4 * ((groups + 31) & -16)
        for token in range(part * count // parts, (part + 1) * count // parts):
            row, chosen = logits + token * stride * size, ids + 4 * token * k
            row_max, row_sum = full(F32, 0, 0), full(F64, 0, 1)
            max_is_chosen = ranks_logits and not replay
            if softmax and not max_is_chosen:
                row_max = find_max(kind, size, row, experts)
                row_sum = sum_exp(kind, size, row, experts, row_max, stride * size)
            rating_sum = precise_sum_exp(kind, size, row, experts, row_max) if softmax and biased else row_sum

            if mask and not read(I8, mask, token):
                fill_bytes(chosen, 4 * k, 0xFF)
            elif replay:
                for choice in range(k):
                    expert = read_index(replay, replay_itemsize, token * k + choice)
                    write(I32, chosen, choice, expert if 0 <= expert < experts else -1)
            elif not (ranks_logits and few_of_many(row, experts, k, keys, chosen)):
                whole = experts & -16
                for expert in range(0, whole, 16):
                    store_keys(keys, row, (bias, bias_code), expert, row_max, rating_sum)
                if whole < experts:
                    store_keys(keys, row, (bias, bias_code), whole, row_max, rating_sum, experts - whole)
                if grouped:
                    group_size = experts // groups
                    rate_groups(keys, ratings, group_size, groups, group_top, row_max, rating_sum)
                    select(ratings, groups, groups, entries, ratings)
                    for place in range(kept_groups, groups):
                        dropped = read(I32, ratings, place) * group_size
                        for expert in range(dropped, dropped + group_size):
                            write(I32, keys, expert, EXCLUDED)
                if ranks_logits or not few_of_many(keys, experts, k, entries, chosen):
                    select(keys, experts, k, entries, chosen)

            scores = keys
            for choice in range(k):
                write(F32, scores, choice, read_float(kind, row, max(0, read(I32, chosen, choice))))
            if softmax and max_is_chosen:
                row_max = read(F32, scores, 0)
                if not renormalize:  # Otherwise the sum cancels.
                    row_sum = sum_exp(kind, size, row, experts, row_max, stride * size)
            chosen_total = full(F64, 16, 0)
            for choice in range(0, k, 16):
                chosen_total += score_in_place(scores + 4 * choice, chosen + 4 * choice, min(16, k - choice), row_max)
            by = divisor(renormalize, total(chosen_total), row_sum)
            for choice in range(0, k, 16):
                slot, lanes = token * k + choice, min(16, k - choice)
                _store_weights(weights, weights_code, slot, scores + 4 * choice, ids + 4 * slot, by, scale, lanes)
                if finished and read(I8, finished, token):
                    store(ids + 4 * slot, full(I32, 16, experts), lanes)
                if row_idx:
                    store(row_idx + 4 * slot, _row_numbers(token, choice, count), lanes)

    return gate
