"""Launching the kernels that sort slots and invert indices."""

from torch import Tensor, int32, uint8

from moeroute.backends import unfused
from moeroute.backends.cpu.launch import CPU, FLOAT_CODES, Kernel, parts
from moeroute.backends.cpu.limits import COUNT, PLACE, SCAN, STACK_WORKSPACE
from moeroute.backends.cpu.routing.count import tallies_size
from moeroute.backends.cpu.routing.gate import gate
from moeroute.backends.protocol import (
    GateInputs,
    GateSpec,
    InvertIndexLaunch,
    KeepHighestLaunch,
    PlanLaunch,
    PlanSpec,
    RouteLaunch,
    SortLaunch,
)
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Slots, contiguous

_SLOTS_PER_THREAD = 16_384
_ALL_PHASES = COUNT | SCAN | PLACE


def make_plan(spec: PlanSpec, ids: Slots) -> PlanLaunch:
    size, least = tallies_size(spec.experts), _SLOTS_PER_THREAD + spec.experts
    new_table, fits_stack = allocator(CPU, uint8, size), 2 * size <= STACK_WORKSPACE
    kernel = Kernel("routing.kernels.plan", ids.itemsize).bind(
        "workspace ids slot_to_row row_to_slot counts offsets",
        "phases shares slots rows capacity",
        tallies_size=size,
        first_expert=spec.first_expert,
        experts=spec.experts,
        align=spec.align,
        pads_to_capacity=spec.pads_to_capacity,
    )

    def launch(
        capacity: int, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        slots, rows = ids.numel(), row_to_slot.numel()
        shares = parts(slots, least)
        if shares == 1:
            table = None if fits_stack else new_table(2)
            kernel(1, table, ids, slot_to_row, row_to_slot, counts, offsets, _ALL_PHASES, 1, slots, rows, capacity)
            return
        tensors = new_table(shares + 1), ids, slot_to_row, row_to_slot, counts, offsets
        for phase, threads in (COUNT, shares), (SCAN, 1), (PLACE, shares):
            kernel(threads, *tensors, phase, shares, slots, rows, capacity)

    return launch


def keep_highest(experts: int, priority: Slots) -> KeepHighestLaunch:
    kernel = Kernel("routing.kernels.priority").bind(
        "priority row_to_slot offsets keys ids", "capacity", code=FLOAT_CODES[priority.dtype], experts=experts
    )
    new_keys = allocator(CPU, int32)

    def launch(capacity: int, priority: Tensor, row_to_slot: Tensor, offsets: Tensor, ids: Tensor) -> None:
        slots = ids.numel()
        kernel(parts(slots, _SLOTS_PER_THREAD), priority, row_to_slot, offsets, new_keys(slots), ids, capacity)

    return launch


def route(gating: GateSpec, planning: PlanSpec, inputs: GateInputs) -> RouteLaunch:
    return unfused.route(gate(gating, inputs), make_plan(planning, contiguous(CPU, int32, gating.k)))


def sort_slots(ids: Slots) -> SortLaunch:
    kernel = Kernel("routing.kernels.sort").bind("ids slot_to_row row_to_slot", "slots", itemsize=ids.itemsize)
    return lambda ids, slot_to_row, row_to_slot: kernel(1, ids, slot_to_row, row_to_slot, ids.numel())


def invert_index(index: Slots) -> InvertIndexLaunch:
    kernel = Kernel("routing.kernels.invert_index").bind(
        "index row_to_slot next_slot", "slots rows start stop", itemsize=index.itemsize
    )

    def launch(start: int, end: int, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
        kernel(1, index, row_to_slot, next_slot, index.numel(), row_to_slot.numel(), start, end)

    return launch
