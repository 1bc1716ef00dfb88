"""The weighted sum of each token's rows, and its gradients."""

import torch
from torch import Tensor

from moeroute.backends.protocol import Addends, UnpermuteBackwardLaunch, UnpermuteBackwardSpec, UnpermuteLaunch
from moeroute.backends.reference.indexing import add_at, locate
from moeroute.backends.reference.launch import launch_of
from moeroute.backends.reference.scores import widest_float
from moeroute.runtime.metadata import Rows, Slots


def unpermute(k: int, rows: Rows, index: Slots, weights: Slots | None, addends: Addends) -> UnpermuteLaunch:
    return launch_of(_unpermute, k)


def unpermute_backward(
    spec: UnpermuteBackwardSpec,
    grad_out: Rows,
    rows: Rows | None,
    index: Slots,
    weights: Slots | None,
    rows_repeat: bool,
) -> UnpermuteBackwardLaunch:
    return launch_of(_unpermute_backward, spec.k)


def _unpermute(
    k: int,
    tokens: int,
    start: int,
    end: int,
    rows: Tensor,
    index: Tensor,
    weights: Tensor | None,
    out: Tensor,
    skip1: Tensor | None = None,
    skip2: Tensor | None = None,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
) -> None:
    dtype = torch.promote_types(rows.dtype, torch.float32)
    weights = rows.new_ones((tokens, k), dtype=dtype) if weights is None else weights
    total = out.new_zeros(out.shape, dtype=torch.promote_types(dtype, weights.dtype))
    _add_rows(total, start, end, rows, index.view(tokens, k), weights)
    if bias is not None and ids is not None:
        _add_rows(total, 0, bias.shape[0], bias, ids, weights)
    for skip in (skip1, skip2):
        if skip is not None:
            total += skip
    out.copy_(total)


def _add_rows(total: Tensor, start: int, end: int, rows: Tensor, index: Tensor, weights: Tensor) -> None:
    if start == end:
        return
    target, named = locate(start, end, index)
    read = named & (weights != 0)
    for j in range(index.shape[1]):
        term = rows[target[:, j].where(read[:, j], 0)].to(total.dtype) * weights[:, j, None]
        total += term.where(read[:, j, None], 0)


def _unpermute_backward(
    k: int,
    tokens: int,
    start: int,
    end: int,
    grad_out: Tensor,
    rows: Tensor | None,
    index: Tensor,
    weights: Tensor | None,
    row_to_slot: Tensor | None,
    next_slot: Tensor | None,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    target, named = locate(start, end, index.view(tokens, k))
    grad_out = grad_out.to(widest_float(grad_out))
    if grad_rows is not None:
        count = grad_rows.shape[0]
        total = grad_out.new_zeros(count + 1, grad_out.shape[1])
        for j in range(k):
            term = grad_out if weights is None else grad_out * weights[:, j, None]
            add_at(total, target[:, j].where(named[:, j], count), term)
        grad_rows.copy_(total[:count])
    if grad_weights is not None and rows is not None:
        grad_weights.zero_()
        for j in range(k if start < end else 0):
            grad_weights[:, j] = (rows[target[:, j].where(named[:, j], 0)] * grad_out).sum(-1).where(named[:, j], 0)
