"""Rows in the form that a packed format multiplies: groups of values, each followed by a trailer.

    integer formats  int8 values | float32 scale | int32 -offset * their sum | float32 scale * their sum | unused
    fp8              float32 or bfloat16 values | unused

The second number undoes the weights' offset, and the third their zero points. A group with a NaN or an infinity has a
scale of NaN.
"""

from collections.abc import Callable

from moeroute.backends.cpu.gemm.kernels.chunk_products import offset_of
from moeroute.backends.cpu.gemm.kernels.decoders import DECODERS
from moeroute.backends.cpu.gemm.kernels.runs import used_rows
from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import KINDS, load_floats, store_floats
from moeroute.backends.cpu.jit.functions import total
from moeroute.backends.cpu.jit.memory import store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import BF16, F32, I8, I32, Kind, Value, across, fma, maximum, minimum, pairwise
from moeroute.backends.cpu.limits import GROUP_TRAILER

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.
_SMALLEST = 2.0**-119  # 127 over this is still finite.


def row_kind(name: str) -> Kind:
    return I8 if DECODERS[name].is_integer else BF16 if target.BFLOAT16_DOT else F32


def build(dtype: str, name: str, group: int) -> Callable[..., None]:
    kind, decoder, out_kind = KINDS[dtype], DECODERS[name], row_kind(name)
    size, group_bytes = kind.size, group * out_kind.size + GROUP_TRAILER

    @traced
    def round_group(out: Value, source: Value, count: Value | None = None) -> None:
        counts = (None if count is None else minimum(maximum(count - at, 0), 16) for at in range(0, group, 16))
        vectors = [load_floats(kind, 16, source + 16 * size * i, lanes) for i, lanes in enumerate(counts)]
        if out_kind is not I8:
            for i, vector in enumerate(vectors):
                store_floats(out_kind, out + 16 * out_kind.size * i, vector)
            return
        # As integers, so that a NaN is the largest.
        largest = across(maximum, pairwise(maximum, [abs(vector).view(I32) for vector in vectors])).view(F32)
        largest = maximum(_SMALLEST, largest) + (largest - largest)
        values = [(fma(vector, 127.0 / largest, _ROUNDER).view(I32) << 24) >> 24 for vector in vectors]
        for i, vector in enumerate(values):
            store(out + 16 * i, vector.to(I8))
        scale, summed = largest * (decoder.unit / 127), total(pairwise(Value.__add__, values))
        write(F32, out + group, 0, scale)
        write(I32, out + group, 1, summed * -offset_of(decoder))
        write(F32, out + group, 2, scale * summed.to(F32))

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
