"""CANN's operators by their own names and limits, over the core's kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from moeroute.backends.protocol import GateSpec
from moeroute.ops.gate import gate_with_rows
from moeroute.ops.permute import sort_and_scatter
from moeroute.ops.unpermute import TopK, sum_rows
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    SLOTS,
    check_count,
    check_counts,
    check_int,
    check_logits,
    check_matrix,
    check_out,
    check_out_shape,
    check_tensor,
    count_tokens,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Flat, Maybe, Rows, Slots

MAX_GATE_K = 1024
MAX_WEIGHTED_K = 512

_SEQUENCES = (tuple, list)
Bounds = Sequence[int] | None


def moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """MoeGatingTopKSoftmax: the `k` largest of `softmax(x, -1)`, for `x` [N, E] or [B, S, E].

    Returns `y` in x's dtype, `expert_idx`, which is E where `finished` is true, and `row_idx[n, j] = j*N + n`.
    """
    return _prepare_gate((k,), x, finished)


@prepared
def _prepare_gate(
    options: tuple[int], x: Rows, finished: Flat | None
) -> Callable[[Tensor, Maybe], tuple[Tensor, Tensor, Tensor]]:
    spec = check_softmax_gate(options[0], False, x, finished)
    choose, k = gate_with_rows.prepare(spec, x, finished), spec.k
    return lambda x, finished: choose(x, finished, check_gate_sizes(k, x, finished))


def check_softmax_gate(k: int, renormalize: bool, x: Rows, finished: Flat | None) -> GateSpec:
    """Validate all that `check_gate_sizes` does not."""
    if len(check_tensor("x", x, FLOATING)) not in (2, 3):
        raise invalid("x", "of shape [N, E] or [B, S, E]", list(x.shape))
    experts = check_logits("x", x)
    k = check_int("k", k, 1, experts if experts < MAX_GATE_K else MAX_GATE_K)
    if finished is not None:
        check_tensor("finished", finished, BOOL, x)
    return GateSpec(k, "softmax", renormalize, 1.0, 1, 1, 1, x.dtype)


def check_gate_sizes(k: int, x: Tensor, finished: Maybe) -> int:
    """Return the number of tokens."""
    shape = x.shape
    tokens = shape[0] if len(shape) == 2 else shape[0] * shape[1]
    check_count(SLOTS, tokens * k)
    if finished is not None and finished.shape != shape[:-1]:
        raise wrong_shape("finished", finished, shape[:-1])
    return tokens


def moe_token_permute_with_ep(tokens: Tensor, indices: Tensor, range: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """Sort the slots of `indices` [T, k] stably by value, negative ids last, and gather one range of that order.

    Returns the tokens at positions `range[0]` to `range[1] - 1`, and every slot's position, [T*k].
    """
    return _prepare_permute((), tokens, indices, range)


@prepared
def _prepare_permute(
    options: tuple[()], tokens: Rows, indices: Slots
) -> Callable[[Tensor, Tensor, Bounds], tuple[Tensor, Tensor]]:
    check_matrix("tokens", tokens, None, "[T, H]")
    _, k = check_matrix("indices", indices, INTEGER, "[T, k]", tokens)
    scatter = sort_and_scatter.prepare(TopK(k), tokens, indices)

    def run(tokens: Tensor, indices: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        count = count_tokens("indices", indices, tokens)
        start, end = _check_range(bounds, count * k)
        return scatter(tokens, indices, count, start, end)

    return run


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
    if padded_mode or restore_shape is not None:
        refuse_padding(padded_mode, restore_shape)
    return _prepare_unpermute((num_topk,), permuted_tokens, sorted_indices, probs, out, range)


@prepared
def _prepare_unpermute(
    options: tuple[int], rows: Rows, index: Slots, probs: Slots | None, out: Rows | None
) -> Callable[[Tensor, Tensor, Maybe, Maybe, Bounds], Tensor]:
    k = check_unpermute(options[0], rows, index, probs, out)
    total = sum_rows.prepare(TopK(k), rows, index, probs, None, out)

    def run(rows: Tensor, index: Tensor, probs: Maybe, out: Maybe, bounds: Bounds) -> Tensor:
        tokens, start, end = check_unpermute_sizes(k, rows, index, probs, out, bounds)
        return total(rows, index, probs, None, out, tokens, start, end)

    return run


def check_unpermute(num_topk: int, rows: Rows, index: Slots, probs: Slots | None, out: Rows | None) -> int:
    """Validate all of a call of `moe_token_unpermute_with_ep` but its sizes, and return k."""
    check_matrix("permuted_tokens", rows, FLOATING, "[R, H]")
    k = check_int("num_topk", num_topk, 1) if probs is None else check_int("num_topk", num_topk, 1, MAX_WEIGHTED_K)
    if len(check_tensor("sorted_indices", index, INTEGER, rows)) != 1:
        raise wrong_shape("sorted_indices", index, [f"T * {k}"])
    if probs is not None:
        check_tensor("probs", probs, FLOATING, rows)
    if out is not None:
        check_out(out, rows, probs)
    return k


def check_unpermute_sizes(
    k: int, rows: Tensor, index: Tensor, probs: Maybe, out: Maybe, bounds: Bounds
) -> tuple[int, int, int]:
    """Return T and the range."""
    count, slots = rows.shape[0], index.numel()
    if slots % k:
        raise wrong_shape("sorted_indices", index, [f"T * {k}"])
    check_counts(slots, count)
    tokens = slots // k
    if probs is not None and probs.shape != (tokens, k):
        raise wrong_shape("probs", probs, (tokens, k))
    start, end = _check_range(bounds, 2**63 - 1)
    if end - start > count:
        raise invalid("range", f"no longer than the {count} rows of permuted_tokens", (start, end))
    if out is not None:
        check_out_shape(out, (tokens, rows.shape[1]))
    return tokens, start, end


def refuse_padding(padded_mode: bool, restore_shape: Any = None) -> None:
    if padded_mode:
        raise invalid("padded_mode", "False", padded_mode)
    if restore_shape is not None:
        raise invalid("restore_shape", "None", restore_shape)


def _check_range(bounds: Bounds, limit: int) -> tuple[int, int]:
    if bounds is None:
        return 0, 0
    if not isinstance(bounds, _SEQUENCES) or len(bounds) != 2:
        raise invalid("range", "a pair (start, end) or None", repr(bounds))
    start, end = bounds
    if type(start) is type(end) is int and 0 <= start <= end <= limit:
        return start, end
    start = check_int("the start of range", start, 0, limit)
    return start, check_int("the end of range", end, start, limit)
