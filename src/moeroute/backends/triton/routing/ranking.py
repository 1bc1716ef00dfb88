"""Finding the best columns of each row of a tile, through unsigned sort keys that order as the gate ranks."""

import triton
import triton.language as tl

from moeroute.backends.triton.floats import in_pairs, log2
from moeroute.backends.triton.target import INTERPRETED

EXCLUDED = tl.constexpr(0)  # Below the key of every float, even without its low 22 bits.
_SIGN = tl.constexpr(-(2**31))
_LONGEST_UNROLLED = tl.constexpr(16)


@triton.jit
def to_sort_keys(values: tl.tensor) -> tl.tensor:
    # Adding 0 turns -0.0 into 0.0 and, on a GPU, every NaN into the one with all bits but the sign set.
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    if INTERPRETED:
        bits = tl.where(values == values, bits, 0x7FFFFFFF)
    return (bits ^ ((bits >> 31) | _SIGN)).to(tl.uint32, bitcast=True)


@triton.jit
def from_sort_keys(keys: tl.tensor) -> tl.tensor:
    bits = keys.to(tl.int32, bitcast=True)
    return (bits ^ ((~bits >> 31) | _SIGN)).to(tl.float32, bitcast=True)


@triton.jit
def with_columns(keys: tl.tensor) -> tl.tensor:
    """Make the keys of a row distinct, and a tie go to the lower column:   [ high bits of the key | ~column ]"""
    WIDTH: tl.constexpr = keys.shape[1]
    return (keys | (WIDTH - 1)) ^ tl.arange(0, WIDTH)[None, :].to(tl.uint32)


@triton.jit
def column_of(packed: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return ~packed.to(tl.int32) & (WIDTH - 1)


@triton.jit
def _take_best(packed: tl.tensor, K: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The K largest of each row's distinct keys, falling, and the key that follows each of them."""
    j = tl.arange(0, SLOTS)[None, :]
    best = tl.max(packed, 1, keep_dims=True)
    taken = tl.zeros((packed.shape[0], SLOTS), tl.uint32)
    following = taken
    for step in tl.range(K, loop_unroll_factor=K if K <= _LONGEST_UNROLLED else 1):
        taken = tl.where(j == step, best, taken)
        # Keys below the last one wrap round to the top, in order, so none has to be struck out.
        best += tl.max(packed + (0 - best), 1, keep_dims=True)
        following = tl.where(j == step, best, following)
    return taken, following


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(flags.to(tl.int32), 1), 0) != 0


@triton.jit
def _settle_ties(keys: tl.tensor, taken: tl.tensor, following: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The columns of `taken`, after ranking again by their low bits any neighbours that agree in the high ones."""
    WIDTH: tl.constexpr = keys.shape[1]
    LOW: tl.constexpr = WIDTH - 1
    SLOTS: tl.constexpr = taken.shape[1]
    chosen = column_of(taken, WIDTH)
    tied = ((taken ^ following) < WIDTH) & (tl.arange(0, SLOTS)[None, :] < K)
    if _any(tied):
        # Floats that were widened from 16 bits tie often, but have nothing more to tell.
        low_bits = tl.where(keys == EXCLUDED, 0, from_sort_keys(keys).to(tl.int32, bitcast=True) & LOW)
        tied &= tl.max(low_bits, 1, keep_dims=True) != 0
        while _any(tied):
            ceiling = tl.max(tl.where(tied, taken | LOW, 0), 1, keep_dims=True)
            floor = ceiling - WIDTH
            # Keys above the tie stay above it and those below stay below, so it keeps its places in the order.
            clamped = tl.minimum(tl.maximum(keys, floor) - floor, WIDTH + 1)
            again, _ = _take_best(with_columns(clamped * WIDTH), K, SLOTS)
            settled = (taken | LOW) == ceiling
            chosen = tl.where(settled, column_of(again, WIDTH), chosen)
            tied &= ~settled
    return chosen


@triton.jit
def best_columns(keys: tl.tensor, K: tl.constexpr, SLOTS: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    """Each row's K best columns, in order. NARROW keys come from 16-bit floats, so their low bits tell nothing."""
    taken, following = _take_best(with_columns(keys), K, SLOTS)
    return column_of(taken, keys.shape[1]) if NARROW else _settle_ties(keys, taken, following, K)


@triton.jit
def _rate_groups(keys: tl.tensor, GROUPS: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    """The sum of the TOP best values in each of GROUPS runs of columns, by a knock-out of neighbours."""
    best, second = keys, tl.zeros_like(keys)
    for _ in tl.static_range(log2(keys.shape[1] // GROUPS)):
        second = tl.maximum(tl.min(in_pairs(best), 2), tl.max(in_pairs(second), 2))
        best = tl.max(in_pairs(best), 2)
    return best if TOP == 1 else to_sort_keys(from_sort_keys(best) + from_sort_keys(second))


@triton.jit
def keep_best_groups(keys: tl.tensor, rating_keys: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Exclude the keys outside the best groups."""
    GROUPS: tl.constexpr = G.width // G.group_width
    group = tl.arange(0, GROUPS)[None, :]
    mine = tl.where(group < G.groups, _rate_groups(rating_keys, GROUPS, G.group_top), EXCLUDED)
    theirs = mine[:, :, None]
    beaten = (theirs > mine[:, None, :]) | ((theirs == mine[:, None, :]) & (group[:, :, None] < group[:, None, :]))
    kept = tl.sum(tl.where(tl.sum(beaten.to(tl.int32), 1) < G.kept_groups, 1 << group, 0), 1, keep_dims=True)
    return tl.where((kept >> (tl.arange(0, G.width)[None, :] // G.group_width)) & 1 != 0, keys, EXCLUDED)


@triton.jit
def _merge_runs(keys: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Sort each bitonic run of 2^LEVEL keys of a row: falling, rising, falling and so on."""
    WIDTH: tl.constexpr = keys.shape[1]
    column = tl.arange(0, WIDTH)[None, :]
    for step in tl.static_range(LEVEL - 1, -1, -1):
        pairs = tl.reshape(keys, (WIDTH >> (step + 1), 2, 1 << step))
        partner = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)
        takes_lower = (((column >> step) ^ (column >> LEVEL)) & 1) != 0
        keys = tl.where((keys > partner) == takes_lower, partner, keys)
    return keys


@triton.jit
def sort_best(keys: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The SLOTS largest keys of a single row, falling. `tl.topk` does the same, but takes minutes to interpret."""
    LEVELS: tl.constexpr = log2(SLOTS)
    for level in tl.static_range(1, LEVELS + 1):
        keys = _merge_runs(keys, level)
    for _ in tl.static_range(log2(keys.shape[1]) - LEVELS):
        # The larger of each two keys that face each other in a falling and a rising run are the best half, and bitonic.
        best_half = tl.max(tl.reshape(keys, (keys.shape[1] // (2 * SLOTS), 2, SLOTS)), 1)
        keys = _merge_runs(tl.reshape(best_half, (1, keys.shape[1] // 2)), LEVELS)
    return keys
