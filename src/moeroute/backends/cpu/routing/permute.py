"""Launching the kernel that copies tokens to their rows."""

from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, SLOT_BYTES, STREAMING_BYTES, Kernel, parts
from moeroute.backends.protocol import PermuteLaunch
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots


def permute(k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None) -> PermuteLaunch:
    row_size, slot_work = tokens.shape[1] * tokens.itemsize, SLOT_BYTES * k
    kernel = Kernel("routing.kernels.permute").bind(
        "tokens index row_to_slot offsets out",
        "slots start stop streaming",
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
        kernel(threads, tokens, index, row_to_slot, offsets, out, count * k, start, end, size >= STREAMING_BYTES)

    return launch
