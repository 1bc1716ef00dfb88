"""How weights lie in memory. A quantised matrix [N, K] has one layout on every device, held as uint8 [panels, bytes].

A panel is 16 rows, so that a vector of 32-bit lanes holds a few values of each and no sum is folded across lanes:

    scales  [groups][16], or [groups] where the panel's rows share them
    zeros   [groups][16] int8, if the format has them
            padding to a whole line
    values  int8, fp8    [K / 4][16][4]
            int4, mxfp4  [K / 8][16][4]: byte i has value i in its low half and value i + 4 in its high half

N is padded to whole panels, and K to a multiple of 32, with zeros. int4 is stored plus 8.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeroute.runtime.cache import exact_key
from moeroute.runtime.metadata import Meta

PANEL_N = 16
CHUNK_K = 32
BITS = {"int8": 8, "int4": 4, "fp8": 8, "mxfp4": 4}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_LINE = 64


@exact_key
class Format(NamedTuple):
    """A weight is (value - zero) * scale. The default is no packing: a floating tensor, which describes itself."""

    name: str = "floating"
    n: int = 0
    k: int = 0
    group_size: int = 0  # Along K, in whole chunks. See `group_for`.
    scale_dtype: torch.dtype = torch.float32  # For mxfp4 uint8: the exponent plus 127.
    shares_scales: bool = False
    has_zeros: bool = False

    @property
    def is_packed(self) -> bool:
        return self.name != "floating"

    @property
    def is_by_row(self) -> bool:
        return self.group_size == group_for(self.k, None)

    @property
    def panels(self) -> int:
        return -(-self.n // PANEL_N)

    @property
    def padded_k(self) -> int:
        return -(-self.k // CHUNK_K) * CHUNK_K

    @property
    def groups(self) -> int:
        return -(-self.k // self.group_size)

    @property
    def zeros_offset(self) -> int:
        return self.groups * self.scale_dtype.itemsize * (1 if self.shares_scales else PANEL_N)

    @property
    def values_offset(self) -> int:
        return -(-(self.zeros_offset + self.has_zeros * self.groups * PANEL_N) // _LINE) * _LINE

    @property
    def panel_bytes(self) -> int:
        return self.values_offset + self.padded_k * PANEL_N * BITS[self.name] // 8


FLOATING = Format()


class Codes(NamedTuple):
    """A quantised weight as checkpoints think of it."""

    values: Tensor
    """[..., N, K]: int8, from -8 to 7 for int4; float8_e4m3fn; or for mxfp4 uint8, a position in `E2M1`."""
    scales: Tensor
    """[..., N, groups], or [..., panels, groups] where they are shared."""
    zeros: Tensor | None = None
    """int8 [..., N, groups]."""


class Matrices(NamedTuple):
    """The weights of a GEMM as it uses them, whose result has `n` columns. Strides are in the tensor's elements."""

    experts: int
    n: int
    k: int
    expert_stride: int
    n_stride: int
    k_stride: int


def group_for(k: int, size: int | None) -> int:
    """A `Format`'s group size. None is a whole row, which is never a usual size: short ones need no other kernel."""
    row = max(-(-k // CHUNK_K) * CHUNK_K, 160)
    return row if size is None or size >= row or size % CHUNK_K else int(size)


def matrix_shape(format: Format, weight: Meta | Tensor, transposes: bool = False) -> tuple[int, int]:
    n, k = (format.n, format.k) if format.is_packed else weight.shape[-2:]
    return (k, n) if transposes else (n, k)


def matrices_of(format: Format, weight: Meta, transposes: bool) -> Matrices:
    """A weight with two axes counts as one expert's. Packed ones have no stride but the first."""
    experts, expert_stride = (weight.shape[0], weight.strides[0]) if weight.ndim == 3 else (1, 0)
    n, k = matrix_shape(format, weight, transposes)
    n_stride, k_stride = (0, 0) if format.is_packed else weight.strides[-2:][:: -1 if transposes else 1]
    return Matrices(experts, n, k, expert_stride, n_stride, k_stride)


def pack(format: Format, codes: Codes) -> Tensor:
    values = _panels(pad(codes.values.view(torch.uint8), (0, format.padded_k - format.k)))
    if format.name == "int4":
        values = (values + 8) & 15
    values = _split_last(values, 4).view(torch.int32).squeeze(-1)
    if BITS[format.name] == 4:
        values = values[..., ::2] | values[..., 1::2] << 4

    packed = values.new_zeros((*values.shape[:-2], format.panel_bytes), dtype=torch.uint8)
    stored = _regions(format, packed)
    stored.values.copy_(values)
    stored.scales.copy_(codes.scales.unsqueeze(-2) if format.shares_scales else _panels(codes.scales))
    if stored.zeros is not None and codes.zeros is not None:
        stored.zeros.copy_(_panels(codes.zeros))
    return packed


def unpack(format: Format, packed: Tensor) -> Codes:
    values, scales, zeros = _regions(format, packed)
    if BITS[format.name] == 4:
        values = torch.stack([values, values >> 4], -1).flatten(-2) & 0x0F0F0F0F
    values = values.clone(memory_format=torch.contiguous_format).flatten(-3, -2)
    values = values.unsqueeze(-1).view(torch.uint8).flatten(-2)[..., : format.n, : format.k]
    if format.name != "mxfp4":
        values = values.view(torch.float8_e4m3fn if format.name == "fp8" else torch.int8)
    return Codes(
        values - 8 if format.name == "int4" else values,
        scales.flatten(-3, -2)[..., : format.n, :],
        None if zeros is None else zeros.flatten(-3, -2)[..., : format.n, :],
    )


def dequantize(format: Format, packed: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[..., N, K], as float32 products whatever the `dtype`."""
    values, scales, zeros = unpack(format, packed)
    if format.name == "mxfp4":
        values = torch.tensor(E2M1, device=packed.device)[values.int()]
        scales = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    if format.shares_scales:
        scales = scales.repeat_interleave(PANEL_N, -2)[..., : format.n, :]
    grouped = in_groups(values.float(), format.group_size)
    if zeros is not None:
        grouped -= zeros.unsqueeze(-1)
    return grouped.mul_(scales.unsqueeze(-1)).flatten(-2)[..., : format.k].to(dtype)


def in_groups(matrix: Tensor, size: int) -> Tensor:
    """[..., groups, size], with zeros to fill the last."""
    missing = -matrix.shape[-1] % size
    return _split_last(pad(matrix, (0, missing)) if missing else matrix, size)


def _split_last(matrix: Tensor, size: int) -> Tensor:
    return matrix.unflatten(-1, (matrix.shape[-1] // size, size))


def _panels(matrix: Tensor) -> Tensor:
    """[..., panels, 16, columns]."""
    matrix = pad(matrix, (0, 0, 0, -matrix.shape[-2] % PANEL_N)).contiguous()
    return matrix.unflatten(-2, (matrix.shape[-2] // PANEL_N, PANEL_N))


def _regions(format: Format, packed: Tensor) -> Codes:
    """Views [..., panels, rows, columns] of each part, where a column of values is a word."""

    def region(start: int, end: int, dtype: torch.dtype, rows: int = PANEL_N) -> Tensor:
        part = packed[..., start:end]
        return _split_last(part.view(dtype) if end > start else part.to(dtype), rows).mT

    zeros_end = format.zeros_offset + format.groups * PANEL_N
    return Codes(
        region(format.values_offset, format.panel_bytes, torch.int32),
        region(0, format.zeros_offset, format.scale_dtype, 1 if format.shares_scales else PANEL_N),
        region(format.zeros_offset, zeros_end, torch.int8) if format.has_zeros else None,
    )
