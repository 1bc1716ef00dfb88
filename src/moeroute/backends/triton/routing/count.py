"""How many slots name each expert."""

import triton.language as tl
from torch import Tensor, int32

from moeroute.backends.protocol import CountLaunch
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.plan import MAX_BINS, bins_for
from moeroute.runtime.metadata import Flat

_COUNTED_SLOTS = 1024


@Kernel
def _count(
    ids: tl.tensor,
    counts: tl.tensor,
    slots: tl.int32,
    experts: tl.int32,
    SLOTS: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    slot = block_of(tl.program_id(0), SLOTS)
    expert, valid = locate(ids + slot, slot < slots, 0, experts)
    if BINS is None:
        tl.atomic_add(counts + expert, 1, valid, sem="relaxed")
    else:  # Additions to a few counters would queue up, so add up this program's first.
        found = tl.histogram(tl.where(valid, expert, 0), BINS, mask=valid)
        tl.atomic_add(counts + tl.arange(0, BINS), found, found > 0, sem="relaxed")


def count_slots(experts: int, running: bool, ids: Flat) -> CountLaunch:
    run = _count.variant(4, SLOTS=_COUNTED_SLOTS, BINS=bins_for(experts) if experts <= MAX_BINS else None).bind(
        ids.device, "slots ids counts", ids=ids, counts=int32, experts=experts
    )

    def launch(ids: Tensor, counts: Tensor) -> None:
        slots = ids.numel()
        run(-(-slots // _COUNTED_SLOTS), slots, ids, counts.zero_())
        if running:
            counts.cumsum_(0)

    return launch
