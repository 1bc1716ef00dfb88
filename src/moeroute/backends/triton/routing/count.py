"""How many slots name each expert."""

from collections.abc import Callable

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
    blocks: tl.int32,
    experts: tl.int32,
    SLOTS: tl.constexpr,
    BINS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each sequence has `slots` ids, `blocks` programs and a row of `counts`."""
    await_inputs(OVERLAP)
    sequence, slot = (tl.program_id(0) // blocks).to(tl.int64), block_of(tl.program_id(0) % blocks, SLOTS)
    expert, valid = locate(ids + sequence * slots + slot, slot < slots, 0, experts)
    counts += sequence * experts
    if BINS is None:
        tl.atomic_add(counts + expert, 1, valid, sem="relaxed")
    else:  # Additions to a few counters would queue up, so add up this program's first.
        found = tl.histogram(tl.where(valid, expert, 0), BINS, mask=valid)
        tl.atomic_add(counts + tl.arange(0, BINS), found, found > 0, sem="relaxed")


def count_by_sequence(experts: int, ids: Flat) -> Callable[[int, int, Tensor, Tensor], None]:
    """The launch takes the number of sequences, the slots of each, the ids and `counts` [sequences, E]."""
    run = _count.variant(4, SLOTS=_COUNTED_SLOTS, BINS=bins_for(experts) if experts <= MAX_BINS else None).bind(
        ids.device, "slots blocks ids counts", ids=ids, counts=int32, experts=experts
    )

    def launch(sequences: int, slots: int, ids: Tensor, counts: Tensor) -> None:
        blocks = -(-slots // _COUNTED_SLOTS)
        run(sequences * blocks, slots, blocks, ids, counts.zero_())

    return launch


def count_slots(experts: int, running: bool, ids: Flat) -> CountLaunch:
    count = count_by_sequence(experts, ids)

    def launch(ids: Tensor, counts: Tensor) -> None:
        count(1, ids.numel(), ids, counts)
        if running:
            counts.cumsum_(0)

    return launch
