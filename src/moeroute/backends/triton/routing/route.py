"""Gate and plan, in one launch of one program when there are few tokens."""

import triton
import triton.language as tl
from torch import Tensor, int32

from moeroute.backends import unfused
from moeroute.backends.protocol import GateInputs, GateSpec, PlanSpec, RouteLaunch
from moeroute.backends.triton.indexing import locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.gate import (
    gate,
    gate_multiples,
    gate_tile,
    gate_tokens,
    logits_per_load,
    padded_width,
)
from moeroute.backends.triton.routing.plan import (
    MAX_BINS,
    bins_for,
    clear_rows,
    lay_out,
    make_plan,
    plan_arguments,
    store_rows,
)
from moeroute.backends.triton.target import WARP
from moeroute.runtime.metadata import contiguous

FEW_TOKENS = 8  # A warp each.
_MAX_ROWS = 2**13  # More, from a huge `align`, would take one program too long to clear.


@triton.jit
def _count_earlier_repeats(ids: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    mine = tl.load(ids + slot, slot < slots, other=-1)
    repeats, first = tl.zeros(slot.shape, tl.int32), 0
    while first < slots:
        other = first + tl.arange(0, min(slot.shape[0], 32))[:, None]
        theirs = tl.load(ids + other, other < slots, other=-1)
        repeats += tl.sum(((theirs == mine[None, :]) & (other < slot[None, :])).to(tl.int32), 0)
        first += other.shape[0]
    return repeats


@Kernel
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    replay: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    slot_to_row: tl.tensor,
    row_to_slot: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    scale: tl.float32,
    rows: tl.int32,
    first_expert: tl.int32,
    experts: tl.int32,
    capacity: tl.int32,
    align: tl.int32,
    pads_to_capacity: tl.int32,
    G: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    gate_tokens(logits, bias, mask, replay, None, weights, ids, None, count, stride, scale, G)
    clear_rows(row_to_slot, rows, 256)
    tl.debug_barrier()
    slot, slots, column = tl.arange(0, G.tokens * G.slots), count * G.k, tl.arange(0, BINS)
    expert, local = locate(ids + slot, slot < slots, first_expert, experts)
    expert = tl.where(local, expert, 0)
    kept, starts, ends = lay_out(tl.histogram(expert, BINS, mask=local), capacity, align, pads_to_capacity)
    tl.store(counts + column, kept, column < experts)
    tl.store(offsets + column, ends, column < experts)
    place = _count_earlier_repeats(ids, slot, slots)
    store_rows(slot_to_row, row_to_slot, slot, slots, tl.gather(starts, expert, 0) + place, local & (place < capacity))


def route(gating: GateSpec, planning: PlanSpec, inputs: GateInputs) -> RouteLaunch:
    logits = inputs.logits
    device, experts = logits.device, logits.shape[1]
    in_two_steps = unfused.route(gate(gating, inputs), make_plan(planning, contiguous(device, int32, gating.k)))
    width = padded_width(gating, experts)
    if width is None or width > MAX_BINS:
        return in_two_steps
    warps, vector = max(FEW_TOKENS * min(width, WARP) // WARP, 1), logits_per_load(gating, logits)
    tile = gate_tile(gating, experts, vector, warps, max(width // WARP, 1))
    run = _route.variant(warps, gate_multiples(vector), G=tile, BINS=bins_for(experts)).bind(
        device,
        "count rows capacity logits bias mask replay weights ids slot_to_row row_to_slot counts offsets",
        logits=logits,
        bias=inputs.bias,
        mask=inputs.mask,
        replay=inputs.replay,
        weights=gating.dtype,
        ids=int32,
        stride=logits.row_stride,
        scale=gating.scale,
        align=planning.align,
        pads_to_capacity=int(planning.pads_to_capacity),
        **plan_arguments(planning),
    )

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
        if 0 < tokens <= FEW_TOKENS and (rows := plan[1].numel()) <= _MAX_ROWS:
            run(1, tokens, rows, capacity, logits, bias, mask, replay, weights, ids, *plan)
        else:
            in_two_steps(tokens, capacity, logits, bias, mask, replay, weights, ids, plan)

    return launch
