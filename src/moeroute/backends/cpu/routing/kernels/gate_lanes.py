"""The gate for up to 16 choices: each lane holds one token, so ranking needs no shuffle and no branch.

Sixteen experts at a time are transposed into columns of entries and merged into the best so far by a sorting network.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import (
    KINDS,
    load_floats_at,
    split_pairs,
    split_words,
    widen,
)
from moeroute.backends.cpu.jit.functions import score
from moeroute.backends.cpu.jit.memory import fill_bytes, load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.transposition import load_columns
from moeroute.backends.cpu.jit.values import (
    F32,
    F64,
    I16,
    I32,
    Value,
    by_halves,
    full,
    insert_lanes,
    minimum,
    where,
)
from moeroute.backends.cpu.limits import LANE_GATE_GROUPS, LANE_GATE_SPILLED_EXPERTS, LINE
from moeroute.backends.cpu.routing.kernels.lane_outputs import (
    flags,
    keep_where,
    replace_where,
    row_numbers,
    store_ints,
    store_weights,
)
from moeroute.backends.cpu.routing.kernels.near_ties import COLUMN, settle_near_ties, spill
from moeroute.backends.cpu.routing.kernels.normalization import best_two, divisor, group_key, rating, weight
from moeroute.backends.cpu.routing.kernels.ranking import (
    EXCLUDED,
    LAST_TAG,
    key_bits,
    merge_columns,
    sort_key,
    value_of,
)
from moeroute.backends.cpu.routing.kernels.softmax import find_max_in_lanes, precise_sum_exp, sum_exp_in_lanes

TILE = 16


@traced
def _tally_wins(wins: Value, mine: Value, other: Value, comes_first: Value) -> Value:
    return wins + (other > mine - comes_first.to(I32)).to(I32)


@traced
def _exclude_unless_kept(address: Value, beaten_by: Value, kept_groups: Value) -> None:
    store(address, where(beaten_by < kept_groups, load(I32, LANES, address), EXCLUDED))


def build(dtype: str, width: int, scoring: str, biased: bool, grouped: bool) -> Callable[..., None]:
    """`width` is k rounded up to a power of two."""
    kind = KINDS[dtype]
    size = kind.size
    clipped = biased or kind is F32
    spill_size = LANE_GATE_SPILLED_EXPERTS * COLUMN if clipped or grouped else 0
    softmax = scoring == "softmax"
    max_is_chosen = not (biased or grouped)

    @traced
    def tile_keys(
        address: Value, stride: Value, bias: Any, count: Value, row_max: Value, row_sum: Value
    ) -> list[Value]:
        words = load_columns(LANES, address, stride, TILE * size // 4)
        if not biased:
            if kind is F32:
                return [key_bits(F32, word) for word in words]
            pairs = (key_bits(kind, word.view(I16)).view(I32) for word in words)
            return [half.view(I32) for pair in pairs for half in split_pairs(pair)]
        logits = [logit for word in words for logit in split_words(kind, word)]
        biases = stack(4, TILE)
        store(biases, load_floats_at(bias[1], TILE, bias[0], bias[2], count))
        return [
            sort_key(F32, rating(scoring, x, row_max, row_sum) + read(F32, biases, i)) for i, x in enumerate(logits)
        ]

    @traced
    def prefetch_tile(address: Value) -> None:
        for offset in range(0, LANES * TILE * size, LINE):
            prefetch(address + offset)

    @inlined
    def keys_at(rows: int, stride: int, tokens: int, expert: int, experts: int, end: int, bias: Any, stats: Any) -> Any:
        """A tile's sort keys. What lies past a row's end is read too, and ignored, unless it is past the tensor's."""
        address, step, count = rows + expert * size, stride, min(TILE, experts - expert)
        prefetch_tile(rows + LANES * (2 * stride + expert * size))
        if address + (LANES - 1) * stride + TILE * size > end:
            staged = stack(LANES, TILE, size)
            for token in range(tokens):
                store(staged + token * TILE * size, load(kind, TILE, address + token * stride, count))
            address, step = staged, TILE * size
        return tile_keys(address, step, (bias[0], bias[1], expert), count, stats[0], stats[1])

    @traced
    def reload(address: Value, count: int) -> list[Value]:
        return [load(I32, LANES, address + position * COLUMN) for position in range(count)]

    @inlined
    def drop_groups(keys: int, group_size: int, groups: int, kept_groups: int, top: int, stats: Any) -> None:
        ratings = stack(LANE_GATE_GROUPS, COLUMN)
        for group in range(groups):
            first = second = full(I32, LANES, EXCLUDED)
            for expert in range(group * group_size, (group + 1) * group_size):
                first, second = best_two(first, second, load(I32, LANES, keys + expert * COLUMN))
            store(ratings + group * COLUMN, group_key(scoring, kind, biased, first, second, top, stats[0], stats[1]))
        for group in range(groups):
            mine, beaten_by = load(I32, LANES, ratings + group * COLUMN), full(I32, LANES, 0)
            for other in range(groups):
                beaten_by = _tally_wins(beaten_by, mine, load(I32, LANES, ratings + other * COLUMN), other < group)
            for expert in range(group * group_size, (group + 1) * group_size):
                _exclude_unless_kept(keys + expert * COLUMN, beaten_by, kept_groups)

    @traced
    def no_entries() -> list[Value]:
        return [full(I32, LANES, EXCLUDED)] * width

    @traced
    def exclude_from(keys: Sequence[Value], count: Value) -> list[Value]:
        return [where(count > position, key, EXCLUDED) for position, key in enumerate(keys)]

    @traced
    def merge(best: Sequence[Value], keys: Sequence[Value], tags: Value) -> list[Value]:
        # Ageing the few entries that are kept lets the many new ones take constant tags.
        entries = [(key & ~tags if clipped else key) | (TILE - 1 - position) for position, key in enumerate(keys)]
        return merge_columns([entry + TILE for entry in best], entries)

    @traced
    def ids_of(best: Sequence[Value], padded: Value, tags: Value) -> list[Value]:
        return [(padded - 1) - (entry & tags) for entry in best]

    @traced
    def logits_of(best: Sequence[Value]) -> list[Value]:
        return [value_of(kind, entry) for entry in best]

    @traced
    def gather(rows: Value, stride: Value, tokens: Value, ids: Value) -> Value:
        addresses = (rows + minimum(tokens - 1, lane) * stride + read(I32, ids, lane) * size for lane in range(LANES))
        return widen(kind, insert_lanes([load(kind, 0, address) for address in addresses]))

    @traced
    def reload_logits(address: Value) -> list[Value]:
        return [vector.view(F32) for vector in reload(address, width)]

    @traced
    def normalize(logits: Sequence[Value], k: Value, renormalize: Value, scale: Value, stats: Any) -> list[Value]:
        row_max, row_sum = stats
        scores = [score(scoring, logit, row_max) for logit in logits]
        counted = [s if 2 * choice <= width - 1 else where(k > choice, s, 0.0) for choice, s in enumerate(scores)]
        # In the order that the other gate kernel adds its lanes in.
        by = divisor(renormalize, by_halves(operator.add, [s.to(F64) for s in counted]), row_sum).to(F32)
        return [weight(s, by, scale) for s in scores]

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
    ) -> None:
        stride *= size
        logits_end = logits + (count - 1) * stride + experts * size
        maxima, row_sums, spilled = stack(4, LANES), stack(8, LANES), stack(spill_size)
        chosen_ids, gathered = stack(width, COLUMN), stack(width, COLUMN)
        fill_bytes(gathered, width * COLUMN, 0)
        padded, tags = (experts + TILE - 1) & -TILE, TILE - 1 if clipped else LAST_TAG
        while tags < padded - 1:
            tags = 2 * tags + 1
        blocks = (count + LANES - 1) // LANES
        last = min(count, blocks * (part + 1) // parts * LANES)
        for first in range(blocks * part // parts * LANES, last, LANES):
            rows, tokens = logits + first * stride, min(LANES, count - first)
            row_max, row_sum = full(F32, LANES, 0), full(F64, LANES, 1)
            stats = row_max, row_sum
            if softmax and not max_is_chosen:
                row_max = find_max_in_lanes(kind, size, rows, stride, tokens, experts)
                store(maxima, row_max)
                store(row_sums, row_sum)
                for token in range(tokens if biased else 0):
                    precise = precise_sum_exp(kind, size, rows + token * stride, experts, read(F32, maxima, token))
                    write(F64, row_sums, token, precise)
                row_sum = sum_exp_in_lanes(kind, size, rows, stride, tokens, experts, row_max)
                stats = row_max, load(F64, LANES, row_sums) if biased else row_sum

            if grouped:
                for expert in range(0, experts, TILE):
                    tile = keys_at(rows, stride, tokens, expert, experts, logits_end, (bias, bias_code), stats)
                    spill(spilled + expert * COLUMN, tile)
                drop_groups(spilled, experts // groups, groups, kept_groups, group_top, stats)
            best = no_entries()
            for expert in range(0, experts, TILE):
                if grouped:
                    keys = reload(spilled + expert * COLUMN, TILE)
                else:
                    keys = keys_at(rows, stride, tokens, expert, experts, logits_end, (bias, bias_code), stats)
                if expert + TILE > experts:
                    keys = exclude_from(keys, experts - expert)
                if clipped:
                    spill(spilled + expert * COLUMN, keys)
                best = merge(best, keys, tags)
            chosen = ids_of(best, padded, tags)
            if clipped:
                spill(chosen_ids, chosen)
                settle_near_ties(best, spilled, padded, tags, k, tokens, chosen_ids)
                for choice in range(0, k * COLUMN, COLUMN):
                    store(gathered + choice, gather(rows, stride, tokens, chosen_ids + choice))
                chosen, chosen_logits = reload(chosen_ids, width), reload_logits(gathered)
            else:
                chosen_logits = logits_of(best)

            if softmax and max_is_chosen:
                row_max = chosen_logits[0]
                if not renormalize:  # Otherwise the sum cancels.
                    row_sum = sum_exp_in_lanes(kind, size, rows, stride, tokens, experts, row_max)
            result = normalize(chosen_logits, k, renormalize, scale, (row_max, row_sum))

            if mask:
                real = flags(mask, first, tokens)
                result, chosen = keep_where(real, result, 0), keep_where(real, chosen, -1)
            if finished:
                chosen = replace_where(flags(finished, first, tokens), chosen, experts)
            store_weights(weights, weights_code, first, result, k, last - first)
            store_ints(ids, first, chosen, k, last - first)
            if row_idx:
                store_ints(row_idx, first, row_numbers(width, first, count), k, last - first)

    return gate
