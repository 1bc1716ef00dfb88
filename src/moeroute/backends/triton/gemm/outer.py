"""The weights' gradients: for each expert a GEMM whose K is its run of rows."""

import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import OuterLaunch, OuterSpec
from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.gemm.runs import run_of_expert, source_of
from moeroute.backends.triton.gemm.tiling import Tiling, below, multiply_add
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.private import loop_bound
from moeroute.backends.triton.target import ALL_REGISTERS, VECTOR_BYTES, vector_width, whole_vectors
from moeroute.runtime.metadata import Fixed, Rows

_TILING = Tiling(128, 128, 64, 4, 8)
# A gathered row's index is loaded stages before the row, and the stages are shared out between the two loads.
_GATHERING = Tiling(128, 128, 64, 5, 8)


@Kernel
def _grouped_outer(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    left_slots: tl.tensor,
    right_slots: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    DOWN: tl.constexpr = (M + T.m - 1) // T.m
    ACROSS: tl.constexpr = (N + T.n - 1) // T.n
    expert = tl.program_id(0) // (DOWN * ACROSS)
    m = tl.program_id(0) // ACROSS % DOWN * T.m + tl.arange(0, T.m)[:, None]
    n = tl.program_id(0) % ACROSS * T.n + tl.arange(0, T.n)[None, :]
    has_m, has_n = below(m, M, T.m), below(n, N, T.n)
    start, end = run_of_expert(offsets, expert, count, EXPERTS)
    acc = tl.full((T.m, T.n), 0, tl.float32)
    for first in tl.range(0, loop_bound(end - start), T.k, num_stages=T.stages):
        row = start.to(tl.int64) + first + tl.arange(0, T.k)
        exists = row < end
        lefts = left + source_of(row, exists, left_slots, TOP_K)[None, :] * LEFT_STRIDE + m
        rights = right + source_of(row, exists, right_slots, TOP_K)[:, None] * RIGHT_STRIDE + n
        left_tile = tl.load(lefts, has_m & exists[None, :], other=0.0)
        acc = multiply_add(left_tile, tl.load(rights, exists[:, None] & has_n, other=0.0), acc)
    store_float(out + (expert.to(tl.int64) * M + m) * N + n, acc, has_m & has_n)


def grouped_outer(spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed) -> OuterLaunch:
    m, n, itemsize, experts = left.shape[1], right.shape[1], left.itemsize, offsets.shape[0]
    gathers = spec.gathers_left or spec.gathers_right
    vector = vector_width(itemsize, left.row_stride, right.row_stride, m, n)
    tiling = _GATHERING if gathers else _TILING
    tiling = tiling.within(m, n, tiling.k).fit(itemsize == 4, itemsize * vector == VECTOR_BYTES)
    run = _grouped_outer.variant(
        tiling.warps,
        whole_vectors(left=left, right=right, out=spec.dtype),
        ALL_REGISTERS,
        LEFT_STRIDE=left.row_stride,
        RIGHT_STRIDE=right.row_stride,
        TOP_K=max(spec.k, 1) if gathers else 1,
        EXPERTS=experts,
        M=m,
        N=n,
        T=tiling,
    ).bind(
        left.device,
        "count left right offsets left_slots right_slots out",
        left=left,
        right=right,
        offsets=offsets,
        left_slots=int32 if spec.gathers_left else None,
        right_slots=int32 if spec.gathers_right else None,
        out=spec.dtype,
    )
    programs = experts * -(-m // tiling.m) * -(-n // tiling.n)

    def launch(left: Tensor, right: Tensor, offsets: Tensor | None, row_to_slot: Tensor | None, out: Tensor) -> None:
        count = (right if spec.gathers_left else left).shape[0]
        run(programs, count, left, right, offsets, row_to_slot, row_to_slot, out)

    return launch
