"""Launching the kernels that sort, count and link slots."""

from torch import Tensor, int32

from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.launch import kernel, parts, workspace
from moeroute.backends.cpu.limits import COUNT, LINE, PLACE, SCAN
from moeroute.backends.cpu.routing.gate import gate
from moeroute.backends.layout import dense_index
from moeroute.backends.protocol import PlanSpec, RouteSpec, Window

_SLOTS_PER_THREAD = 16_384


def make_plan(
    spec: PlanSpec, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
) -> None:
    _sort_by_counting(COUNT | SCAN | PLACE, spec, ids, slot_to_row, row_to_slot, counts, offsets)


def count_slots(ids: Tensor, counts: Tensor, totals: Tensor | None) -> None:
    totals = empty(counts, counts.shape, int32) if totals is None else totals
    _sort_by_counting(COUNT | SCAN, PlanSpec(0, counts.numel(), None, 1), ids, None, None, counts, totals)


def _sort_by_counting(
    phases: int,
    spec: PlanSpec,
    ids: Tensor,
    slot_to_row: Tensor | None,
    row_to_slot: Tensor | None,
    counts: Tensor,
    offsets: Tensor,
) -> None:
    first, experts, capacity, align = spec
    ids, slots = dense_index(ids), ids.numel()
    capacity = slots if capacity is None else capacity
    rows = 0 if row_to_slot is None else row_to_slot.numel()
    size = (4 * experts + LINE) & -LINE
    launch = kernel("routing.kernels.plan")
    arguments = (size, ids, ids.itemsize, slots, first, experts, capacity, align, slot_to_row, row_to_slot, rows)
    count = parts(slots, _SLOTS_PER_THREAD + experts)
    if count == 1:
        launch(1, 1, phases, 1, workspace(1, 2 * size), *arguments, counts, offsets)
        return
    table = empty(ids, ((count + 1) * size // 4,), int32)
    for phase, tasks in (COUNT, count), (SCAN, 1), (PLACE, count):
        if phase & phases:
            launch(tasks, 1, phase, count, table, *arguments, counts, offsets)


def route(
    spec: RouteSpec,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    *plan: Tensor,
) -> None:
    gate(spec.gate, logits, bias, mask, replay, weights, ids)
    make_plan(spec.plan, ids, *plan)


def sort_slots(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
    ids = dense_index(ids)
    kernel("routing.kernels.sort")(1, 1, ids, ids.itemsize, ids.numel(), slot_to_row, row_to_slot)


def link_slots(window: Window, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
    index = dense_index(index)
    kernel("routing.kernels.invert_index")(
        1, 1, index, index.itemsize, index.numel(), *window, row_to_slot, row_to_slot.numel(), next_slot
    )
