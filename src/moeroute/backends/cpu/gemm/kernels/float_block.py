"""The block product for floating weights.

A block product is the seam between the GEMM and a weight format. It is compiled on its own and called by address, so a
new format compiles no epilogue again, nor a new epilogue any format. Its parameters are always these:

    sums     float32 [m, width], SUMS_STRIDE apart. Up to BLOCK_N columns may be written. They are zero, for integer
             blocks overwrite them; only a floating block can be given a product to add to.
    scratch  twice PANEL_BYTES
    rows     the addresses of `m` rows, and then a tile's worth of any others
    first    the weights of `column`, the first of `width`. `after` is that of the next block, to be prefetched.
    stride   in bytes, between the rows of the weights as they are stored
    n, k     the whole matrix's size
    adapts   whether the order of the sums may depend on `m`
    inner    another block product, for one that only decodes
"""

from collections.abc import Callable

from moeroute.backends.cpu.gemm.kernels.dot_tiles import TILE_M, build_dot_product
from moeroute.backends.cpu.gemm.kernels.outer_tiles import build_outer_product
from moeroute.backends.cpu.jit.floats import KINDS
from moeroute.backends.cpu.limits import BLOCK_K_BYTES, LINE, PACKED_M


def build(dtype: str, stored_dtype: str, transposed: bool) -> Callable[..., None]:
    """The weights are rounded from `stored_dtype` to the rows' `dtype`. `transposed` ones are stored as [K, N]."""
    kind, stored = KINDS[dtype], KINDS[stored_dtype]
    size, line, block_k = stored.size, LINE // kind.size, BLOCK_K_BYTES // kind.size
    dot_product, outer_product = build_dot_product(kind, stored), build_outer_product(kind, stored, transposed)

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
        # The form depends on the column, not on the thread that has it, so that the bits do not either.
        wide = width if transposed else width & -16 if adapts and m >= PACKED_M else 0
        # The fewer the rows, the more of each fits in the cache, and memory is fastest when read straight through.
        longest = block_k if transposed or (adapts and m >= PACKED_M) else k if adapts and m <= TILE_M else 2 * block_k
        panels = max(1, (k + longest - 1) // max(longest, 1))
        length = ((k + panels - 1) // panels + line - 1) & -line
        k_step, start = stride if transposed else size, 0
        while start < k:
            span, panel = min(length, k - start), first + start * k_step
            upcoming = panel + span * k_step if start + span < k else after
            lines = span & -line
            if wide and lines:
                outer_product(sums, rows, m, start, lines, panel, stride, wide, upcoming, scratch)
            if wide and lines < span:
                tail = panel + lines * k_step
                outer_product(sums, rows, m, start + lines, span - lines, tail, stride, wide, upcoming, scratch)
            if not transposed and wide < width:
                dot_product(
                    sums + 4 * wide, rows, m, start, span, panel + wide * stride, stride, width - wide, upcoming
                )
            start += span

    return block
