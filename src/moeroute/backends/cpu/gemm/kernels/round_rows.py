"""Rows in the form that a packed format multiplies: groups of values, each followed by a trailer.

    integer formats  values from -127 to 127 | float32 scale | int32 -offset * their sum | float32 scale * their sum
    fp8              floating values | float32 scale, a power of two

The second number undoes the weights' offset, and the third their zero points. A group with a NaN or an infinity has a
scale of NaN.
"""

from collections.abc import Callable

from moeroute.backends.cpu.gemm.kernels.decoders import DECODERS, offset_of, row_kind
from moeroute.backends.cpu.gemm.kernels.runs import used_rows
from moeroute.backends.cpu.jit.floats import KINDS, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import total
from moeroute.backends.cpu.jit.memory import store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    F32,
    I16,
    I32,
    Value,
    across,
    fma,
    maximum,
    minimum,
    pairwise,
    shuffle,
)
from moeroute.backends.cpu.limits import GROUP_TRAILER
from moeroute.backends.protocol import ROUNDER

_SMALLEST = 2.0**-119  # 127 over this is still finite.


def build(dtype: str, name: str, group: int) -> Callable[..., None]:
    kind, decoder, out_kind = KINDS[dtype], DECODERS[name], row_kind(DECODERS[name])
    size, group_bytes = kind.size, group * out_kind.size + GROUP_TRAILER

    @traced
    def round_group(out: Value, source: Value, count: Value | None = None) -> None:
        counts = (None if count is None else minimum(maximum(count - at, 0), 16) for at in range(0, group, 16))
        vectors = [load_floats(kind, 16, source + 16 * size * i, lanes) for i, lanes in enumerate(counts)]
        # As integers, so that a NaN is the largest.
        largest = across(maximum, pairwise(maximum, [abs(vector).view(I32) for vector in vectors])).view(F32)
        largest, trailer = maximum(_SMALLEST, largest) + (largest - largest), out + group * out_kind.size
        if not decoder.is_integer:  # The weights are decoded tiny, so the rows make up for it.
            scale = (largest.view(I32) & 0x7F800000).view(F32)
            for i, vector in enumerate(vectors):
                store_floats(out_kind, out + 16 * out_kind.size * i, vector * (1.0 / scale) * decoder.unit)
            write(F32, trailer, 0, scale + (largest - largest))
            return
        values = [(fma(vector, 127.0 / largest, ROUNDER).view(I32) << 24) >> 24 for vector in vectors]
        order = [i & -4 | (i & 1) << 1 | (i & 2) >> 1 if out_kind is I16 else i for i in range(16)]
        for i, vector in enumerate(values):
            store(out + 16 * out_kind.size * i, shuffle(vector, vector, order).to(out_kind))
        scale, summed = largest * (decoder.unit / 127), total(pairwise(Value.__add__, values))
        write(F32, trailer, 0, scale)
        write(I32, trailer, 1, summed * -offset_of(decoder))
        write(F32, trailer, 2, scale * summed.to(F32))

    def round_rows(
        part: int,
        parts: int,
        source: Pointer,
        stride: int,
        out: Pointer,
        out_stride: int,
        row_count: int,
        k: int,
        offsets: OptionalPointer,
        experts: int,
    ) -> None:
        used, whole = used_rows(offsets, experts, row_count) if offsets else row_count, k // group
        for row in range(used * part // parts, used * (part + 1) // parts):
            values, rounded = source + row * stride * size, out + row * out_stride
            for i in range(whole):
                round_group(rounded + i * group_bytes, values + i * group * size)
            if whole * group < k:
                round_group(rounded + whole * group_bytes, values + whole * group * size, k - whole * group)

    return round_rows
