"""The experts' weight gradients: for each expert a GEMM whose K is its run of rows."""

import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import GroupedOuterLaunch
from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.gemm.tiling import REGISTERS, Tiling, multiply_add
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.private import loop_bound
from moeroute.backends.triton.target import vector_width
from moeroute.runtime.metadata import Rows

_TILING = Tiling(128, 128, 128, 4, 8)


@Kernel
def _grouped_outer(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    left_stride: tl.int64,
    right_stride: tl.int64,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    down: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    expert = tl.program_id(0) // (down * across)
    m = tl.program_id(0) // across % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start = tl.load(offsets + expert - 1, expert > 0, other=0)
    K = tl.load(offsets + expert) - start
    k = tl.arange(0, BLOCK_K)
    left += (start.to(tl.int64) + k[None, :]) * left_stride + m
    right += (start.to(tl.int64) + k[:, None]) * right_stride + n
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in tl.range(0, loop_bound(K), BLOCK_K, num_stages=STAGES):
        within = k < K - first
        a_tile = tl.load(left, (m < M) & within[None, :], other=0.0)
        acc = multiply_add(a_tile, tl.load(right, within[:, None] & (n < N), other=0.0), acc)
        left, right = left + BLOCK_K * left_stride, right + BLOCK_K * right_stride
    store_float(out + (expert.to(tl.int64) * M + m) * N + n, acc, (m < M) & (n < N))


def grouped_outer(experts: int, left: Rows, right: Rows) -> GroupedOuterLaunch:
    m, n, itemsize = left.shape[1], right.shape[1], left.itemsize
    vector = vector_width(itemsize, left.row_stride, right.row_stride, m, n)
    tiling = _TILING.fit(itemsize, vector)
    multiples = dict.fromkeys(("left", "right", "out", "left_stride", "right_stride"), vector)
    run = _grouped_outer.variant(tiling.warps, multiples, REGISTERS, M=m, N=n, **tiling.constants(itemsize)).bind(
        left.device,
        "left right offsets out",
        left=left,
        right=right,
        offsets=int32,
        out=left.dtype,
        left_stride=left.row_stride,
        right_stride=right.row_stride,
    )
    programs = experts * -(-m // tiling.block_m) * -(-n // tiling.block_n)

    def launch(left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
        run(programs, left, right, offsets, out)

    return launch
