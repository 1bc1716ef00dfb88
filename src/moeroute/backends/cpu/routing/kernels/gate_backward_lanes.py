"""`gate_backward` for up to 16 choices. A lane holds a token for the choices' arithmetic; a softmax's goes by row."""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.jit.floats import KINDS, for_code, load_floats, narrow, store_floats, widen
from moeroute.backends.cpu.jit.functions import score, slope, total
from moeroute.backends.cpu.jit.memory import fill_bytes, first_lanes, load, read, scratch, stack, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.values import (
    F32,
    F64,
    I32,
    I64,
    Kind,
    Value,
    count_bits,
    full,
    insert_lanes,
    lane_bits,
    minimum,
    where,
)
from moeroute.backends.cpu.limits import LANE_GATE_CHOICES
from moeroute.backends.cpu.routing.kernels.normalization import SUM_CANCELS, divisor
from moeroute.backends.cpu.routing.kernels.softmax import NEGLIGIBLE, RUN, exp_factors, find_max_in_lanes
from moeroute.backends.protocol import RENORMALIZE_EPSILON

# A vector of each for every choice: | id, or -1 | the weight's gradient, then the logit's | slope | pull, in float64 |
_GRAD, _SLOPE, _PULL, _RECORD = 4 * LANES, 8 * LANES, 12 * LANES, 20 * LANES


def _down(first: Value, stride: Value, tokens: Value) -> list[Value]:
    """An address in each token's row. Lanes past the last token repeat it."""
    return [first + minimum(tokens - 1, lane) * stride for lane in range(LANES)]


def _column(kind: Kind, first: Value, stride: Value, tokens: Value) -> Value:
    return insert_lanes([load(kind, 0, cell) for cell in _down(first, stride, tokens)])


@traced
def _load_choice(record: Value, slot: Value, k: Value, tokens: Value, table: Any) -> None:
    ids, grads, code, experts = table
    chosen = _column(I32, ids + 4 * slot, 4 * k, tokens)
    valid = (chosen >= 0) & (chosen < experts) & first_lanes(LANES, tokens)
    grad = for_code(code, lambda kind: widen(kind, _column(kind, grads + slot * kind.size, k * kind.size, tokens)))
    store(record, where(valid, chosen, -1))
    store(record + _GRAD, where(valid, grad, 0.0))


@traced
def _is_dense(totals: Any, renormalize: Value) -> Value:
    """Whether a softmax's unchosen experts have a gradient."""
    chosen_total, _, any_id = totals
    return (any_id >= 0) & ~(where(renormalize != 0, chosen_total, 0.0) > SUM_CANCELS)


@traced
def _coefficients(totals: Any, row_sum: Value, renormalize: Value, scale: Value) -> Any:
    """The factor of a slot's gradient, what is first taken from that, and a softmax's shift."""
    inverse = 1.0 / divisor(renormalize, totals[0], row_sum)
    factor, mean = inverse * scale, totals[1] * inverse
    shift = factor * mean * where(renormalize != 0, full(F64, 0, RENORMALIZE_EPSILON), 1.0)
    return factor, where(renormalize != 0, mean, 0.0), where(_is_dense(totals, renormalize), shift, 0.0)


@traced
def _store_pull(record: Value, coefficients: Any) -> None:
    factor, mean, _ = coefficients
    store(record + _PULL, (load(F32, LANES, record + _GRAD).to(F64) - mean) * factor)


@traced
def _repeats(record: Value, other: Value) -> Value:
    chosen = load(I32, LANES, record)
    return lane_bits((chosen == load(I32, LANES, other)) & (chosen >= 0))


@traced
def _add_repeat(pull: Value, record: Value, other: Value) -> Value:
    return pull + where(load(I32, LANES, record) == load(I32, LANES, other), load(F64, LANES, other + _PULL), 0.0)


@traced
def _no_totals() -> tuple[Value, Value, Value]:
    return full(F64, LANES, 0), full(F64, LANES, 0), full(I32, LANES, -1)


def build(dtype: str, scoring: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size, softmax = kind.size, scoring == "softmax"

    @traced
    def add_choice(totals: Any, record: Value, rows: Value, stride: Value, tokens: Value, row_max: Value) -> Any:
        chosen, cells = load(I32, LANES, record), _down(rows, stride, tokens)
        valid, places = chosen >= 0, stack(LANES, 4)
        store(places, where(valid, chosen, 0))
        logit = widen(kind, insert_lanes([load(kind, 0, x + read(I32, places, i) * size) for i, x in enumerate(cells)]))
        result = score(scoring, logit, row_max)
        store(record + _SLOPE, slope(scoring, logit, result))
        counted, grad = where(valid, result, 0.0).to(F64), load(F32, LANES, record + _GRAD).to(F64)
        return totals[0] + counted, totals[1] + counted * grad, where(valid, chosen, totals[2])

    @traced
    def add_exp(sums: Any, exps: Value, row: Value, expert: Value, row_max: Value, count: Any = None) -> Any:
        """The max's own term of 1 is counted apart, or the rest would be lost beside it."""
        gaps = load_floats(kind, LANES, row + expert * size, count) - row_max
        gaps = gaps if count is None else where(first_lanes(LANES, count), gaps, NEGLIGIBLE)
        fractions, powers = exp_factors(gaps)
        terms, is_max = where(gaps <= NEGLIGIBLE, 0.0, fractions * powers), gaps == 0
        store(exps + 4 * expert, terms)
        return sums[0] + where(is_max, 0.0, terms), sums[1] + count_bits(lane_bits(is_max))

    @traced
    def run_total(sums: Any) -> Value:
        return total(sums[0]).to(F64) + sums[1].to(F64)

    @inlined
    def store_exps(exps: int, row: int, experts: int, row_max: float) -> float:
        """Return their sum."""
        row_sum, expert = 0.0, 0
        while expert < experts:
            sums, stop = (full(F32, LANES, 0), full(I64, 0, 0)), min(expert + 2 * RUN, experts)
            while expert + LANES <= stop:
                sums, expert = add_exp(sums, exps, row, expert, row_max), expert + LANES
            if expert < stop:
                sums, expert = add_exp(sums, exps, row, expert, row_max, stop - expert), stop
            row_sum += run_total(sums)
        return row_sum

    @inlined
    def store_unchosen(out: int, exps: int, experts: int, factor: float) -> None:
        last = max(experts - LANES, 0)
        for expert in range(0, last, LANES):
            store_floats(kind, out + expert * size, load(F32, LANES, exps + 4 * expert) * factor)
        store_floats(kind, out + last * size, load(F32, LANES, exps + 4 * last) * factor, experts - last)

    @traced
    def scatter(out: Value, row_size: Value, record: Value, pull: Value, shifts: Value, nowhere: Value) -> None:
        gradient = (pull - load(F64, LANES, shifts)) * load(F32, LANES, record + _SLOPE).to(F64)
        store(record + _GRAD, narrow(kind, gradient.to(F32)))
        for lane in range(LANES):
            expert = read(I32, record, lane)
            cell = where(expert >= 0, out + lane * row_size + expert * size, nowhere)
            store(cell, load(kind, 0, record + _GRAD + lane * size))

    def gate_backward(
        part: int,
        parts: int,
        logits: Pointer,
        stride: int,
        count: int,
        experts: int,
        k: int,
        renormalize: int,
        scale: float,
        ids: Pointer,
        grad_weights: Pointer,
        grad_code: int,
        grad_logits: Pointer,
        workspace: OptionalPointer,
        workspace_size: int,
    ) -> None:
        exps, records, nowhere = scratch(workspace, part * workspace_size), stack(LANE_GATE_CHOICES, _RECORD), stack(4)
        maxima, row_sums, shifts = stack(LANES, 4), stack(LANES, 8), stack(LANES, 8)
        stride, row_size, exps_size = stride * size, experts * size, 4 * ((experts + LANES - 1) & -LANES)
        blocks, end = (count + LANES - 1) // LANES, records + k * _RECORD
        for first in range(blocks * part // parts * LANES, blocks * (part + 1) // parts * LANES, LANES):
            rows, out, tokens = logits + first * stride, grad_logits + first * row_size, min(LANES, count - first)
            row_max = find_max_in_lanes(kind, size, rows, stride, tokens, experts) if softmax else full(F32, LANES, 0)
            totals = _no_totals()
            for choice in range(k):
                record = records + choice * _RECORD
                _load_choice(record, first * k + choice, k, tokens, (ids, grad_weights, grad_code, experts))
                totals = add_choice(totals, record, rows, stride, tokens, row_max)

            dense = lane_bits(_is_dense(totals, renormalize)) if softmax else 0
            if dense != (1 << tokens) - 1:
                fill_bytes(out, tokens * row_size, 0)
            store(maxima, row_max)
            store(row_sums, full(F64, LANES, 1))
            for token in range(tokens if dense else 0):
                if dense >> token & 1:
                    row_sum = store_exps(
                        exps + token * exps_size, rows + token * stride, experts, read(F32, maxima, token)
                    )
                    write(F64, row_sums, token, row_sum)
            coefficients = _coefficients(totals, load(F64, LANES, row_sums), renormalize, scale)
            store(shifts, coefficients[2] if softmax else full(F64, LANES, 0))
            for token in range(tokens if dense else 0):
                if dense >> token & 1:
                    store_unchosen(out + token * row_size, exps + token * exps_size, experts, -read(F64, shifts, token))

            repeats = 0
            for record in range(records, end, _RECORD):
                _store_pull(record, coefficients)
                for other in range(records, record, _RECORD):
                    repeats |= _repeats(record, other)
            for record in range(records, end, _RECORD):
                pull = full(F64, LANES, 0) if repeats else load(F64, LANES, record + _PULL)
                for other in range(records, end if repeats else records, _RECORD):  # A replay can name an expert twice.
                    pull = _add_repeat(pull, record, other)
                scatter(out, row_size, record, pull, shifts, nowhere)

    return gate_backward
