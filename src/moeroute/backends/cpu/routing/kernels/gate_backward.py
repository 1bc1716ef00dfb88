"""The gate's gradient, from the logits and the chosen ids.

With c the gradient of the chosen scores, a logit's gradient is slope * (c - shift). Only a softmax has a shift, so only
it touches the experts that were not chosen. The differences cancel when one weight is near 1, hence the float64.
"""

from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import (
    KINDS,
    load_floats,
    read_float,
    store_floats,
    write_float,
)
from moeroute.backends.cpu.jit.functions import exp, score, slope
from moeroute.backends.cpu.jit.memory import fill_bytes, load, read, scratch, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, F64, I32, Value, full
from moeroute.backends.cpu.routing.kernels.normalization import SUM_CANCELS, divisor
from moeroute.backends.cpu.routing.kernels.softmax import find_max, precise_sum_exp
from moeroute.backends.protocol import RENORMALIZE_EPSILON


def build(dtype: str, scoring: str) -> Callable[..., None]:
    kind = KINDS[dtype]
    size = kind.size
    softmax = scoring == "softmax"

    @traced
    def scores_and_slopes(scores: Value, slopes: Value, row_max: Value) -> None:
        logits = load(F32, 16, scores)
        result = score(scoring, logits, row_max)
        store(scores, result)
        store(slopes, slope(scoring, logits, result))

    @traced
    def unchosen(destination: Value, logits: Value, count: Value, row_max: Value, shift: Value) -> None:
        store_floats(kind, destination, exp(load_floats(kind, 16, logits, count) - row_max) * -shift, count)

    def gate_backward(
        part: int,
        parts: int,
        logits: Pointer,
        stride: int,
        count: int,
        experts: int,
        k: int,
        renormalize: int,
        scale: float,
        ids: Pointer,
        grad_weights: Pointer,
        grad_code: int,
        grad_logits: Pointer,
        workspace: OptionalPointer,
        workspace_size: int,
    ) -> None:
        scores = scratch(workspace, part * workspace_size)
        slopes = scores + 4 * (k + 16)
        sums = slopes + 4 * (k + 16)  # By expert, since a replay can name one twice.
        for token in range(part * count // parts, (part + 1) * count // parts):
            row, out = logits + token * stride * size, grad_logits + token * experts * size
            chosen = ids + 4 * token * k
            is_real = False
            for choice in range(k):
                expert = read(I32, chosen, choice)
                if 0 <= expert < experts:
                    is_real = True
                    write(F32, scores, choice, read_float(kind, row, expert))
                    write(F64, sums, expert, 0)
            if not is_real:
                fill_bytes(out, experts * size, 0)
                continue

            row_max = find_max(kind, size, row, experts) if softmax else full(F32, 0, 0)
            for choice in range(0, k, 16):
                scores_and_slopes(scores + 4 * choice, slopes + 4 * choice, row_max)
            chosen_total = weighted = full(F64, 0, 0)
            for choice in range(k):
                if 0 <= read(I32, chosen, choice) < experts:
                    chosen_score = full(F64, 0, read(F32, scores, choice))
                    chosen_total += chosen_score
                    weighted += chosen_score * read_float(grad_code, grad_weights, token * k + choice)

            is_dense = softmax and not (renormalize and chosen_total > SUM_CANCELS)
            row_sum = precise_sum_exp(kind, size, row, experts, row_max) if is_dense else 1.0
            by = divisor(renormalize, chosen_total, row_sum)
            factor, mean = scale / by, weighted / by
            shift = 0.0
            if is_dense:
                shift = factor * mean * (RENORMALIZE_EPSILON if renormalize else 1.0)
                for expert in range(0, experts, 16):
                    unchosen(out + expert * size, row + expert * size, min(16, experts - expert), row_max, shift)
            else:
                fill_bytes(out, experts * size, 0)
            for choice in range(k):
                expert = read(I32, chosen, choice)
                if 0 <= expert < experts:
                    grad = read_float(grad_code, grad_weights, token * k + choice) - (mean if renormalize else 0.0)
                    summed = read(F64, sums, expert) + grad * factor
                    write(F64, sums, expert, summed)
                    write_float(kind, out, expert, read(F32, slopes, choice) * (summed - shift))

    return gate_backward
