"""Sharing out one grouped GEMM, [M, K] rows times [E, N, K] matrices, among threads."""

import math

import torch
from torch import Tensor, float32

from moeroute.backends import unfused
from moeroute.backends.cpu.gemm.matrix_unit import row_limit
from moeroute.backends.cpu.gemm.operands import Block, block_for, row_rounder
from moeroute.backends.cpu.launch import BYTES_PER_THREAD, CPU, FLOAT_CODES, Kernel, parts
from moeroute.backends.cpu.limits import BLOCK_N, GEMM_WORKSPACE, PACKED_M, PACKED_N
from moeroute.backends.cpu.routing.permute import permute
from moeroute.backends.cpu.routing.unpermute import unpermute
from moeroute.backends.formats import FLOATING, matrices_of
from moeroute.backends.protocol import GemmInputs, GemmLaunch, GemmSpec
from moeroute.backends.reference.products import by_matmul
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Maybe


def gemm(spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch:
    (rows, weight, _, low, lora, _, weights), (name, gate, limit, alpha, shift) = inputs, spec.activation
    (experts, columns, k, *_), dtype = matrices_of(spec.format, weight, spec.transposes), rows.dtype
    n, gathers, combines = spec.activation.width(columns), spec.gathers, spec.combines
    is_invariant = spec.is_batch_invariant or (spec.format.is_packed and not spec.transposes)
    main = block_for(spec.format, weight, spec.transposes, dtype)
    second = Block() if lora is None else block_for(FLOATING, lora, spec.transposes, dtype)
    round_rows, row_bytes = None, rows.row_stride * rows.itemsize
    if spec.format.is_packed and not spec.transposes:
        round_rows, row_bytes = row_rounder(spec.format, rows, experts)
    epilogue = name or ("combine" if combines else "widen" if spec.widens else "plain")
    kernel = Kernel("gemm.kernels.gemm", dtype, epilogue, gate).bind(
        "source matrices bias low lora offsets row_to_slot weights pre_activations out totals workspace",
        "row_count tokens n_unit n_parts",
        source_stride=row_bytes,
        n=n,
        experts=experts,
        top_k=max(spec.k, 1),
        gathers=gathers,
        block=main.address,
        inner_block=main.inner,
        expert_stride=main.expert_stride,
        n_step=main.n_step,
        stride=main.stride,
        k=k,
        grain=main.grain,
        adapts=n >= PACKED_N and not is_invariant,
        lora_block=second.address,
        low_stride=0 if low is None else low.row_stride * low.itemsize,
        lora_expert_stride=second.expert_stride,
        lora_n_step=second.n_step,
        lora_stride=second.stride,
        rank=second.k,
        scale=spec.scale,
        clears_tail=spec.clears_tail,
        weights_code=0 if weights is None else FLOAT_CODES[weights.dtype],
        limit=limit,
        alpha=alpha,
        shift=shift,
    )
    most_rows = row_limit(dtype, experts, gathers or combines or bool(name))
    if is_invariant or spec.widens or spec.format.is_packed:
        most_rows = math.inf
    in_steps = (
        None if most_rows == math.inf else unfused.gemm(permute, by_matmul(spec, inputs), unpermute, spec, inputs)
    )
    new_out, new_workspace = (
        allocator(CPU, float32 if spec.widens else dtype, n),
        allocator(CPU, torch.uint8, GEMM_WORKSPACE),
    )
    new_totals = allocator(CPU, float32, n) if combines and dtype is not float32 else None
    matrix_bytes, narrowest = math.prod(weight.shape[-2:]) * weight.itemsize, max(16, main.grain)
    gather, gather_lora, units = main.gather, second.gather, max(1, -(-n // narrowest))

    def launch(
        rows: Tensor,
        weight: Tensor,
        bias: Maybe,
        low: Maybe,
        lora: Maybe,
        offsets: Maybe,
        slot_to_row: Maybe,
        row_to_slot: Maybe,
        weights: Maybe,
        pre_activations: Maybe,
    ) -> Tensor:
        m = count = row_to_slot.shape[0] if gathers and row_to_slot is not None else rows.shape[0]
        if in_steps is not None and m >= most_rows:
            return in_steps(rows, weight, bias, low, lora, offsets, slot_to_row, row_to_slot, weights, pre_activations)
        if round_rows is not None:
            rows = round_rows(rows, None if gathers else offsets)
        if gather is not None:
            weight = gather(weight, offsets, m)
        if gather_lora is not None and lora is not None:
            lora = gather_lora(lora, offsets, m)
        threads = parts(matrix_bytes * ((m if m < experts else experts) + m // 8), BYTES_PER_THREAD)
        if threads == 1 or (m < PACKED_M * experts and threads <= units):  # Each weight is read once.
            n_unit, n_parts, m_parts = narrowest, threads, 1
        else:
            n_unit, n_parts, m_parts = _grid(threads, m, n, narrowest if m < PACKED_M * experts else BLOCK_N, experts)
        if combines and slot_to_row is not None:
            count = slot_to_row.shape[0]
        out, tasks = new_out(count), n_parts * m_parts
        totals = out if new_totals is None else new_totals(count)
        kernel(
            tasks, rows, weight, bias, low, lora, offsets, row_to_slot, weights, pre_activations, out, totals,
            new_workspace(tasks), m, count, n_unit, n_parts,
        )  # fmt: skip
        return out

    return launch


def _grid(threads: int, m: int, n: int, unit: int, experts: int) -> tuple[int, int, int]:
    """The unit of columns, and the numbers of parts of N and of M."""
    units, most_m_parts = max(1, -(-n // unit)), max(1, m // (2 * PACKED_M), min(m, experts))
    grids = ((count, min(threads // count, most_m_parts)) for count in range(min(threads, units), 0, -1))
    # Each part of the rows reads the weights again, which costs about as much as a tenth more arithmetic.
    return unit, *min(grids, key=lambda grid: -(-units // grid[0]) * (1 / grid[1] + 0.1))
