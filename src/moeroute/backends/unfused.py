"""Launches made of a back end's simpler ones, for where it has nothing better."""

from collections.abc import Callable

from torch import Tensor, int32

from moeroute.backends.activations import gated_activation
from moeroute.backends.protocol import (
    Addends,
    ExpertsLaunch,
    GateLaunch,
    GroupedLinearLaunch,
    PermuteLaunch,
    PlanLaunch,
    RouteLaunch,
    UnpermuteLaunch,
)
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots, Strided, contiguous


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


def gated_experts(
    permute: Callable[[int, Rows, Slots, Flat | None, Fixed | None], PermuteLaunch],
    grouped_linear: Callable[[Rows, Strided, Fixed | None], GroupedLinearLaunch],
    unpermute: Callable[[int, Rows, Slots, Slots | None, Addends], UnpermuteLaunch],
    activation: str,
    tokens: Rows,
    weights: Slots,
    gate_up: Strided,
    down: Strided,
) -> ExpertsLaunch:
    device, dtype, k, (_, hidden, width) = tokens.device, tokens.dtype, weights.shape[1], down.shape
    index, rows = contiguous(device, int32, k), contiguous(device, dtype, hidden)
    scatter = permute(k, tokens, index, None, None)  # The rows that it leaves unwritten are past the last run.
    first, second = grouped_linear(rows, gate_up, None), grouped_linear(contiguous(device, dtype, width), down, None)
    combine, new_rows = unpermute(k, rows, index, weights, Addends()), allocator(device, dtype, hidden)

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
        # Reading the offsets is free on a CPU, and most rows are unused on a rank with few experts.
        count, used = tokens.shape[0], int(offsets[-1:].sum()) if offsets.is_cpu else row_to_slot.shape[0]
        rows, out = new_rows(used), new_rows(count)
        scatter(count, 0, used, tokens, slot_to_row, None, None, rows)
        rows = first(rows, gate_up, None, offsets)
        if pre_activations is not None:
            pre_activations[:used] = rows
        rows = gated_activation(activation, rows)
        combine(count, 0, used, second(rows, down, None, offsets), slot_to_row, weights, out)
        return out

    return launch
