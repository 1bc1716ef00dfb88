"""The plan: where each (token, choice) slot goes in the buffer that is sorted by expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend, PlanSpec
from moeroute.ops.dispatch import NoOptions, operator
from moeroute.runtime.cache import maker, prepared
from moeroute.runtime.checks import (
    FLOATING,
    INT32,
    INTEGER,
    MAX_EXPERTS,
    MAX_INDEX,
    SLOTS,
    check_count,
    check_flag,
    check_int,
    check_matrix,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import MISSING_TENSOR, ArgumentError, invalid
from moeroute.runtime.metadata import Flat, Meta, Slots, contiguous

PlanFields = tuple[Tensor, Tensor, Tensor, Tensor]


class Plan(NamedTuple):
    """A stable sort of slots by expert. Slot t*k + j is token t's choice j. All fields are int32."""

    slot_to_row: Tensor
    """[T, k]; -1 for a skipped slot."""
    row_to_slot: Tensor
    """[R]; -1 for a row that holds no slot."""
    counts: Tensor
    """Slots kept, per local expert."""
    offsets: Tensor
    """The end of each local expert's padded run of rows, as `grouped_mm` takes it."""

    def trim(self) -> "Plan":
        """The same plan without the rows after the last expert's. On CUDA this waits for the device."""
        used = self.offsets[-1].item() if self.offsets.shape[0] else 0
        return Plan(self.slot_to_row, self.row_to_slot.narrow(0, 0, used), self.counts, self.offsets)  # type: ignore[arg-type]


def make_plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    local_experts: range | None = None,
    capacity: int | None = None,
    align: int = 1,
    pad_to_capacity: bool = False,
    priority: Tensor | None = None,
) -> Plan:
    """Sort the slots of `expert_ids` [T, k] by expert, keeping their order within an expert.

    The number of rows is the worst case for the shapes and options, so it is known without reading the ids.

    Args:
        local_experts: a range of ids with step 1, all by default. Slots with any other id are skipped.
        capacity: the most slots that an expert takes; later ones are skipped.
        align: pad each expert's run of rows to a multiple of this.
        pad_to_capacity: give every local expert exactly `capacity` rows, so that rows can be viewed as [E, C, H].
        priority: floating [T, k]. An expert over `capacity` keeps its highest slots, ties to the earlier.
    """
    first, stop = (None, None) if local_experts is None else as_bounds(local_experts)
    options = (num_experts, capacity is not None, align, pad_to_capacity, first, stop)
    if priority is None:
        return _prepare_plan(options, expert_ids, capacity)
    if isinstance(priority, Tensor) and priority.requires_grad:
        priority = priority.detach()
    return _prepare_ranked_plan(options, expert_ids, priority, capacity)


@prepared
def _prepare_plan(options: tuple[Any, ...], ids: Slots) -> Callable[[Tensor, int | None], Plan]:
    spec = _check_plan_call(options, ids)
    sort, as_plan = sort_by_expert.prepare(spec, ids), maker(Plan)
    return lambda ids, capacity: as_plan(sort(ids, check_plan_sizes(spec, ids.numel(), capacity)))


@prepared
def _prepare_ranked_plan(
    options: tuple[Any, ...], ids: Slots, priority: Slots
) -> Callable[[Tensor, Tensor, int | None], Plan]:
    spec = _check_plan_call(options, ids)
    check_matrix("priority", priority, FLOATING, "[T, k]", ids)
    if not spec.has_capacity:
        raise invalid("capacity", "given with priority", None)
    sort, as_plan = _sort_highest.prepare(spec, ids, priority), maker(Plan)

    def run(ids: Tensor, priority: Tensor, capacity: int | None) -> Plan:
        if priority.shape != ids.shape:
            raise wrong_shape("priority", priority, ids.shape)
        return as_plan(sort(ids, priority, check_plan_sizes(spec, ids.numel(), capacity)))

    return run


def _check_plan_call(options: tuple[Any, ...], ids: Slots) -> PlanSpec:
    check_matrix("expert_ids", ids, INTEGER, "[T, k]")
    return plan_spec(check_int("num_experts", options[0], 1, MAX_EXPERTS), *options[1:])


def as_bounds(local_experts: Any) -> tuple[int, int]:
    if not isinstance(local_experts, range) or local_experts.step != 1:
        raise invalid("local_experts", "a range with step 1", repr(local_experts))
    return local_experts.start, local_experts.stop


def plan_spec(
    experts: int, has_capacity: bool, align: int, pads: bool, first: int | None, stop: int | None
) -> PlanSpec:
    """Validate the plan's options."""
    if first is None or stop is None:
        first, stop = 0, experts
    if not 0 <= first <= stop <= experts:
        raise invalid("local_experts", f"within range(0, {experts})", range(first, stop))
    if (pads := check_flag("pad_to_capacity", pads)) and not has_capacity:
        raise invalid("capacity", "given with pad_to_capacity", None)
    return PlanSpec(first, stop - first, has_capacity, check_int("align", align, 1), pads)


def check_plan_sizes(spec: PlanSpec, slots: int, capacity: int | None) -> int:
    """Return the capacity as the operator takes it."""
    check_count(SLOTS, slots)
    asked = MAX_INDEX if capacity is None else check_int("capacity", capacity, 0, 2**63 - 1)
    capacity = min(asked, MAX_INDEX)
    if spec.pads_to_capacity:
        check_count("the number of rows after padding to capacity", spec.experts * asked)
        if spec.align != 1 and asked % spec.align:
            raise invalid("capacity", f"a multiple of align, {spec.align}, with pad_to_capacity", asked)
    elif spec.align != 1:
        check_count("the number of rows after padding to align", _most_rows(spec, slots, capacity))
    return capacity


def _most_rows(spec: PlanSpec, slots: int, capacity: int) -> int:
    _, experts, has_capacity, align, pads_to_capacity = spec
    if pads_to_capacity:
        return experts * capacity
    rows: Any = slots  # Symbolic while tracing.
    if align != 1:
        rows = (slots + torch.sym_min(experts, slots) * (align - 1)) // align * align
    if has_capacity:
        rows = torch.sym_min(rows, experts * ((capacity + align - 1) // align * align))
    return rows


def plan_allocator(backend: Backend, spec: PlanSpec, device: torch.device, k: int) -> Callable[[int, int], PlanFields]:
    """Takes T and the capacity."""
    new_matrix, new_vector = backend.allocator(device, int32, k), backend.allocator(device, int32)
    experts, has_a_row_per_slot = spec.experts, spec.align == 1 and not spec.has_capacity

    def allocate(tokens: int, capacity: int) -> PlanFields:
        rows = tokens * k if has_a_row_per_slot else _most_rows(spec, tokens * k, capacity)
        return new_matrix(tokens), new_vector(rows), new_vector(experts), new_vector(experts)

    return allocate


def not_a_plan(value: Any) -> ArgumentError:
    if value is None:
        return ArgumentError("plan must be a Plan, but was None", MISSING_TENSOR)
    return invalid("plan", "a Plan", type(value).__name__)


def check_plan(slot_to_row: Slots, row_to_slot: Flat, like: Meta) -> int:
    """Return k. Users can build a plan themselves, so nothing about it is taken on trust."""
    _, k = check_matrix("plan.slot_to_row", slot_to_row, INT32, "[T, k]", like)
    check_vector("plan.row_to_slot", row_to_slot, like)
    return k


def check_vector(name: str, value: Meta | None, like: Meta) -> None:
    shape = check_tensor(name, value, INT32, like)
    if len(shape) != 1:
        raise invalid(name, "one-dimensional", list(shape))


def slot_planner(backend: Backend, spec: PlanSpec, ids: Slots) -> Callable[[Tensor, int], PlanFields]:
    launch, new_plan = backend.make_plan(spec, ids), plan_allocator(backend, spec, ids.device, ids.shape[1])

    def run(ids: Tensor, capacity: int) -> PlanFields:
        slot_to_row, row_to_slot, counts, offsets = fields = new_plan(ids.shape[0], capacity)
        launch(capacity, ids, slot_to_row, row_to_slot, counts, offsets)
        return fields

    return run


sort_by_expert = operator("make_plan", ["capacity"])(slot_planner)


@operator("make_plan_by_priority", ["capacity"])
def _sort_highest(
    backend: Backend, spec: PlanSpec, ids: Slots, priority: Slots
) -> Callable[[Tensor, Tensor, int], PlanFields]:
    """One sort lists each expert's slots, and a second places those that it keeps."""
    list_slots = slot_planner(backend, PlanSpec(spec.first_expert, spec.experts), ids)
    keep_highest = backend.keep_highest(spec.experts, priority)
    place = slot_planner(backend, spec._replace(first_expert=0), contiguous(ids.device, int32, ids.shape[1]))

    def run(ids: Tensor, priority: Tensor, capacity: int) -> PlanFields:
        kept_ids, row_to_slot, _, offsets = list_slots(ids, MAX_INDEX)  # Skipped slots have their -1 already.
        keep_highest(capacity, priority, row_to_slot, offsets, kept_ids)
        return place(kept_ids, capacity)

    return run


def slot_sorter(backend: Backend, spec: NoOptions, ids: Slots) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A flat `slot_to_row` and `row_to_slot` for ids with no known bound. No slot is skipped: negative ids go last."""
    launch, new_vector = backend.sort_slots(ids), backend.allocator(ids.device, int32)

    def run(ids: Tensor) -> tuple[Tensor, Tensor]:
        slots = ids.numel()
        slot_to_row, row_to_slot = new_vector(slots), new_vector(slots)
        launch(ids, slot_to_row, row_to_slot)
        return slot_to_row, row_to_slot

    return run


sort_slots = operator("sort_slots")(slot_sorter)


@prepared
def count_ids(options: tuple[Any, ...], ids: Slots) -> Callable[[Tensor], Tensor]:
    """For each expert, how many of `ids`, of any shape, name it; or in a running count, name it or an earlier one.

    The options are the names of the two arguments, the number of experts and whether the count is running.
    """
    ids_name, experts_name, experts, running = options
    check_tensor(ids_name, ids, INTEGER)
    count = _count_slots.prepare(Counting(check_int(experts_name, experts, 1, MAX_EXPERTS), running), ids)
    description = f"the number of {ids_name}"

    def run(ids: Tensor) -> Tensor:
        check_count(description, ids.numel())
        return count(ids)

    return run


class Counting(NamedTuple):
    experts: int
    running: bool


@operator("count_slots")
def _count_slots(backend: Backend, spec: Counting, ids: Slots) -> Callable[[Tensor], Tensor]:
    launch, new_vector = backend.count_slots(spec.experts, spec.running, ids), backend.allocator(ids.device, int32)

    def run(ids: Tensor) -> Tensor:
        counts = new_vector(spec.experts)
        launch(ids, counts)
        return counts

    return run
