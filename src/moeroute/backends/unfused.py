"""Launches made of a back end's simpler ones, for where it has nothing better."""

from collections.abc import Callable

from torch import Tensor, int32

from moeroute.backends.activations import activate
from moeroute.backends.formats import matrix_shape
from moeroute.backends.protocol import (
    Addends,
    GateLaunch,
    GemmInputs,
    GemmLaunch,
    GemmSpec,
    PermuteLaunch,
    PlanLaunch,
    RouteLaunch,
    UnpermuteLaunch,
)
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows, Slots, contiguous

Product = Callable[[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe], Tensor]
"""A GEMM that neither gathers nor has an epilogue. It takes rows, weight, bias, low, lora and offsets."""


def route(gate: GateLaunch, make_plan: PlanLaunch) -> RouteLaunch:
    def launch(
        tokens: int,
        capacity: int,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        plan: tuple[Tensor, Tensor, Tensor, Tensor],
    ) -> None:
        gate(tokens, logits, bias, mask, replay, None, weights, ids, None)
        make_plan(capacity, ids, *plan)

    return launch


def gemm(
    permute: Callable[[int, Rows, Slots, Flat | None, Fixed | None], PermuteLaunch],
    product: Product,
    unpermute: Callable[[int, Rows, Slots, Slots | None, Addends], UnpermuteLaunch],
    spec: GemmSpec,
    inputs: GemmInputs,
) -> GemmLaunch:
    device, dtype, (n, k) = (
        inputs.rows.device,
        inputs.rows.dtype,
        matrix_shape(spec.format, inputs.weight, spec.transposes),
    )
    index, new_rows, new_out = (
        contiguous(device, int32, spec.k),
        allocator(device, dtype, k),
        allocator(device, dtype, n),
    )
    # The rows that it leaves unwritten are past the last run.
    scatter = permute(spec.k, inputs.rows, index, None, None) if spec.gathers else None
    combine = (
        unpermute(spec.k, contiguous(device, dtype, n), index, inputs.weights, Addends()) if spec.combines else None
    )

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
        if scatter is not None and slot_to_row is not None:
            tokens, rows = rows, new_rows(slot_to_row.numel())
            scatter(tokens.shape[0], 0, rows.shape[0], tokens, slot_to_row, None, None, rows)
        rows = product(rows, weight, bias, low, lora, offsets)
        if pre_activations is not None:
            pre_activations.copy_(rows)
        if combine is not None and slot_to_row is not None:
            out = new_out(slot_to_row.shape[0])
            combine(out.shape[0], 0, rows.shape[0], rows, slot_to_row, weights, out)
            return out
        return activate(spec.activation, rows).to(dtype).contiguous() if spec.activation.name else rows

    return launch
