"""A tile of weights [N, K], from a floating tensor with any strides or decoded from the layout in `formats.py`."""

import dataclasses
import math

import torch
import triton
import triton.language as tl

from moeroute.backends import formats
from moeroute.backends.formats import Format, matrices_of
from moeroute.backends.triton.floats import round_to, round_to_tf32, widen
from moeroute.backends.triton.gemm.decoding import decode, decode_exponents, for_arithmetic, shuffled
from moeroute.backends.triton.gemm.tiling import below
from moeroute.runtime.metadata import Meta

LONGEST_SCALED_STEP = 128
_PANEL = tl.constexpr(formats.PANEL_N)
_SCALE_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.uint8: tl.uint8,
}


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Format` as a kernel's constant. Its N and K are as stored, and padded."""

    name: tl.constexpr
    per_word: int
    n: int
    k: int
    group_size: int
    scale_type: tl.constexpr
    scale_bytes: int
    shares_scales: bool
    zeros_offset: int | None
    values_offset: int
    panel_bytes: int

    @classmethod
    def of(cls, format: Format) -> "Packing":
        return cls(
            tl.constexpr(format.name),
            32 // formats.BITS[format.name],
            format.panels * formats.PANEL_N,
            format.padded_k,
            format.group_size,
            tl.constexpr(_SCALE_TYPES[format.scale_dtype]),
            format.scale_dtype.itemsize,
            format.shares_scales,
            format.zeros_offset if format.has_zeros else None,
            format.values_offset,
            format.panel_bytes,
        )


@dataclasses.dataclass(frozen=True)
class Weights:
    """`formats.Matrices` as a kernel's constant, and the order in which tiles take their N rows."""

    experts: int
    n: int
    k: int
    expert_stride: int
    n_stride: int
    k_stride: int
    packing: Packing | None
    transposes: bool
    scaled: tl.constexpr  # What the scales multiply: the "values", each "step" of the sum, or the whole "sum".
    strip: int  # Unless 0, tiles take this many rows from the first half of N and from the second by turns.
    shuffles: bool = False  # Tiles have K in the order of `shuffled`.

    @classmethod
    def of(cls, format: Format, weight: Meta, dtype: torch.dtype, transposes: bool, strip: int) -> "Weights":
        packing = Packing.of(format) if format.is_packed else None
        if packing and transposes and strip:
            raise NotImplementedError("the transposes of packed weights cannot be taken in halves")
        scaled = _what_to_scale(format, dtype) if packing and not transposes else "values"
        return cls(*matrices_of(format, weight, transposes), packing, transposes, tl.constexpr(scaled), strip)


def _what_to_scale(format: Format, dtype: torch.dtype) -> str:
    """Values are quick to scale only where all is bfloat16. Sums are, if no step along K leaves its group."""
    if format.groups == 1:
        return "sum"
    is_bfloat16 = dtype is torch.bfloat16 and format.scale_dtype in (torch.bfloat16, torch.uint8)
    return "values" if is_bfloat16 or format.group_size % LONGEST_SCALED_STEP else "step"


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.jit
def tile_rows(block: tl.tensor, N: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    place = tl.arange(0, N)
    if W.strip == 0:
        n = block * N + place
    else:
        ALIGNED: tl.constexpr = _gcd(W.strip, W.n // 2)
        n = block * (N // 2) + place // (2 * W.strip) * W.strip + place % W.strip + place // W.strip % 2 * (W.n // 2)
        n = tl.max_contiguous(tl.multiple_of(n, ALIGNED), ALIGNED)
    return n


@triton.jit
def tile_columns(step: tl.tensor, K: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    k = step * K + tl.arange(0, K)
    if W.shuffles:
        k = tl.max_contiguous(tl.multiple_of(step * K + shuffled(tl.arange(0, K)), 2), 2)
    return k


@triton.jit
def load_weights(
    matrix: tl.tensor,
    block: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """The `block`-th tile along N and the `step`-th along K, for rows of DTYPE. Past the edges it is finite."""
    if W.packing is None:
        n, k = tile_rows(block, N, W)[:, None], tile_columns(step, K, W)[None, :]
        cells = matrix + n.to(tl.int64) * W.n_stride + k.to(tl.int64) * W.k_stride
        tile = round_to(tl.load(cells, below(n, W.n, N) & below(k, W.k, K), other=0.0), DTYPE)
    else:
        if W.transposes:
            tile = tl.trans(_dequantize(matrix, step, block, DTYPE, K, N, W))
        else:
            tile = _dequantize(matrix, block, step, DTYPE, N, K, W)
        NEEDS_RANGE: tl.constexpr = tl.float16 == DTYPE and W.scaled == "values"
        tile = round_to_tf32(widen(tile)) if NEEDS_RANGE else round_to(tile, DTYPE)
    return tile


@triton.jit
def scales_of_sums(
    panels: tl.tensor, block: tl.tensor, first: tl.tensor, N: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """What `load_weights` has left out of the steps from column `first` on."""
    n = tile_rows(block, N, W)[:, None]
    return widen(_load_scales(panels, n, first // W.packing.group_size, n < W.packing.n, W))


@triton.jit
def _in_panels(n: tl.tensor, column: tl.tensor, BYTES: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Places in a part of the panels that is laid out [columns][16], in elements of this many BYTES."""
    start = (n // _PANEL).to(tl.int64) * (W.packing.panel_bytes // BYTES) + n % _PANEL
    if W.strip != 0:  # The compiler loses track at the remainder.
        ALIGNED: tl.constexpr = _gcd(W.strip, W.n // 2)
        start = tl.max_contiguous(tl.multiple_of(start, (ALIGNED, 1)), (ALIGNED, 1))
    return start + column * _PANEL


@triton.jit
def _load_scales(panels: tl.tensor, n: tl.tensor, group: tl.tensor, exists: tl.tensor, W: tl.constexpr) -> tl.tensor:
    P: tl.constexpr = W.packing
    if P.shares_scales:
        places = (n // _PANEL).to(tl.int64) * (P.panel_bytes // P.scale_bytes) + group
    else:
        places = _in_panels(n, group, P.scale_bytes, W)
    # Only loads of a word or more a thread are made stages ahead, and a row may have two threads.
    # In a transposed tile, taking words apart would keep the compiler from decoding in registers.
    if W.transposes or (P.scale_bytes == 4 or places.shape[1] * P.scale_bytes >= 8):
        scales = tl.load(panels.to(tl.pointer_type(P.scale_type)) + places, exists, other=0.0)
    else:
        words = tl.load(panels.to(tl.pointer_type(tl.uint32)) + (places * P.scale_bytes >> 2), exists, other=0)
        words >>= (places.to(tl.uint32) * P.scale_bytes & 3) * 8
        scales = words.to(tl.uint8 if P.scale_bytes == 1 else tl.uint16).to(P.scale_type, bitcast=True)
    return decode_exponents(scales) if P.name == "mxfp4" else scales


@triton.jit
def _dequantize(
    panels: tl.tensor,
    block: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """A tile of the matrix as it is stored, in bfloat16 or float32."""
    P: tl.constexpr = W.packing
    WORDS: tl.constexpr = K // P.per_word
    n, word = tile_rows(block, N, W)[:, None], step * WORDS + tl.arange(0, WORDS)[None, :]
    words = (panels + P.values_offset).to(tl.pointer_type(tl.uint32)) + _in_panels(n, word, 4, W)
    tile = decode(tl.load(words, (n < P.n) & below(word, P.k // P.per_word, WORDS), other=0), W)

    # Values that are sure to share a group. Given one scale a row, the compiler would not decode in registers.
    MOST: tl.constexpr = K // 2 if W.scaled == "values" else K
    SPAN: tl.constexpr = MOST if P.group_size >= P.k else _gcd(MOST, P.group_size)
    first = step * K + tl.arange(0, K // SPAN)[None, :] * SPAN
    group, exists = first // P.group_size, (n < P.n) & below(first, P.k, K)
    tile = tl.reshape(tile, (N, K // SPAN, SPAN))
    if P.zeros_offset is not None:
        zeros = tl.load(panels + P.zeros_offset + _in_panels(n, group, 1, W), exists, other=0)
        tile -= zeros.to(tl.int8).to(tl.float32).to(tile.dtype)[:, :, None]
    if W.scaled == "values":
        scales = _load_scales(panels, n, group, exists, W)[:, :, None]
        # A product in bfloat16 is quicker, and loses nothing if that is the rows' type or the scale is a power of two.
        if P.name == "mxfp4" or (scales.dtype == tl.bfloat16 and tl.bfloat16 == DTYPE):
            tile = round_to(tile * for_arithmetic(scales), tl.bfloat16)
        else:
            tile = widen(tile) * widen(scales)
    return tl.reshape(tile, (N, K))
