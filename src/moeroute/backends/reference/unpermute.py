"""The weighted sum of each token's rows, and its gradients."""

import torch
from torch import Tensor

from moeroute.backends.protocol import Addends, Window
from moeroute.backends.reference.indexing import add_at, locate
from moeroute.backends.reference.scores import widest_float


def unpermute(
    window: Window,
    rows: Tensor,
    index: Tensor,
    weights: Tensor | None,
    out: Tensor,
    addends: Addends | None = None,
    launch: bool = True,
) -> None:
    if not launch:
        return
    dtype = torch.promote_types(rows.dtype, torch.float32)
    weights = rows.new_ones(index.shape, dtype=dtype) if weights is None else weights
    total = out.new_zeros(out.shape, dtype=torch.promote_types(dtype, weights.dtype))
    _add_rows(total, window, rows, index, weights)
    if addends is not None:
        if addends.bias is not None and addends.ids is not None:
            _add_rows(total, Window(0, addends.bias.shape[0]), addends.bias, addends.ids, weights)
        for skip in (addends.skip1, addends.skip2):
            if skip is not None:
                total += skip
    out.copy_(total)


def _add_rows(total: Tensor, window: Window, rows: Tensor, index: Tensor, weights: Tensor) -> None:
    if window.start == window.end:
        return
    target, named = locate(window, index)
    read = named & (weights != 0)
    for j in range(index.shape[1]):
        term = rows[target[:, j].where(read[:, j], 0)].to(total.dtype) * weights[:, j, None]
        total += term.where(read[:, j, None], 0)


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
    target, named = locate(window, index)
    grad_out = grad_out.to(widest_float(grad_out))
    if grad_rows is not None:
        count = grad_rows.shape[0]
        total = grad_out.new_zeros(count + 1, grad_out.shape[1])
        for j in range(index.shape[1]):
            term = grad_out if weights is None else grad_out * weights[:, j, None]
            add_at(total, target[:, j].where(named[:, j], count), term)
        grad_rows.copy_(total[:count])
    if grad_weights is not None and rows is not None:
        grad_weights.zero_()
        for j in range(index.shape[1] if window.start < window.end else 0):
            grad_weights[:, j] = (rows[target[:, j].where(named[:, j], 0)] * grad_out).sum(-1).where(named[:, j], 0)
