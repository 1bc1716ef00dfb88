"""Quantised matrices as checkpoints store them: values, and a scale for each block of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.backends.formats import CHUNK_K, PANEL_N, Codes
from moeroute.hf.checkpoints.files import Stored
from moeroute.ops.quantization import from_codes
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError, invalid

Shape = tuple[int, ...]
Parts = dict[str, Stored]
"""What a checkpoint holds for one parameter, by the suffix that each part adds to its name."""


class Scheme(NamedTuple):
    format: str
    block_n: int | None = 1
    """The rows that share a scale. None is all of them."""
    block_k: int | None = None
    has_zeros: bool = False

    def scale_shape(self, shape: Shape) -> Shape:
        *experts, n, k = shape
        return (*experts, -(-n // (self.block_n or n)), -(-k // (self.block_k or k)))

    def __str__(self) -> str:
        blocks = f"{self.block_n or 'N'} x {self.block_k or 'K'}"
        return f"{self.format} with a scale{' and a zero point' * self.has_zeros} for each {blocks}"


class Encoded(NamedTuple):
    name: str
    shape: Shape
    scheme: Scheme
    read: Callable[[int | None], Codes]
    """One matrix [N, K]: an expert's if there are several. Scales and zeros come one for each block, in any shape."""

    @property
    def is_servable(self) -> bool:
        size = self.scheme.block_k
        return size is None or size >= self.shape[-1] or size % CHUNK_K == 0

    def transposed(self) -> "Encoded":
        *experts, n, k = self.shape
        scheme, blocks = self.scheme, self.scheme.scale_shape((n, k))

        def read(expert: int | None) -> Codes:
            values, scales, zeros = self.read(expert)
            return Codes(values.T, scales.reshape(blocks).T, None if zeros is None else zeros.reshape(blocks).T)

        swapped = scheme._replace(block_n=scheme.block_k, block_k=scheme.block_n)
        return Encoded(self.name, (*experts, k, n), swapped, read)

    def codes(self, expert: int | None = None) -> Codes:
        """With scales and zeros for every row."""
        values, scales, zeros = self.read(expert)
        n, blocks = self.shape[-2], self.scheme.scale_shape(self.shape[-2:])

        def by_row(part: Tensor) -> Tensor:
            return part.reshape(blocks).repeat_interleave(min(self.scheme.block_n or n, n), 0)[:n]

        if self.scheme.format == "mxfp4":
            scales = scales.view(torch.uint8)
        elif scales.dtype not in FLOATING.members:  # Bytes are exponents.
            scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        return Codes(values, by_row(scales), None if zeros is None else by_row(zeros))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """For a matrix that has to be floating, whatever its blocks."""
        if self.is_servable:
            return pack([self], None, dtype).dequantize(dtype)
        values, scales, zeros = self.codes()
        if not scales.isfinite().all():
            raise invalid(f"the scales of {self.name}", "finite", "NaN or infinite")
        group = torch.arange(self.shape[1]) // (self.scheme.block_k or self.shape[1])
        return ((values.float() - (0 if zeros is None else zeros[:, group])) * scales[:, group]).to(dtype)


def pack(parts: list[Encoded], expert: int | None, dtype: torch.dtype) -> QuantizedWeight:
    """The matrix that has the rows of each of `parts` in turn, value for value. They are of one scheme."""
    format, block_n, block_k, has_zeros = parts[0].scheme
    values, scales, zeros = zip(*(part.codes(expert) for part in parts), strict=True)
    codes = Codes(torch.cat(values), torch.cat(scales), torch.cat(zeros) if has_zeros else None)
    starts = [part.shape[-2] for part in parts[:-1]]
    if format == "fp8" and block_n is not None and all(rows % PANEL_N == 0 for rows in (block_n, *starts)):
        codes = codes._replace(scales=codes.scales[::PANEL_N])
    return from_codes(format, codes, block_k, dtype, " and ".join(part.name for part in parts))


def check_servable(parts: list[Encoded]) -> None:
    """The matrices of one parameter must have one scheme, which our products can compute with."""
    first = parts[0]
    if not first.is_servable:
        raise ArgumentError(f"{first.name} is {first.scheme}, but a scale must cover {CHUNK_K} inputs or a multiple")
    for part in parts:
        if part.scheme != first.scheme:
            raise ArgumentError(f"{part.name} is {part.scheme}, but {first.name} is {first.scheme}")


def stacked(name: str, experts: int, matrix: Callable[[int], Tensor]) -> Tensor:
    """`torch.stack`, without all its inputs at once."""
    first = matrix(0)
    if not isinstance(first, QuantizedWeight):
        out = first.new_empty(experts, *first.shape)
        for expert in range(experts):
            out[expert] = matrix(expert) if expert else first
        return out
    packed = first.packed.new_empty(experts, *first.packed.shape)
    for expert in range(experts):
        weight: Any = matrix(expert) if expert else first
        if weight.packing != first.packing:
            types = weight.packing.scale_dtype, first.packing.scale_dtype
            raise ArgumentError(f"the scales of {name} are {types[0]} in expert {expert}, but {types[1]} in expert 0")
        packed[expert] = weight.packed
    return first.like(packed)


def required(name: str, parts: Parts, suffix: str) -> Stored:
    if suffix not in parts:
        present = next(iter(parts.values()))
        raise ArgumentError(f"the checkpoint has {present.name} ({present.dtype}), but lacks {name}{suffix}")
    return parts[suffix]


def checked(stored: Stored, shape: Shape, *dtypes: torch.dtype) -> Stored:
    if dtypes and stored.dtype not in dtypes:
        raise invalid(stored.name, " or ".join(map(str, dtypes)), stored.dtype)
    if stored.shape != shape:
        raise invalid(stored.name, f"of shape {list(shape)}", list(stored.shape))
    return stored


def has_blocks(stored: Stored, scheme: Scheme, shape: Shape) -> bool:
    """Whether there is a number for each block. Where it has a whole row or matrix, those axes may be left out."""
    *experts, rows, columns = scheme.scale_shape(shape)
    forms = [(*experts, rows, columns)]
    if scheme.block_k is None:
        forms += [(*experts, rows), *([tuple(experts)] if scheme.block_n is None else [])]
    return stored.shape in forms


def checked_scales(stored: Stored, scheme: Scheme, shape: Shape) -> Stored:
    if scheme.format == "mxfp4":
        return checked(stored, scheme.scale_shape(shape), torch.uint8, torch.float8_e8m0fnu)
    if not stored.dtype.is_floating_point and stored.dtype != torch.uint8:
        raise invalid(stored.name, "floating", stored.dtype)
    if not has_blocks(stored, scheme, shape):
        raise invalid(stored.name, f"of shape {list(scheme.scale_shape(shape))} for {scheme}", list(stored.shape))
    return stored


def split_nibbles(packed: Tensor) -> Tensor:
    """Two values for each byte along the last axis, the low half first."""
    pairs = packed.view(torch.uint8).to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def join_nibbles(values: Tensor) -> Tensor:
    return values[..., ::2] | values[..., 1::2] << 4
