"""Launching the kernels that copy tokens to their rows."""

from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, SLOT_BYTES, STREAMING_BYTES, Kernel, in_units, parts
from moeroute.backends.cpu.limits import LINE
from moeroute.backends.protocol import PermuteLaunch
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots

_SHORT_ROW = 13 * LINE  # Each number of lines is a kernel.


def permute(k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None) -> PermuteLaunch:
    row_size, slot_work = tokens.shape[1] * tokens.itemsize, SLOT_BYTES * k
    if row_size <= _SHORT_ROW:
        code = Kernel("routing.kernels.permute_short", *in_units(row_size, LINE))
    else:
        code = Kernel("routing.kernels.permute")
    kernel = code.bind(
        "tokens index row_to_slot offsets out",
        "count start stop streaming",
        stride=tokens.row_stride * tokens.itemsize,
        row_size=row_size,
        itemsize=index.itemsize,
        k=k,
        experts=-1 if offsets is None else offsets.shape[0],
    )

    def launch(
        count: int,
        start: int,
        end: int,
        tokens: Tensor,
        index: Tensor,
        row_to_slot: Tensor | None,
        offsets: Tensor | None,
        out: Tensor,
    ) -> None:
        size = (count + end - start) * row_size
        threads = parts(size + count * slot_work, BYTES_PER_THREAD)
        kernel(threads, tokens, index, row_to_slot, offsets, out, count, start, end, size >= STREAMING_BYTES)

    return launch
