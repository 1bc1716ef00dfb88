"""What a softmax needs of a whole row: its max, and the sum of e^(x - max)."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from moeroute.backends.cpu.jit.floats import load_floats
from moeroute.backends.cpu.jit.functions import exp, polynomial, total
from moeroute.backends.cpu.jit.memory import first_lanes, prefetch, read, stack, store
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import inlined, traced
from moeroute.backends.cpu.jit.transposition import load_columns
from moeroute.backends.cpu.jit.values import (
    F32,
    F64,
    I32,
    I64,
    Kind,
    Value,
    across,
    by_halves,
    concatenate,
    fma,
    full,
    maximum,
    minimum,
    where,
)
from moeroute.backends.cpu.limits import LINE

NEGLIGIBLE = -80.0  # Its exponential is lost in a sum of at least 1, and is still far from subnormal.
_EXP2_SERIES = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151279, 0.00132647273)  # Within 1e-7 on |f| <= 1/2.
_ROUNDER = 1.5 * 2**23 + 127  # Adding this leaves a biased exponent in the low bits.
RUN = 8 * LANES  # So many terms add up in float32, where small ones get lost, before they go into float64.
_CHAINS = 4  # Of independent arithmetic, to hide the polynomial's latency.


def _transposed(vectors: Value) -> list[Value]:
    return [column.view(F32) for column in load_columns(LANES, vectors, full(I64, 0, 4 * LANES), LANES)]


@traced
def _larger(kind: Kind, maxima: Value, address: Value, count: Any = None) -> Value:
    x = load_floats(kind, LANES, address, count)
    return maximum(x if count is None else where(first_lanes(LANES, count), x, maxima), maxima)


@inlined
def _max_by_lane(kind: Kind, size: int, row: int, experts: int) -> Any:
    even = odd = full(F32, LANES, -math.inf)
    if experts < LANES:
        return _larger(kind, even, row, experts)
    for expert in range(0, experts - LANES, LANES):
        even, odd = odd, _larger(kind, even, row + expert * size)
    return maximum(odd, _larger(kind, even, row + (experts - LANES) * size))


@traced
def _largest(maxima: Value) -> Value:
    return across(maximum, maxima)


@traced
def _largest_of_each(maxima: Value) -> Value:
    return by_halves(maximum, _transposed(maxima))


@inlined
def find_max(kind: Kind, size: int, row: int, experts: int) -> float:
    """The largest logit that is not NaN."""
    return _largest(_max_by_lane(kind, size, row, experts))


@inlined
def find_max_in_lanes(kind: Kind, size: int, rows: int, stride: int, tokens: int, experts: int) -> Any:
    """`find_max` of up to a vector's worth of rows."""
    maxima = stack(LANES, LANES, 4)
    for token in range(tokens):
        store(maxima + token * 4 * LANES, _max_by_lane(kind, size, rows + token * stride, experts))
    return _largest_of_each(maxima)


@traced
def _precise_terms(kind: Kind, address: Value, row_max: Value, count: Value) -> Value:
    terms = where(first_lanes(16, count), exp(load_floats(kind, 16, address, count) - row_max, NEGLIGIBLE), 0.0).to(F64)
    return terms[:8] + terms[8:]


@inlined
def precise_sum_exp(kind: Kind, size: int, row: int, experts: int, row_max: float) -> float:
    """For where the sum's last bits count: in ratings that meet a bias, and in a gradient that cancels."""
    sums = full(F64, 8, 0)
    for expert in range(0, experts, 16):
        sums += _precise_terms(kind, row + expert * size, row_max, min(16, experts - expert))
    return total(sums)


@traced
def _zeros(kind: Kind, like: Value) -> Value:
    return full(kind, like.lanes, 0)


@traced
def _add_run(totals: Value, sums: Value) -> Value:
    return totals + sums.to(F64)


def exp_factors(gaps: Value) -> tuple[Value, Value]:
    """Two vectors whose product is e^gap: less precise than `exp`, and leaving a sum the last multiplication."""
    gaps = maximum(NEGLIGIBLE, gaps)
    shifted = fma(gaps, math.log2(math.e), _ROUNDER)
    return polynomial(_EXP2_SERIES, fma(gaps, math.log2(math.e), _ROUNDER - shifted)), (shifted.view(I32) << 23).view(
        F32
    )


@traced
def _add_exp(
    kind: Kind, sums: Value, rows: Sequence[Value], maxima: Value, expert: Value, steps: int, count: Any = None
) -> Value:
    """Add `steps` vectors of each row in turn: twelve instructions a vector."""
    addresses = [row + (expert + step * LANES) * kind.size for step in range(steps) for row in rows]
    gaps = concatenate([load_floats(kind, LANES, address, count) for address in addresses]) - concatenate(
        [maxima] * steps
    )
    if count is not None:
        gaps = where(concatenate([first_lanes(LANES, count)] * len(rows)), gaps, NEGLIGIBLE)
    fractions, powers = exp_factors(gaps)
    for start in range(0, gaps.lanes, sums.lanes):
        sums = fma(fractions[start : start + sums.lanes], powers[start : start + sums.lanes], sums)
    return sums


@traced
def _narrowed(totals: Value) -> Value:
    return totals.to(F32)


@inlined
def _sum_by_lane(kind: Kind, size: int, rows: Any, maxima: Any, experts: int, steps: int, ahead: int) -> Any:
    """A vector for each of `rows`, side by side. Each has the same bits however many rows or `steps` there are."""
    totals, expert = _zeros(F64, maxima), 0
    while expert < experts:
        sums, stop = _zeros(F32, maxima), min(expert + RUN, experts)
        for offset in range(0, RUN * size if ahead else 0, LINE):
            prefetch(rows[0] + ahead + expert * size + offset, 2)
        while expert + steps * LANES <= stop:
            sums, expert = _add_exp(kind, sums, rows, maxima, expert, steps), expert + steps * LANES
        while expert < stop:
            sums, expert = _add_exp(kind, sums, rows, maxima, expert, 1, min(LANES, stop - expert)), expert + LANES
        totals = _add_run(totals, sums)
    return _narrowed(totals)


@inlined
def sum_exp(kind: Kind, size: int, row: int, experts: int, row_max: float, stride: int) -> Any:
    """Of one row. Memory is otherwise idle meanwhile, so the row `stride` bytes on is fetched."""
    return full(F64, 0, total(_sum_by_lane(kind, size, (row,), full(F32, LANES, row_max), experts, _CHAINS, stride)))


@traced
def _some_rows(rows: Value, stride: Value, tokens: Value, maxima: Value, first: Value) -> tuple[list[Value], Value]:
    some = [minimum(first + chain, tokens - 1) for chain in range(_CHAINS)]
    return [rows + token * stride for token in some], concatenate(
        [full(F32, LANES, read(F32, maxima, t)) for t in some]
    )


@traced
def _totals(partial: Value) -> Value:
    return by_halves(operator.add, _transposed(partial)).to(F64)


@inlined
def sum_exp_in_lanes(kind: Kind, size: int, rows: int, stride: int, tokens: int, experts: int, row_max: Any) -> Any:
    """`sum_exp` of up to a vector's worth of rows, bit for bit."""
    maxima, partial = stack(LANES, 4), stack(LANES, LANES, 4)
    store(maxima, row_max)
    for first in range(0, tokens, _CHAINS):
        some, their_maxima = _some_rows(rows, stride, tokens, maxima, first)
        store(partial + first * 4 * LANES, _sum_by_lane(kind, size, some, their_maxima, experts, 1, 0))
    return _totals(partial)
