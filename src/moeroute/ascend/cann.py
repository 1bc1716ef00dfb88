"""CANN's operators by their own names and limits, over the core's kernels."""

from collections.abc import Sequence

from torch import Tensor

from moeroute.backends.protocol import GateSpec, Window
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.gate import gate_with_rows
from moeroute.ops.permutation import scatter_rows, sum_rows
from moeroute.ops.plan import sort_slots
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    check_count,
    check_int,
    check_matrix,
    check_out,
    check_shape,
    check_slots,
    check_tensor,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.shortcut import shortcut

MAX_GATE_K = 1024
MAX_WEIGHTED_K = 512


@shortcut
def moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """MoeGatingTopKSoftmax: the `k` largest of `softmax(x, -1)`, for `x` [N, E] or [B, S, E].

    Returns `y` in x's dtype, `expert_idx`, which is E where `finished` is true, and `row_idx[n, j] = j*N + n`.
    """
    shape = check_tensor("x", x, FLOATING)
    flat = len(shape) == 2
    if not flat and len(shape) != 3:
        raise invalid("x", "of shape [N, E] or [B, S, E]", list(shape))
    experts = check_int("the number of experts", shape[-1], 1, MAX_EXPERTS)
    k = check_int("k", k, 1, experts if experts < MAX_GATE_K else MAX_GATE_K)
    check_count("the number of tokens times k", shape[0] * k if flat else shape[0] * shape[1] * k)
    if finished is not None:
        check_shape("finished", finished, BOOL, shape[:-1], x)
    spec = GateSpec._make((k, "softmax", False, 1.0, 1, 1, 1, x.dtype))
    if flat:
        return gate_with_rows(spec, x, finished)
    y, expert_idx, row_idx = gate_with_rows(spec, x.flatten(0, 1), None if finished is None else finished.flatten())
    return y.view(*shape[:2], k), expert_idx.view(*shape[:2], k), row_idx.view(*shape[:2], k)


@shortcut
def moe_token_permute_with_ep(tokens: Tensor, indices: Tensor, range: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """Sort the slots of `indices` [T, k] stably by value, negative ids last, and gather one range of that order.

    Returns the tokens at positions `range[0]` to `range[1] - 1`, and every slot's position, [T*k].
    """
    check_matrix("tokens", tokens, None, "[T, H]")
    count, k = check_slots("indices", indices, tokens)
    window = _check_range(range, count * k)
    slot_to_row, _ = sort_slots(NO_OPTIONS, indices)
    return scatter_rows(window, tokens, slot_to_row, None, None), slot_to_row.view(-1)


@shortcut
def moe_token_unpermute_with_ep(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    num_topk: int,
    range: Sequence[int] | None,
    padded_mode: bool = False,
    restore_shape: None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """MoeTokenUnpermuteWithEp: each token's weighted sum over one rank's `range = (start, end)` of the sorted rows.

        out[t] = sum of probs[t, j] * permuted_tokens[i - start],  i = sorted_indices[t*num_topk + j],
                 over the j with start <= i < end and probs[t, j] != 0

    `permuted_tokens` holds that range alone. `range=None` means (0, 0), and `probs=None` gives a plain sum.
    """
    window, index = unpermute_arguments(
        permuted_tokens, sorted_indices, probs, num_topk, range, padded_mode, restore_shape, out
    )
    return sum_rows(window, permuted_tokens, index, probs, None, out=out)


def unpermute_arguments(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    num_topk: int,
    range: Sequence[int] | None,
    padded_mode: bool,
    restore_shape: None,
    out: Tensor | None,
) -> tuple[Window, Tensor]:
    """Validate a call of `moe_token_unpermute_with_ep`; return its range, and a [T, k] view of its indices."""
    rows, hidden = check_matrix("permuted_tokens", permuted_tokens, FLOATING, "[R, H]")
    shape = check_tensor("sorted_indices", sorted_indices, INTEGER, permuted_tokens)
    k = check_int("num_topk", num_topk, 1) if probs is None else check_int("num_topk", num_topk, 1, MAX_WEIGHTED_K)
    if len(shape) != 1 or shape[0] % k:
        raise invalid("sorted_indices", f"of shape [T * {k}]", list(shape))
    check_count("the length of sorted_indices", shape[0])
    check_count("the number of permuted_tokens", rows)
    tokens = shape[0] // k
    if probs is not None:
        check_shape("probs", probs, FLOATING, (tokens, k), permuted_tokens)
    window = _check_range(range, 2**63 - 1)
    if window.end - window.start > rows:
        raise invalid("range", f"no longer than the {rows} rows of permuted_tokens", tuple(window))
    refuse_padded_mode(padded_mode)
    if restore_shape is not None:
        raise invalid("restore_shape", "None", restore_shape)
    if out is not None:
        check_out(out, (tokens, hidden), permuted_tokens, probs)
    return window, sorted_indices.view(tokens, k)


def refuse_padded_mode(padded_mode: bool) -> None:
    if padded_mode:
        raise invalid("padded_mode", "False", padded_mode)


def _check_range(bounds: Sequence[int] | None, limit: int) -> Window:
    if bounds is None:
        return Window(0, 0)
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise invalid("range", "a pair (start, end) or None", repr(bounds))
    start = check_int("the start of range", bounds[0], 0, limit)
    return Window(start, check_int("the end of range", bounds[1], start, limit))
