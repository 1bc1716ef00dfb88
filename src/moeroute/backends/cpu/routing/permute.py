"""Launching the kernel that copies tokens to their rows."""

from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, SLOT_BYTES, kernel, parts, should_stream
from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import Window


def permute(
    window: Window, tokens: Tensor, index: Tensor, row_to_slot: Tensor | None, offsets: Tensor | None, out: Tensor
) -> None:
    tokens, stride = dense_rows(tokens)
    index = dense_index(index)
    count, k = index.shape
    itemsize, size = tokens.itemsize, out.nbytes + tokens.nbytes
    experts = 0
    if offsets is not None:
        offsets, experts = offsets.contiguous(), offsets.numel()
        if not experts:
            row_to_slot = offsets = None
    threads = parts(size + SLOT_BYTES * count * k, BYTES_PER_THREAD)
    kernel("routing.kernels.permute")(
        *(threads, 1, threads, tokens, stride * itemsize, tokens.shape[1] * itemsize),
        *(index, index.itemsize, count * k, k, *window),
        *(dense(row_to_slot), offsets, experts, out, should_stream(size)),
    )
