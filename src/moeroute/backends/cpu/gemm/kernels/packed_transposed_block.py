"""The block product for a packed weight's transpose, which carries gradients through it.

A panel's rows are now K. Decoded, they fill vectors along K, so a piece at a time becomes an ordinary floating matrix.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.gemm.kernels.decoders import DECODERS, Layout
from moeroute.backends.cpu.jit.floats import KINDS, split_pairs, store_floats
from moeroute.backends.cpu.jit.memory import call_at, prefetch, read, stack, write
from moeroute.backends.cpu.jit.target import NATIVE_LANES as LANES
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, I32, I64, Value
from moeroute.backends.cpu.limits import BLOCK_K_BYTES, BLOCK_M, LINE, PANEL_BYTES
from moeroute.backends.formats import CHUNK_K, PANEL_N

_PANELS_AHEAD = 4


def build(dtype: str, *described: Any) -> Callable[..., None]:
    kind, layout = KINDS[dtype], Layout(*described)
    decoder, size, chunk_bytes = DECODERS[layout.name], kind.size, layout.chunk_bytes
    piece, piece_stride, group_size = BLOCK_K_BYTES // size, BLOCK_K_BYTES + LINE, layout.weights_group

    @traced
    def decode_chunk(out: Value, panel: Value, chunk: Value, group: Value, groups: Value) -> None:
        for row in range(0, PANEL_N, LANES):
            scales = layout.scales(panel, group, row)
            zeros = layout.zeros(panel, groups, group, row) + decoder.offset if layout.has_zeros else decoder.offset
            for k in range(CHUNK_K):
                if decoder.is_integer:
                    value = ((decoder.step(chunk, k & -4, row).view(I32) << 24 - k % 4 * 8) >> 24).to(F32) - zeros
                else:
                    value = split_pairs(decoder.step(chunk, k & -2, row))[k % 2]
                store_floats(kind, out + (k * piece_stride + row * size), value * decoder.unit * scales)

    def block(
        sums: int,
        scratch: int,
        rows: int,
        m: int,
        first: int,
        after: int,
        column: int,
        width: int,
        stride: int,
        n: int,
        k: int,
        adapts: int,
        inner: int,
    ) -> None:
        """`first` is the whole matrix, and `column` a multiple of a chunk."""
        decoded, listed = scratch + PANEL_BYTES, stack(BLOCK_M, 16)
        groups, values = (n + group_size - 1) // group_size, stride - (n + CHUNK_K - 1) // CHUNK_K * chunk_bytes
        for start in range(0, k, piece):
            length = min(piece, k - start)
            for row in range(0, length, PANEL_N):
                panel = first + (start + row) // PANEL_N * stride
                for at in range(0, width, CHUNK_K):
                    chunk = panel + values + (column + at) // CHUNK_K * chunk_bytes
                    for line in range(0, chunk_bytes, LINE):
                        prefetch(chunk + _PANELS_AHEAD * stride + line)
                    decode_chunk(
                        decoded + at * piece_stride + row * size, panel, chunk, (column + at) // group_size, groups
                    )
            for i in range(m):
                write(I64, listed, i, read(I64, rows, i) + start * size)
            call_at(inner, sums, scratch, listed, m, decoded, decoded, 0, width, piece_stride, n, length, adapts, 0)

    return block
