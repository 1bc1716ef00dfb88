"""The grouped GEMM: one launch for all experts, whose programs find their rows from the offsets on the device."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.gemm.epilogue import epilogue
from moeroute.backends.triton.gemm.tiling import REGISTERS, Tiling, multiply_add
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.target import power_of_two, vector_width
from moeroute.runtime.checks import check_storage
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Rows, Strided, contiguous_strides

GemmLaunch = Callable[[int, Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None], Tensor]
"""Takes M, the rows, the matrices, the bias, the offsets, `row_to_slot` and `pre_activations`, and returns [M, N]."""

_SCANNED_EXPERTS = 1024
# By the mean rows per expert that each serves up to. With few, the time goes to reading weights, which takes many
# small programs with deep pipelines; with many, to arithmetic, which takes large tiles.
TILINGS = {8: Tiling(16, 64, 256, 4, 4), 96: Tiling(64, 128, 128, 4, 4), 2**31: Tiling(128, 128, 128, 4, 8)}


@triton.jit
def _find_run(
    offsets: tl.tensor, tile: tl.tensor, M: tl.tensor, EXPERTS: tl.constexpr, SCAN: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The expert that has the `tile`-th tile of rows, its first tile, and its first and last row + 1.

    The rows past the last run count as expert EXPERTS, and a tile past those gets a higher one.
    """
    expert, first_tile, tiles_before = 0, 0, 0
    for first in range(0, EXPERTS + 1, SCAN):
        scanned = first + tl.arange(0, SCAN)
        ends = tl.load(offsets + scanned, scanned < EXPERTS, other=M)
        starts = tl.load(offsets + scanned - 1, (scanned > 0) & (scanned <= EXPERTS), other=0)
        tiles = tl.where(scanned <= EXPERTS, tl.cdiv(ends - starts, BLOCK_M), 0)
        passed = tiles_before + tl.cumsum(tiles, 0) <= tile
        expert += tl.sum(passed.to(tl.int32))
        first_tile += tl.sum(tl.where(passed, tiles, 0))
        tiles_before += tl.sum(tiles)
    start = tl.load(offsets + expert - 1, (expert > 0) & (expert <= EXPERTS), other=0)
    return expert, first_tile, start, tl.load(offsets + expert, expert < EXPERTS, other=M)


@Kernel
def _grouped_gemm(
    rows: tl.tensor,
    matrices: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    row_to_slot: tl.tensor,
    pre_activations: tl.tensor,
    out: tl.tensor,
    M: tl.int32,
    top_k: tl.int32,
    row_stride: tl.int64,
    expert_stride: tl.int64,
    matrix_stride: tl.int64,
    EXPERTS: tl.constexpr,
    SCAN: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`matrix_stride` is along N, or if TRANSPOSED along K. The other one is 1."""
    await_inputs(OVERLAP)
    blocks: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    expert, first_tile, start, end = _find_run(offsets, tl.program_id(0) // blocks, M, EXPERTS, SCAN, BLOCK_M)
    if expert > EXPERTS:
        return
    # Within an expert, programs go down bands of eight tiles, so those that run together share rows and weights in L2.
    program = tl.program_id(0) - first_tile * blocks
    band, place = program // (8 * blocks), program % (8 * blocks)
    height = tl.minimum(tl.cdiv(end - start, BLOCK_M) - 8 * band, 8)
    m = start.to(tl.int64) + (8 * band + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if expert < EXPERTS:
        row = tl.minimum(m, end - 1)
        if row_to_slot is not None:
            row = (tl.load(row_to_slot + row) // top_k).to(tl.int64)
        k = tl.arange(0, BLOCK_K)
        a = rows + row[:, None] * row_stride + k[None, :]
        b = matrices + expert * expert_stride
        if TRANSPOSED:
            b, advance, to_up = b + k[:, None] * matrix_stride + n[None, :], BLOCK_K * matrix_stride, N
        else:
            b, advance, to_up = b + k[:, None] + n[None, :] * matrix_stride, BLOCK_K, N * matrix_stride
        acc_up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            within = (k < K - first) | (K % BLOCK_K == 0)
            exists = within[:, None] & ((n < N) | (N % BLOCK_N == 0))[None, :]
            a_tile = tl.load(a, within[None, :], other=0.0)
            acc = multiply_add(a_tile, tl.load(b, exists, other=0.0), acc)
            if ACTIVATION is not None:
                acc_up = multiply_add(a_tile, tl.load(b + to_up, exists, other=0.0), acc_up)
            a, b = a + BLOCK_K, b + advance
        if pre_activations is not None:
            cells, kept = pre_activations + m[:, None] * (2 * N) + n[None, :], (m < end)[:, None] & (n < N)[None, :]
            store_float(cells, acc, kept)
            store_float(cells + N, acc_up, kept)
        acc = epilogue(acc, acc_up, bias, expert, n, N, ACTIVATION)
    store_float(out + m[:, None] * N + n[None, :], acc, (m < end)[:, None] & (n < N)[None, :])


def grouped_gemm(
    rows: Rows,
    matrices: Strided,
    bias: Fixed | None = None,
    activation: str | None = None,
    top_k: int | None = None,
    keeps: bool = False,
) -> GemmLaunch:
    """`matrices` is [E, N, K], or [E, 2N, K] for an `activation`, which gates the second half by the first.

    With `top_k`, `rows` are the tokens, and each row is gathered from its token through `row_to_slot`. A launch that
    `keeps` them also stores both halves before the activation.
    """
    halves = 1 if activation is None else 2
    experts, n, k = matrices.shape[0], matrices.shape[1] // halves, matrices.shape[2]
    new_out = allocator(rows.device, rows.dtype, n)
    if experts == 0:
        return lambda m, *_: new_out(m).zero_()
    needs_copy = 1 not in matrices.strides[1:]
    expert_stride, n_stride, k_stride = contiguous_strides(matrices.shape) if needs_copy else matrices.strides
    strides: dict[str, Any] = {
        "row_stride": rows.row_stride,
        "expert_stride": expert_stride,
        "matrix_stride": n_stride if k_stride == 1 else k_stride,
    }
    vector = vector_width(rows.itemsize, n, k, *strides.values())
    multiples = dict.fromkeys(("rows", "matrices", "pre_activations", "out", *strides), vector)
    scan = min(power_of_two(experts + 1), _SCANNED_EXPERTS)
    problem = {"EXPERTS": experts, "SCAN": scan, "N": n, "K": k, "TRANSPOSED": k_stride != 1, "ACTIVATION": activation}
    size_classes = []
    for most_rows, tiling in TILINGS.items():
        tiling = tiling.fit(rows.itemsize, vector)
        tiling = tiling._replace(block_n=tiling.block_n // halves)  # The halves share the accumulators' registers.
        constants = problem | tiling.constants(rows.itemsize)
        run = _grouped_gemm.variant(tiling.warps, multiples, REGISTERS, **constants).bind(
            rows.device,
            "M rows matrices bias offsets row_to_slot pre_activations out",
            rows=rows,
            matrices=matrices,
            bias=bias,
            offsets=int32,
            row_to_slot=None if top_k is None else int32,
            pre_activations=rows.dtype if keeps else None,
            out=rows.dtype,
            top_k=top_k or 1,
            **strides,
        )
        size_classes.append((most_rows * experts, run, tiling.block_m, -(-n // tiling.block_n)))

    def launch(
        m: int,
        rows: Tensor,
        matrices: Tensor,
        bias: Tensor | None,
        offsets: Tensor,
        row_to_slot: Tensor | None,
        pre_activations: Tensor | None,
    ) -> Tensor:
        if needs_copy:
            check_storage("matrices", matrices)
            matrices = matrices.clone(memory_format=torch.contiguous_format)
        out = new_out(m)
        for most_rows, run, block_m, blocks in size_classes:
            if m <= most_rows:
                # Every run, and the rows past the last, may end in a tile that is not full.
                programs = min(m, m // block_m + experts + 1) * blocks
                run(programs, m, rows, matrices, bias, offsets, row_to_slot, pre_activations, out)
                break
        return out

    return launch
