"""The experts, on our grouped GEMM or, with many rows, on PyTorch's."""

from torch import Tensor, int32

from moeroute.backends import unfused
from moeroute.backends.protocol import Addends, ExpertsLaunch, ExpertsSpec, GroupedLinearLaunch
from moeroute.backends.triton.gemm.grouped import grouped_gemm
from moeroute.backends.triton.gemm.grouped_mm import LEAST_ROWS, are_aligned, grouped_mm, suits_grouped_mm
from moeroute.backends.triton.routing.permute import permute
from moeroute.backends.triton.routing.unpermute import unpermute
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Rows, Slots, Strided, contiguous


def grouped_linear(rows: Rows, matrices: Strided, bias: Fixed | None) -> GroupedLinearLaunch:
    gemm, many_rows = grouped_gemm(rows, matrices, bias), LEAST_ROWS * matrices.shape[0]
    suits = bias is None and rows.row_stride == rows.shape[1] and suits_grouped_mm(matrices)
    by_pytorch = grouped_mm(rows, matrices) if suits else None

    def launch(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
        m = rows.shape[0]
        if by_pytorch is not None and m >= many_rows and are_aligned(rows, matrices):
            return by_pytorch(rows, matrices, offsets)
        return gemm(m, rows, matrices, bias, offsets, None, None)

    return launch


def gated_experts(spec: ExpertsSpec, tokens: Rows, weights: Slots, gate_up: Strided, down: Strided) -> ExpertsLaunch:
    device, dtype, k, (experts, hidden, width) = tokens.device, tokens.dtype, weights.shape[1], down.shape
    first = grouped_gemm(tokens, gate_up, activation=spec.activation, top_k=k, keeps=spec.keeps_pre_activations)
    second = grouped_gemm(contiguous(device, dtype, width), down)
    combine = unpermute(k, contiguous(device, dtype, hidden), contiguous(device, int32, k), weights, Addends())
    new_out, many_rows, in_steps = allocator(device, dtype, hidden), LEAST_ROWS * experts, None
    if suits_grouped_mm(gate_up) and suits_grouped_mm(down):
        in_steps = unfused.gated_experts(
            permute, grouped_linear, unpermute, spec.activation, tokens, weights, gate_up, down
        )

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
        count, m = tokens.shape[0], row_to_slot.numel()
        if in_steps is not None and m >= many_rows and are_aligned(gate_up, down):
            return in_steps(tokens, weights, gate_up, down, slot_to_row, row_to_slot, offsets, pre_activations)
        rows = second(
            m, first(m, tokens, gate_up, None, offsets, row_to_slot, pre_activations), down, None, offsets, None, None
        )
        out = new_out(count)
        combine(count, 0, m, rows, slot_to_row, weights, out)
        return out

    return launch
