"""Launching the kernels that only the experts' backward pass needs."""

import torch
from torch import Tensor

from moeroute.backends import reference
from moeroute.backends.cpu.gemm.matrix_unit import row_limit
from moeroute.backends.cpu.launch import BYTES_PER_THREAD, CPU, FLOAT_CODES, Kernel, parts
from moeroute.backends.cpu.limits import OUTER_M, OUTER_N, OUTER_STRIP, OUTER_WORKSPACE
from moeroute.backends.protocol import ActivationBackwardLaunch, ActivationBackwardSpec, OuterLaunch, OuterSpec
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Maybe, Rows, Slots


def outer(spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed | None) -> OuterLaunch:
    experts, m, n = 1 if offsets is None else offsets.shape[0], left.shape[1], right.shape[1]
    by_matmul, most_rows = (
        reference.outer(spec, left, right, offsets),
        row_limit(left.dtype, experts, spec.gathers_left or spec.gathers_right),
    )
    across, strips, new_workspace = -(-n // OUTER_N), -(-m // OUTER_STRIP), allocator(CPU, torch.uint8, OUTER_WORKSPACE)
    kernel = Kernel("gemm.kernels.outer", left.dtype, spec.dtype).bind(
        "left right offsets row_to_slot out workspace",
        "row_count down",
        left_stride=left.row_stride,
        gathers_left=spec.gathers_left,
        right_stride=right.row_stride,
        gathers_right=spec.gathers_right,
        top_k=max(spec.k, 1),
        experts=experts,
        m=m,
        n=n,
        across=across,
    )

    def launch(left: Tensor, right: Tensor, offsets: Maybe, row_to_slot: Maybe, out: Tensor) -> None:
        rows = (right if spec.gathers_left else left).shape[0]
        if rows >= most_rows:
            return by_matmul(left, right, offsets, row_to_slot, out)
        threads = parts(2 * max(m, 16) * max(n, 16) * (experts + rows // 8), BYTES_PER_THREAD)
        down = -(-m // OUTER_M)
        while down < strips and down * across % threads and down * across < 8 * threads:  # Even shares of each expert.
            down += 1
        kernel(threads, left, right, offsets, row_to_slot, out, new_workspace(threads), rows, down)

    return launch


def activation_backward(
    spec: ActivationBackwardSpec, pre_activations: Rows, grad: Rows | None, weights: Slots | None
) -> ActivationBackwardLaunch:
    (name, gate, limit, alpha, shift), columns = spec.activation, pre_activations.shape[1]
    kernel = Kernel("gemm.kernels.activation_backward", pre_activations.dtype, name, gate).bind(
        "pre_activations grad offsets row_to_slot weights grad_pre_activations weighted grad_weights",
        "row_count experts",
        stride=pre_activations.row_stride,
        grad_stride=0 if grad is None else grad.row_stride,
        width=spec.activation.width(columns),
        weights_code=0 if weights is None else FLOAT_CODES[weights.dtype],
        limit=limit,
        alpha=alpha,
        shift=shift,
    )

    def launch(
        pre_activations: Tensor,
        grad: Maybe,
        offsets: Maybe,
        row_to_slot: Maybe,
        weights: Maybe,
        grad_pre_activations: Maybe,
        weighted: Maybe,
        grad_weights: Maybe,
    ) -> None:
        rows, outputs = pre_activations.shape[0], (grad_pre_activations, weighted, grad_weights)
        threads, experts = parts(16 * rows * columns, BYTES_PER_THREAD), 1 if offsets is None else offsets.shape[0]
        kernel(threads, pre_activations, grad, offsets, row_to_slot, weights, *outputs, rows, experts)

    return launch
