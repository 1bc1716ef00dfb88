"""Launching the kernels of the weighted sum and of its gradients."""

from torch import Tensor

from moeroute.backends.cpu.launch import (
    BYTES_PER_THREAD,
    FLOAT_CODES,
    SLOT_BYTES,
    kernel,
    parts,
    should_stream,
    workspace,
)
from moeroute.backends.cpu.limits import LINE, TERM_BYTES, TERMS_AHEAD, TERMS_PER_BATCH
from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import Addends, Window

_NO_ADDENDS = (None, None, None, 0, None, 0)


def unpermute(
    window: Window,
    rows: Tensor,
    index: Tensor,
    weights: Tensor | None,
    out: Tensor,
    addends: Addends | None = None,
    launch: bool = True,
) -> None:
    index = dense_index(index)
    tokens, k = index.shape
    size = out.nbytes + min(out.nbytes * k, (window.end - window.start) * out.shape[1] * out.itemsize)
    threads = parts(size + SLOT_BYTES * tokens * k, BYTES_PER_THREAD)
    terms = (TERMS_PER_BATCH + TERMS_AHEAD + 2 * k + 2) * TERM_BYTES
    kernel("routing.kernels.unpermute", rows.dtype, _short_lines(out))(
        *(threads if launch else 0, 1, threads, workspace(threads, terms), terms, *dense_rows(rows), out.shape[1]),
        *(index, index.itemsize, tokens, k, *window, *_with_code(weights), out, should_stream(size)),
        *(_NO_ADDENDS if addends is None else _addend_arguments(addends)),
    )


def unpermute_backward(
    window: Window,
    grad_out: Tensor,
    rows: Tensor | None,
    index: Tensor,
    weights: Tensor | None,
    row_to_slot: Tensor | None,
    next_slot: Tensor | None,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    index = dense_index(index)
    tokens, k = index.shape
    row_count, size = (0, 0) if grad_rows is None else (grad_rows.shape[0], grad_rows.nbytes)
    size += grad_out.nbytes + (0 if rows is None else rows.nbytes)
    threads = parts(size + SLOT_BYTES * tokens * k, BYTES_PER_THREAD)
    kernel("routing.kernels.unpermute_backward", grad_out.dtype)(
        *(threads, 1, threads, *dense_rows(grad_out), *((None, 0) if rows is None else dense_rows(rows))),
        *(grad_out.shape[1], index, index.itemsize, tokens * k, k, *window, *_with_code(weights)),
        *(dense(row_to_slot), next_slot, grad_rows, row_count, *_with_code(grad_weights)),
        should_stream(size),
    )


def _short_lines(out: Tensor) -> int:
    """The lines that a row fits in, as a power of two, if that is no more than eight vectors hold; otherwise 0."""
    hidden = out.shape[1]
    return 1 << (max(hidden * out.itemsize - 1, 0) // LINE).bit_length() if hidden < 128 else 0


def _with_code(weights: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if weights is None else (weights.contiguous(), FLOAT_CODES[weights.dtype])


def _addend_arguments(addends: Addends) -> tuple[Tensor | int | None, ...]:
    skips = dense(addends.skip1), dense(addends.skip2)
    if addends.bias is None or addends.ids is None:
        return *skips, *_NO_ADDENDS[2:]
    ids = dense_index(addends.ids)
    return *skips, addends.bias.contiguous(), addends.bias.shape[0], ids, ids.itemsize
