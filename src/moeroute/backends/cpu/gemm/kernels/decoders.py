"""Each packed format's values, from memory to registers. `backends.formats` has the layout.

A decoder gives a step along K for a vector of a panel's rows. An integer's step is four bytes a lane, each a value plus
`offset`, so that small ones are not negative. A float's step is a pair of bfloat16.
"""

from collections.abc import Callable
from typing import NamedTuple

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.floats import KINDS, load_floats
from moeroute.backends.cpu.jit.integers import IN_PAIRS, look_up
from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.values import BF16, F32, I8, I16, I32, Kind, Value, full, maximum, minimum, shuffle
from moeroute.backends.formats import BITS, CHUNK_K, E2M1, PANEL_N


class Decoder(NamedTuple):
    step: Callable[[Value, int, int], Value]
    """Takes a chunk's address, the position along K within it, and the panel's row."""
    is_integer: bool = True
    offset: int = 0
    largest: int = 0
    """Of the bytes, where they are never negative."""
    unit: float = 1.0
    """What a 1 stands for."""


def _int8(chunk: Value, k: int, row: int) -> Value:
    return load(I8, 4 * LANES, chunk + (k * PANEL_N + 4 * row))


def _nibbles(chunk: Value, k: int, row: int) -> Value:
    words = load(I32, LANES, chunk + (k // 8 * 4 * PANEL_N + 4 * row))
    return (words.unsigned_shift(k % 8) & 0x0F0F0F0F).view(I8)


def _e2m1(chunk: Value, k: int, row: int) -> Value:
    return look_up([int(2 * value) + 12 for value in E2M1], _nibbles(chunk, k, row))


def _e4m3(chunk: Value, k: int, row: int) -> Value:
    """Only shuffles within 16 bytes are cheap, so bytes become the upper bits of bfloat16 by a table and a shift.

    The table moves exponents up by 3, which leaves room to make the subnormals normal.
    """
    lanes = range(4 * LANES)
    codes = _int8(chunk, k & -4, row)
    codes = shuffle(codes, codes, (i & -16 | (i & 6) << 1 | (i & 8) >> 2 | i & 1 for i in lanes))  # By pair, then row.
    magnitudes, signs = codes & 0x7F, (codes.view(I16) >> 4).view(I8) & 8
    magnitudes += look_up([0, 7, 14, 17, 20, 21, 22, 23, *[24] * 8], minimum(magnitudes, 8))
    halves = shuffle(magnitudes, signs, ((i & -16) + 4 * (k & 2) + (i & 15) // 2 + i % 2 * len(lanes) for i in lanes))
    return halves.view(I32) << 4


DECODERS = {
    "int8": Decoder(_int8),
    "int4": Decoder(_nibbles, offset=8, largest=15),
    "mxfp4": Decoder(_e2m1, offset=12, largest=24, unit=0.5),
    "fp8": Decoder(_e4m3, is_integer=False, unit=2.0**117),
}


def row_kind(decoder: Decoder) -> Kind:
    """Of the values that multiply a format's. Of each four int16, the even ones come first."""
    if not decoder.is_integer:
        return BF16 if target.BFLOAT16_DOT else F32
    return I16 if IN_PAIRS and not decoder.largest else I8  # Two products of whole bytes would saturate 16 bits.


def offset_of(decoder: Decoder) -> int:
    """By how much each integer is too large when it is multiplied. VNNI wants one side unsigned."""
    return 128 if target.VNNI and not decoder.largest else decoder.offset


class Layout(NamedTuple):
    """What is known of a `Format` at compile time. A `group_size` of 0 is a whole row."""

    name: str
    group_size: int
    scale_dtype: str
    shares_scales: bool
    has_zeros: bool

    @property
    def weights_group(self) -> int:
        """What to divide a position along K by, for its group."""
        return self.group_size or 1 << 40

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_K * PANEL_N * BITS[self.name] // 8

    @property
    def scale_bytes(self) -> int:
        """Of one group of a panel."""
        return (1 if self.name == "mxfp4" else KINDS[self.scale_dtype].size) * (1 if self.shares_scales else PANEL_N)

    def scales(self, panel: Value, group: Value, row: int) -> Value:
        address = panel + group * self.scale_bytes
        if self.name == "mxfp4":
            return maximum(load(I8, LANES, address + row).unsigned_to(I32) << 23, 1 << 22).view(F32)
        kind = KINDS[self.scale_dtype]
        if self.shares_scales:
            return full(F32, LANES, load_floats(kind, 0, address))
        return load_floats(kind, LANES, address + row * kind.size)

    def zeros(self, panel: Value, groups: Value, group: Value, row: int) -> Value:
        return load(I8, LANES, panel + groups * self.scale_bytes + group * PANEL_N + row).to(F32)
