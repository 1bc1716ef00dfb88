"""Each packed format's values, from memory to registers. `backends.formats` has the layout.

A decoder gives a step along K for a vector of a panel's rows. An integer's step is four bytes a lane, each a value plus
`offset`, so that small ones are not negative. A float's step is one float32.
"""

from collections.abc import Callable
from typing import NamedTuple

from moeroute.backends.cpu.jit.floats import KINDS, load_floats, widen
from moeroute.backends.cpu.jit.integers import look_up
from moeroute.backends.cpu.jit.memory import load
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.values import F16, F32, I8, I16, I32, Value, full, maximum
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
    """As the upper bits of a float16, whose conversion is right for subnormals too. That makes it 256 times smaller."""
    panel = (load(I8, PANEL_N, chunk + k * PANEL_N).to(I16) << 7) & ~0x4000
    return widen(F16, panel[row : row + LANES])


DECODERS = {
    "int8": Decoder(_int8),
    "int4": Decoder(_nibbles, offset=8, largest=15),
    "mxfp4": Decoder(_e2m1, offset=12, largest=24, unit=0.5),
    "fp8": Decoder(_e4m3, is_integer=False, unit=256.0),
}


class Layout(NamedTuple):
    """What is known of a `Format` at compile time. A `group_size` of 0 is a whole row."""

    name: str
    group_size: int
    scale_dtype: str
    shares_scales: bool
    has_zeros: bool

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
