"""The grouped GEMM: one launch for all experts, whose programs find their rows from the offsets on the device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.formats import BITS, CHUNK_K, FLOATING
from moeroute.backends.protocol import GemmInputs, GemmSpec
from moeroute.backends.triton.compiler import architecture
from moeroute.backends.triton.floats import load_float
from moeroute.backends.triton.gemm.activations import Activation
from moeroute.backends.triton.gemm.epilogue import epilogue
from moeroute.backends.triton.gemm.runs import run_of_tile, source_of
from moeroute.backends.triton.gemm.tiling import HOPPER, LEAST_SIDE, Tiling, below, multiply_add
from moeroute.backends.triton.gemm.weights import (
    LONGEST_SCALED_STEP,
    Weights,
    load_weights,
    scales_of_sums,
    tile_columns,
    tile_rows,
)
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.private import loop_bound
from moeroute.backends.triton.target import ALL_REGISTERS, VECTOR_BYTES, vector_width, whole_vectors
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Maybe

RowsLaunch = Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe], Tensor]
"""A `GemmLaunch` that does not combine, and so takes neither `slot_to_row` nor `weights`."""

# By the mean rows per expert that each serves up to. With few, the time goes to reading weights, which takes many
# small programs with deep pipelines; with many, to arithmetic, which takes large tiles.
_TILINGS = {
    8: Tiling(16, 64, LONGEST_SCALED_STEP, 4, 4),
    96: Tiling(64, 128, 64, 4, 8),
    2**31: Tiling(128, 128, 64, 4, 8),
}
_BAND = tl.constexpr(8)
_LORA_K = tl.constexpr(LEAST_SIDE)
_STRIP = 8  # A thread holds sums that are this many weights' rows apart, so it gets both a gate and its up.


@triton.jit
def _accumulate(
    acc: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    matrix: tl.tensor,
    block: tl.tensor,
    steps: tl.tensor,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """Add a tile of matrix @ rows.T to `acc`, which for packed weights is 0. `rows` points to the start of each."""
    N: tl.constexpr = acc.shape[0]
    for step in tl.range(loop_bound(steps), num_stages=STAGES):
        k = tile_columns(step, K, W)[:, None]
        weights = load_weights(matrix, block, step, rows.dtype.element_ty, N, K, W)
        values = tl.load(rows + k, exists & below(k, W.k, K), other=0.0)
        if W.scaled == "step":
            scales = tl.broadcast_to(scales_of_sums(matrix, block, step * K, N, W), acc.shape)
            acc = tl.fma(multiply_add(weights, values, tl.zeros_like(acc)), scales, acc)
        else:
            acc = multiply_add(weights, values, acc)
    return acc * scales_of_sums(matrix, block, 0, N, W) if W.scaled == "sum" else acc


@Kernel
def _grouped_gemm(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    lora: tl.tensor,
    offsets: tl.tensor,
    row_to_slot: tl.tensor,
    pre_activations: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    steps: tl.int32,  # Not constants, or the assembler would unroll a short loop whole, and spill.
    lora_steps: tl.int32,
    scale: tl.float32,
    ROW_STRIDE: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SCALED: tl.constexpr,
    CLEARS_TAIL: tl.constexpr,
    W: tl.constexpr,
    LORA: tl.constexpr,
    A: tl.constexpr,
    T: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    BLOCKS: tl.constexpr = (W.n + T.n - 1) // T.n
    expert, first_tile, start, end = run_of_tile(offsets, tl.program_id(0) // BLOCKS, count, W.experts, T.m)
    if expert >= W.experts + CLEARS_TAIL:
        return
    # Within an expert, programs go down bands of tiles, so those that run together share rows and weights in L2.
    program = tl.program_id(0) - first_tile * BLOCKS
    band, place = program // (_BAND * BLOCKS), program % (_BAND * BLOCKS)
    height = tl.minimum((end - start + T.m - 1) // T.m - _BAND * band, _BAND)
    row = start.to(tl.int64) + (_BAND * band + place % height) * T.m + tl.arange(0, T.m)[None, :]
    block, exists, expert = place // height, row < end, expert.to(tl.int64)
    acc = tl.full((T.n, T.m), 0, tl.float32)
    if not CLEARS_TAIL or expert < W.experts:
        n, weight = tile_rows(block, T.n, W)[:, None], weight + expert * W.expert_stride
        sources = rows + source_of(row, exists, row_to_slot, TOP_K) * ROW_STRIDE
        acc = _accumulate(acc, sources, exists, weight, block, steps, T.k, T.stages, W)
        if IS_SCALED:
            acc *= scale
        if lora is not None:
            lows, factor = low + row * LOW_STRIDE, lora + expert * LORA.expert_stride
            acc = _accumulate(acc, lows, exists, factor, block, lora_steps, _LORA_K, 1, LORA)
        if bias is not None:
            acc += load_float(bias + expert * W.n + n, n < W.n)
    epilogue(acc, pre_activations, out, block, row, exists, W, A)


def _is_vectorised(inputs: GemmInputs, weights: Weights) -> bool:
    """Whether both operands can be loaded 16 bytes at a time."""
    rows, weight, half = inputs.rows, inputs.weight, weights.n // 2 if weights.strip else weights.n
    loads: list[tuple[int, ...]] = [(rows.itemsize, rows.row_stride, weights.k)]
    if weights.packing is not None:
        loads.append((4, half if weights.strip else 0))
    elif weights.k_stride == 1:
        loads.append((weight.itemsize, weights.expert_stride, weights.n_stride))
    elif weights.n_stride == 1:
        loads.append((weight.itemsize, weights.expert_stride, weights.k_stride, half))
    else:
        return False
    return all(itemsize * vector_width(itemsize, *lengths) == VECTOR_BYTES for itemsize, *lengths in loads)


def _fit(tiling: Tiling, spec: GemmSpec, inputs: GemmInputs, weights: Weights) -> tuple[Tiling, Weights]:
    rows, format, is_hopper = inputs.rows, spec.format, architecture(inputs.rows.device) == HOPPER
    if format.is_packed:
        is_wide = rows.itemsize == 4 or (rows.dtype is torch.float16 and weights.scaled == "values")
        if tiling.m == LEAST_SIDE and BITS[format.name] == 4 and not spec.transposes and not is_wide:
            weights = dataclasses.replace(weights, shuffles=True)
            # Either way, as many bytes are in flight as with other weights.
            tiling = dataclasses.replace(tiling, **{"stages": 7} if weights.scaled == "step" else {"k": 2 * tiling.k})
        if tiling.m == 128 and not is_hopper:  # Elsewhere the rows take registers too, or several warps decode alike.
            tiling = dataclasses.replace(tiling, n=tiling.n // 2)
    else:
        is_wide = 4 in (rows.itemsize, inputs.weight.itemsize)
        if tiling.m == 128 and is_hopper:  # Its tensor cores outrun a smaller tile's loads.
            tiling = dataclasses.replace(tiling, n=2 * tiling.n)
    tiling = tiling.within(tiling.m, weights.n, weights.k, CHUNK_K if format.is_packed else LEAST_SIDE)
    return tiling.fit(is_wide, _is_vectorised(inputs, weights)), weights


def grouped_gemm(spec: GemmSpec, inputs: GemmInputs) -> RowsLaunch:
    rows, low, device, dtype = inputs.rows, inputs.low, inputs.rows.device, inputs.rows.dtype
    strip = _STRIP if spec.activation.gate == "halves" else 0
    weights = Weights.of(spec.format, inputs.weight, dtype, spec.transposes, strip)
    tensors: dict[str, Any] = {
        "rows": rows,
        "weight": inputs.weight,
        "low": low,
        "lora": inputs.lora,
        "pre_activations": dtype if spec.keeps_pre_activations else None,
        "out": torch.float32 if spec.widens else dtype,
    }
    constants: dict[str, Any] = {
        "ROW_STRIDE": rows.row_stride,
        "LOW_STRIDE": 0 if low is None else low.row_stride,
        "TOP_K": max(spec.k, 1) if spec.gathers else 1,
        "IS_SCALED": spec.scale != 1,
        "CLEARS_TAIL": spec.clears_tail and inputs.offsets is not None,
        "LORA": None if inputs.lora is None else Weights.of(FLOATING, inputs.lora, dtype, spec.transposes, strip),
        "A": Activation.of(spec.activation, dtype),
    }
    size_classes = []
    for most_rows, tiling in _TILINGS.items():
        tiling, constants["W"] = _fit(tiling, spec, inputs, weights)
        run = _grouped_gemm.variant(tiling.warps, whole_vectors(**tensors), ALL_REGISTERS, T=tiling, **constants).bind(
            device,
            "count rows weight bias low lora offsets row_to_slot pre_activations out",
            bias=inputs.bias,
            offsets=inputs.offsets,
            row_to_slot=int32 if spec.gathers else None,
            steps=-(-weights.k // tiling.k),
            lora_steps=0 if low is None else -(-low.shape[1] // _LORA_K.value),
            scale=spec.scale,
            **tensors,
        )
        size_classes.append((most_rows * max(weights.experts, 1), run, tiling.m, -(-weights.n // tiling.n)))
    new_out = allocator(device, torch.float32 if spec.widens else dtype, spec.activation.width(weights.n))
    gathers, boundaries = spec.gathers, 0 if inputs.offsets is None else weights.experts

    def launch(
        rows: Tensor,
        weight: Tensor,
        bias: Maybe,
        low: Maybe,
        lora: Maybe,
        offsets: Maybe,
        row_to_slot: Maybe,
        pre_activations: Maybe,
    ) -> Tensor:
        count = (row_to_slot if gathers and row_to_slot is not None else rows).shape[0]
        out = new_out(count)
        for most_rows, run, height, blocks in size_classes:
            if count <= most_rows:
                # The end of each run may leave a tile that is not full.
                programs = min(count, -(-count // height) + boundaries) * blocks
                run(programs, count, rows, weight, bias, low, lora, offsets, row_to_slot, pre_activations, out)
                break
        return out

    return launch
