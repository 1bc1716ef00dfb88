"""The experts' and the router's products as GEMMs, or left to PyTorch where it is the faster."""

from torch import Tensor, float32

from moeroute.backends import reference, unfused
from moeroute.backends.cpu.gemm.launch import gemm, row_limit
from moeroute.backends.cpu.launch import CPU
from moeroute.backends.cpu.limits import BLOCK_M, COMBINE, GATED, LINEAR
from moeroute.backends.cpu.routing.permute import permute
from moeroute.backends.cpu.routing.unpermute import unpermute
from moeroute.backends.protocol import ACTIVATIONS, ExpertsLaunch, ExpertsSpec, GroupedLinearLaunch, RouterLogitsLaunch
from moeroute.runtime.checks import check_storage
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Meta, Rows, Slots, Strided

_WAVE_BYTES = 4 << 20  # Of activations between the two products, so that they stay in the last-level cache.


def grouped_linear(rows: Rows, matrices: Strided, bias: Fixed | None) -> GroupedLinearLaunch:
    by_matmul, limit = reference.grouped_linear(rows, matrices, bias), row_limit(matrices)
    if not limit:
        return by_matmul
    multiply, new_rows = (
        gemm(LINEAR, rows.row_stride, matrices, rows.dtype),
        allocator(CPU, rows.dtype, matrices.shape[1]),
    )

    def launch(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
        count = rows.shape[0]
        if count >= limit:
            return by_matmul(rows, matrices, bias, offsets)
        out = new_rows(count)
        multiply(rows, matrices, out, offsets, bias, None, None, 0, count, count)
        if (used := int(offsets[-1]) if offsets.numel() else 0) < count:
            out[used:].zero_()
        return out

    return launch


def router_logits(tokens: Rows, weight: Strided) -> RouterLogitsLaunch:
    converts = tokens.dtype is not weight.dtype or weight.strides[1] != 1
    dtype, hidden = tokens.dtype if tokens.dtype is weight.dtype else float32, weight.shape[1]
    matrices = Meta(dtype, CPU, (1, *weight.shape), (0, hidden if converts else weight.strides[0], 1))
    multiply = gemm(LINEAR, hidden if converts else tokens.row_stride, matrices, float32)

    def launch(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
        if converts:
            check_storage("tokens", tokens)
            check_storage("weight", weight)
            tokens, weight = tokens.to(dtype).contiguous(), weight.to(dtype).contiguous()
        count = tokens.shape[0]
        multiply(tokens, weight, out, None, None, None, None, 0, count, count)

    return launch


def gated_experts(spec: ExpertsSpec, tokens: Rows, weights: Slots, gate_up: Strided, down: Strided) -> ExpertsLaunch:
    (_, hidden, width), dtype, limit = down.shape, tokens.dtype, min(row_limit(gate_up), row_limit(down))
    in_steps = None
    if limit < float("inf"):
        in_steps = unfused.gated_experts(
            permute, grouped_linear, unpermute, spec.activation, tokens, weights, gate_up, down
        )
        if not limit:
            return in_steps
    first_product = gemm(GATED, tokens.row_stride, gate_up, dtype, weights, ACTIVATIONS.index(spec.activation))
    second_product = gemm(COMBINE, width, down, float32, weights)
    wave = max(2 * BLOCK_M, _WAVE_BYTES // max(1, width * dtype.itemsize))
    new_activations, new_totals = allocator(CPU, dtype, width), allocator(CPU, float32, hidden)
    new_out = allocator(CPU, dtype, hidden)

    def launch(
        tokens: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        slot_to_row: Tensor,
        row_to_slot: Tensor,
        offsets: Tensor,
        pre_activations: Tensor | None,
    ) -> Tensor:
        count, rows = tokens.shape[0], row_to_slot.numel()
        if in_steps is not None and rows >= limit:
            return in_steps(tokens, weights, gate_up, down, slot_to_row, row_to_slot, offsets, pre_activations)
        activations, totals = new_activations(min(wave, rows)), new_totals(count).zero_()
        for first in range(0, rows, wave):
            routing = offsets, None, row_to_slot, weights, first, min(first + wave, rows), rows
            first_product(tokens, gate_up, activations, *routing, pre_activations)
            second_product(activations, down, totals, *routing)
        return totals if dtype is float32 else new_out(count).copy_(totals)

    return launch
