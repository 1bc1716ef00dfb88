"""Launching the kernels of the weighted sum and of its gradients."""

from torch import Tensor, float32

from moeroute.backends.cpu.launch import (
    BYTES_PER_THREAD,
    FLOAT_CODES,
    SLOT_BYTES,
    STREAMING_BYTES,
    Kernel,
    in_units,
    parts,
    workspace,
)
from moeroute.backends.cpu.limits import SHORT_BATCH, SHORT_LOOKAHEAD, TERM_BYTES, TERMS_AHEAD, TERMS_PER_BATCH
from moeroute.backends.protocol import Addends, UnpermuteBackwardLaunch, UnpermuteBackwardSpec, UnpermuteLaunch
from moeroute.runtime.metadata import Maybe, Rows, Slots

_SHORT_ROW, _SHORT_UNIT = 256, 16  # In values. Each number of units is a kernel.


def unpermute(k: int, rows: Rows, index: Slots, weights: Slots | None, addends: Addends) -> UnpermuteLaunch:
    hidden = rows.shape[1]
    row_size, slot_work = hidden * rows.itemsize, SLOT_BYTES * k
    if hidden <= _SHORT_ROW:
        code = Kernel("routing.kernels.unpermute_short", rows.dtype, *in_units(hidden, _SHORT_UNIT))
        terms = 24 * (max(SHORT_BATCH, k) + SHORT_LOOKAHEAD + 16)
    else:
        code = Kernel("routing.kernels.unpermute", rows.dtype)
        terms = TERM_BYTES * (TERMS_PER_BATCH + TERMS_AHEAD + 2 * k + 2)
    new_workspace = workspace(terms)
    kernel = code.bind(
        "rows index weights out skip1 skip2 bias ids workspace",
        "tokens start stop streaming",
        workspace_size=terms,
        stride=rows.row_stride,
        hidden=hidden,
        itemsize=index.itemsize,
        k=k,
        weights_code=FLOAT_CODES[float32 if weights is None else weights.dtype],
        experts=0 if addends.bias is None else addends.bias.shape[0],
        ids_itemsize=0 if addends.ids is None else addends.ids.itemsize,
    )

    def launch(
        tokens: int,
        start: int,
        end: int,
        rows: Tensor,
        index: Tensor,
        weights: Maybe,
        out: Tensor,
        skip1: Maybe = None,
        skip2: Maybe = None,
        bias: Maybe = None,
        ids: Maybe = None,
    ) -> None:
        size = (tokens + (end - start if end - start < tokens * k else tokens * k)) * row_size
        threads, streaming = parts(size + tokens * slot_work, BYTES_PER_THREAD), size >= STREAMING_BYTES
        scratch = new_workspace and new_workspace(threads)
        kernel(threads, rows, index, weights, out, skip1, skip2, bias, ids, scratch, tokens, start, end, streaming)

    return launch


def unpermute_backward(
    spec: UnpermuteBackwardSpec,
    grad_out: Rows,
    rows: Rows | None,
    index: Slots,
    weights: Slots | None,
    rows_repeat: bool,
) -> UnpermuteBackwardLaunch:
    k, hidden = spec.k, grad_out.shape[1]
    row_size = hidden * grad_out.itemsize
    kernel = Kernel("routing.kernels.unpermute_backward", grad_out.dtype).bind(
        "grad_out rows index weights row_to_slot next_slot grad_rows grad_weights",
        "slots start stop row_count streaming",
        grad_stride=grad_out.row_stride,
        stride=0 if rows is None else rows.row_stride,
        hidden=hidden,
        itemsize=index.itemsize,
        k=k,
        weights_code=FLOAT_CODES[float32 if weights is None else weights.dtype],
        grad_weights_code=FLOAT_CODES[spec.weights_dtype or float32],
    )

    def launch(
        tokens: int,
        start: int,
        end: int,
        grad_out: Tensor,
        rows: Maybe,
        index: Tensor,
        weights: Maybe,
        row_to_slot: Maybe,
        next_slot: Maybe,
        grad_rows: Maybe,
        grad_weights: Maybe,
    ) -> None:
        row_count = 0 if grad_rows is None else grad_rows.shape[0]
        size = (tokens + row_count + (0 if rows is None else end - start)) * row_size
        tensors = grad_out, rows, index, weights, row_to_slot, next_slot, grad_rows, grad_weights
        threads = parts(size + SLOT_BYTES * tokens * k, BYTES_PER_THREAD)
        kernel(threads, *tensors, tokens * k, start, end, row_count, size >= STREAMING_BYTES)

    return launch
