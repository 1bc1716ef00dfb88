"""Sums of a format's steps times a row's, by the best instruction that the processor has. Integer sums are exact."""

from collections.abc import Sequence

from moeroute.backends.cpu.gemm.kernels.decoders import Decoder
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.integers import (
    IN_PAIRS,
    add_pairs,
    dot_fours,
    dot_pairs,
    magnitude,
    pinned,
    with_sign_of,
)
from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.values import F32, I8, I32, Value, fma, full, pair_dot
from moeroute.backends.formats import CHUNK_K

Columns = Sequence[tuple[Value, int]]
"""For each vector of a tile, its panel's chunk and its first row there."""


def offset_of(decoder: Decoder) -> int:
    """By how much each value is too large in `add_chunk`'s products. VNNI wants one side unsigned."""
    return 128 if target.VNNI and not decoder.largest else decoder.offset


def add_chunk(decoder: Decoder, sums: Sequence[Value], rows: Sequence[Value], columns: Columns) -> list[Value]:
    """`sums`, row by row, plus the products of a chunk of K."""
    if not decoder.is_integer:
        return _add_floats(decoder, list(sums), rows, columns)
    # Products of small bytes can be added in 16 bits for a few steps, which halves the multiplications.
    steps = 1 << (32767 // (2 * 127 * decoder.largest)).bit_length() - 1 if decoder.largest else 1
    sums, shorts = list(sums), list(sums)
    for step, k in enumerate(range(0, CHUNK_K, 4)):
        weights = [decoder.step(chunk, k, row) for chunk, row in columns]
        if offset_of(decoder) != decoder.offset:
            weights = [weight ^ -128 for weight in weights]
        values = (full(I32, LANES, load(I32, 0, row + k)).view(I8) for row in rows)
        for i, (value, weight) in enumerate((value, weight) for value in values for weight in weights):
            if not IN_PAIRS:
                sums[i] = dot_fours(weight, value, sums[i])
                continue
            pairs = dot_pairs(
                *((weight, value) if decoder.largest else (magnitude(weight), with_sign_of(value, weight)))
            )
            shorts[i] = pinned(shorts[i] + pairs) if step % steps else pairs
            if (step + 1) % steps == 0:
                sums[i] = pinned(sums[i] + add_pairs(shorts[i]))
    return sums


def _add_floats(decoder: Decoder, sums: list[Value], rows: Sequence[Value], columns: Columns) -> list[Value]:
    """The rows are float32, or bfloat16 where the processor multiplies pairs of those. Every e4m3 is one exactly."""
    paired = target.BFLOAT16_DOT
    for word, k in enumerate(range(0, CHUNK_K, 1 + paired)):
        weights = [decoder.step(chunk, k, row) for chunk, row in columns]
        if paired:
            odd = (decoder.step(chunk, k + 1, row).view(I32) for chunk, row in columns)
            weights = [low.view(I32).unsigned_shift(16) | high for low, high in zip(weights, odd, strict=True)]
        values = (full(F32, LANES, load(F32, 0, row + 4 * word)) for row in rows)
        terms = ((value, weight) for value in values for weight in weights)
        sums = [(pair_dot if paired else fma)(*term, total) for term, total in zip(terms, sums, strict=True)]
    return sums
