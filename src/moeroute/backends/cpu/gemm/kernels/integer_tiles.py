"""Exact sums of an integer format's steps times a row's, by the best instruction that the processor has."""

from collections.abc import Sequence

from moeroute.backends.cpu.gemm.kernels.decoders import Decoder, offset_of, row_kind
from moeroute.backends.cpu.jit.integers import IN_PAIRS, dot_fours, dot_pairs, dot_shorts, pinned
from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.values import I16, I32, Value, full
from moeroute.backends.formats import CHUNK_K

Columns = Sequence[tuple[Value, int]]
"""For each vector of a tile, its panel's chunk and its first row there."""


def add_chunk(decoder: Decoder, sums: Sequence[Value], rows: Sequence[Value], columns: Columns) -> list[Value]:
    """`sums`, row by row, plus the products of a chunk of K."""
    kind, sums, shorts = row_kind(decoder), list(sums), list(sums)
    # Products of small bytes can be added in 16 bits for a few steps, which halves the multiplications.
    steps = 1 << (32767 // (2 * 127 * decoder.largest)).bit_length() - 1 if decoder.largest else 1
    for word, k in enumerate(range(0, CHUNK_K, 4 // kind.size)):
        weights = [decoder.step(chunk, k & -4, row) for chunk, row in columns]
        if kind is I16:
            weights = [(weight.view(I16) << (0 if k % 4 else 8)) >> 8 for weight in weights]
        elif offset_of(decoder) != decoder.offset:
            weights = [weight ^ -128 for weight in weights]
        values = (_word(row, word).view(kind) for row in rows)
        for i, (value, weight) in enumerate((value, weight) for value in values for weight in weights):
            if not IN_PAIRS:
                sums[i] = dot_fours(weight, value, sums[i])
            elif kind is I16:
                sums[i] = pinned(sums[i] + dot_shorts(weight, value))
            else:
                shorts[i] = pinned(shorts[i] + dot_pairs(weight, value)) if word % steps else dot_pairs(weight, value)
                if (word + 1) % steps == 0:
                    sums[i] = pinned(sums[i] + dot_shorts(shorts[i], full(I16, 2 * LANES, 1)))
    return sums


def _word(row: Value, position: int) -> Value:
    return full(I32, LANES, load(I32, 0, row + 4 * position))
