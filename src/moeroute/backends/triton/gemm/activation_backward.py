"""All that the experts' backward pass needs of the pre-activations, from one reading of them."""

from typing import Any

import triton.language as tl
from torch import Tensor, float32, int32

from moeroute.backends.protocol import ActivationBackwardLaunch, ActivationBackwardSpec
from moeroute.backends.triton.floats import in_pairs, load_float, store_float, sum_pairwise
from moeroute.backends.triton.gemm.activations import Activation, gate_backward, gate_value, up_backward, up_value
from moeroute.backends.triton.indexing import block_of
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.target import power_of_two, whole_vectors
from moeroute.runtime.metadata import Maybe, Rows, Slots

_REGISTERS = 128
_WARPS, _TILE, _MOST_COLUMNS = 4, 1024, 256  # A row goes to one warp, which sums it without a barrier.


@Kernel
def _activation_backward(
    pre_activations: tl.tensor,
    grad: tl.tensor,
    offsets: tl.tensor,
    row_to_slot: tl.tensor,
    weights: tl.tensor,
    grad_pre_activations: tl.tensor,
    weighted: tl.tensor,
    grad_weights: tl.tensor,
    count: tl.int32,
    experts: tl.int32,
    STRIDE: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    A: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row, weight = block_of(tl.program_id(0), ROWS)[:, None], tl.full((ROWS, 1), 1, tl.float32)
    exists = row < (count if offsets is None else tl.load(offsets + experts - 1, experts > 0, other=0))
    if weights is not None:
        slot = tl.load(row_to_slot + row, exists, other=0)
        weight = load_float(weights + slot, exists)
    counts, sources, dots = weight != 0, pre_activations + row * STRIDE, tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column, paired = first + tl.arange(0, COLUMNS)[None, :], 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
        inside, pair_inside = exists & (column < WIDTH), exists & (paired < 2 * WIDTH)
        if A.gate == "interleaved":
            gate, up = tl.split(in_pairs(load_float(sources + paired, pair_inside)))
        else:
            gate = load_float(sources + column, inside)
            up = load_float(sources + WIDTH + column, inside) if A.gate == "halves" else 1.0
        opening, factor = gate_value(gate, A), 1.0 if A.gate == "none" else up_value(up, A)
        if weighted is not None:
            store_float(weighted + row * WIDTH + column, tl.where(counts, opening * factor * weight, 0.0), inside)
        if grad is not None:
            incoming = load_float(grad + row * GRAD_STRIDE + column, inside)
            dots += incoming * (opening * factor)
        if grad_pre_activations is not None:
            targets = grad_pre_activations + row * (WIDTH if A.gate == "none" else 2 * WIDTH)
            grad_gate = tl.where(counts, gate_backward(gate, incoming * factor, A) * weight, 0.0)
            if A.gate != "none":
                grad_up = tl.where(counts, up_backward(up, incoming * opening, A) * weight, 0.0)
            if A.gate == "interleaved":
                store_float(targets + paired, tl.interleave(grad_gate, grad_up), pair_inside)
            else:
                store_float(targets + column, grad_gate, inside)
                if A.gate == "halves":
                    store_float(targets + WIDTH + column, grad_up, inside)
    if grad_weights is not None:
        tl.store(grad_weights + slot, sum_pairwise(dots), exists)


def activation_backward(
    spec: ActivationBackwardSpec, pre_activations: Rows, grad: Rows | None, weights: Slots | None
) -> ActivationBackwardLaunch:
    dtype, width = pre_activations.dtype, spec.activation.width(pre_activations.shape[1])
    columns = min(power_of_two(width), _MOST_COLUMNS)
    height, index = _TILE // columns, None if weights is None else int32
    tensors: dict[str, Any] = {
        "pre_activations": pre_activations,
        "grad": grad,
        "grad_pre_activations": dtype if spec.for_pre_activations else None,
        "weighted": dtype if spec.for_down else None,
    }
    run = _activation_backward.variant(
        _WARPS,
        whole_vectors(**tensors),
        _REGISTERS,
        STRIDE=pre_activations.row_stride,
        GRAD_STRIDE=0 if grad is None else grad.row_stride,
        WIDTH=width,
        ROWS=height,
        COLUMNS=columns,
        A=Activation.of(spec.activation, dtype),
    ).bind(
        pre_activations.device,
        "count experts pre_activations grad offsets row_to_slot weights grad_pre_activations weighted grad_weights",
        offsets=index,
        row_to_slot=index,
        weights=weights,
        grad_weights=float32 if spec.for_weights else None,
        **tensors,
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
        count, experts = pre_activations.shape[0], 0 if offsets is None else offsets.shape[0]
        inputs = pre_activations, grad, offsets, row_to_slot, weights
        run(-(-count // height), count, experts, *inputs, grad_pre_activations, weighted, grad_weights)

    return launch
