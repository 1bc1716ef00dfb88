"""The plan: where each (token, choice) slot goes in the buffer that is sorted by expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, int32

from moeroute.backends.protocol import Backend, PlanSpec
from moeroute.ops.dispatch import NoOptions, operator
from moeroute.runtime.checks import (
    INT32,
    INTEGER,
    MAX_EXPERTS,
    MAX_INDEX,
    check_count,
    check_int,
    check_matrix,
    check_tensor,
)
from moeroute.runtime.errors import MISSING_TENSOR, ArgumentError, invalid
from moeroute.runtime.shortcut import shortcut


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


@shortcut
def make_plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    local_experts: range | None = None,
    capacity: int | None = None,
    align: int = 1,
) -> Plan:
    """Sort the slots of `expert_ids` [T, k] by expert, keeping their order within an expert.

    The number of rows is the worst case for the shapes and options, so it is known without reading the ids.

    Args:
        local_experts: a range of ids with step 1, all by default. Slots with any other id are skipped.
        capacity: the most slots that an expert takes; later ones are skipped.
        align: pad each expert's run of rows to a multiple of this.
    """
    tokens, k = check_matrix("expert_ids", expert_ids, INTEGER, "[T, k]")
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    return Plan._make(sort_by_expert(plan_spec(tokens * k, num_experts, local_experts, capacity, align), expert_ids))


def plan_spec(slots: int, experts: int, local_experts: range | None, capacity: int | None, align: int) -> PlanSpec:
    """Validate the plan's options."""
    check_count("the number of tokens times k", slots)
    first, stop = 0, experts
    if local_experts is not None:
        if not isinstance(local_experts, range) or local_experts.step != 1:
            raise invalid("local_experts", "a range with step 1", repr(local_experts))
        first, stop = local_experts.start, local_experts.stop
        if not 0 <= first <= stop <= experts:
            raise invalid("local_experts", f"within range(0, {experts})", local_experts)
    if capacity is not None:
        capacity = min(check_int("capacity", capacity, 0, 2**63 - 1), MAX_INDEX)
    spec = PlanSpec(first, stop - first, capacity, check_int("align", align, 1))
    if align != 1:
        check_count("the number of rows after padding to align", _most_rows(spec, slots))
    return spec


def _most_rows(spec: PlanSpec, slots: int) -> int:
    _, experts, capacity, align = spec
    rows: Any = slots  # Symbolic while tracing.
    if align != 1:
        rows = (slots + torch.sym_min(experts, slots) * (align - 1)) // align * align
    if capacity is not None:
        rows = torch.sym_min(rows, experts * ((capacity + align - 1) // align * align))
    return rows


def empty_plan(backend: Backend, spec: PlanSpec, ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens, k = ids.shape
    return (
        backend.empty(ids, (tokens, k), int32),
        backend.empty(ids, (_most_rows(spec, tokens * k),), int32),
        backend.empty(ids, (spec.experts,), int32),
        backend.empty(ids, (spec.experts,), int32),
    )


def check_plan(plan: Any, like: Tensor) -> tuple[int, int, int]:
    """Return T, k and R. Users can build a plan themselves, so nothing about it is taken on trust."""
    if not isinstance(plan, Plan):
        if plan is None:
            raise ArgumentError("plan must be a Plan, but was None", MISSING_TENSOR)
        raise invalid("plan", "a Plan", type(plan).__name__)
    tokens, k = check_matrix("plan.slot_to_row", plan.slot_to_row, INT32, "[T, k]", like)
    rows = check_vector("plan.row_to_slot", plan.row_to_slot, like)
    check_count("the number of slots", tokens * k)
    check_count("the number of rows", rows)
    return tokens, k, rows


def check_vector(name: str, value: Tensor, like: Tensor) -> int:
    shape = check_tensor(name, value, INT32, like)
    if len(shape) != 1:
        raise invalid(name, "one-dimensional", list(shape))
    return shape[0]


@operator("make_plan")
def sort_by_expert(backend: Backend, spec: PlanSpec, ids: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    fields = empty_plan(backend, spec, ids)
    backend.make_plan(spec, ids, *fields)
    return fields


@operator("sort_slots")
def sort_slots(backend: Backend, spec: NoOptions, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`slot_to_row` and `row_to_slot` for ids with no known bound. No slot is skipped: negative ids sort last."""
    tokens, k = ids.shape
    slot_to_row, row_to_slot = backend.empty(ids, (tokens, k), int32), backend.empty(ids, (tokens * k,), int32)
    backend.sort_slots(ids, slot_to_row, row_to_slot)
    return slot_to_row, row_to_slot


def count_ids(name: str, ids: Tensor, experts: int, running: bool) -> Tensor:
    """For each expert, how many of `ids`, of any shape, name it; or with `running`, name it or an earlier one."""
    shape = check_tensor(name, ids, INTEGER)
    check_count(f"the number of {name}", ids.numel())
    return _count_slots(_Counting(experts, running), ids if len(shape) == 2 else ids.reshape(-1, 1))


class _Counting(NamedTuple):
    experts: int
    running: bool


@operator("count_slots")
def _count_slots(backend: Backend, spec: _Counting, ids: Tensor) -> Tensor:
    counts = backend.empty(ids, (spec.experts,), int32)
    totals = backend.empty(ids, (spec.experts,), int32) if spec.running else None
    backend.count_slots(ids, counts, totals)
    return counts if totals is None else totals
