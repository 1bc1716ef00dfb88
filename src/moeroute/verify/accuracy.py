"""The accuracy standard.

The golden result is the float64 formula's, rounded to the output type. With err = |actual - golden| / (|golden| +
1e-7), MERE is its mean and MARE its maximum. A result passes when MERE < t, MARE < 10t and its integers are right.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.ops.gate import Groups
from moeroute.ops.plan import Plan
from moeroute.verify import formulas

THRESHOLDS = {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7, torch.float32: 2.0**-20, torch.float64: 2.0**-45}
QUANTIZED_THRESHOLD = 0.025
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Verdict(NamedTuple):
    mere: float = 0.0
    mare: float = 0.0
    threshold: float = math.inf
    mismatches: int = 0
    """Values that differ among those that must be exact."""

    @property
    def passed(self) -> bool:
        return self.mere < self.threshold and self.mare < 10 * self.threshold and not self.mismatches


def judge(actual: Tensor, exact: Tensor, magnitude: Tensor | None = None, threshold: float = 0.0) -> Verdict:
    """`magnitude` stands in for |golden|, and `threshold` applies where it is above that of the type."""
    threshold = max(threshold, THRESHOLDS[actual.dtype])
    if actual.shape != exact.shape:
        return Verdict(math.inf, math.inf, threshold)
    if actual.numel() == 0:
        return Verdict(threshold=threshold)
    limits = torch.finfo(actual.dtype)
    found, golden = actual.detach().double(), exact.detach().to(actual.dtype).double()
    difference = (found - golden).abs()
    same = (found == golden) | (found.isnan() & golden.isnan()) | (difference <= limits.tiny * limits.eps)
    errors = difference / ((golden.abs() if magnitude is None else magnitude.detach()) + 1e-7)
    errors = errors.nan_to_num(math.inf, math.inf).where(~same, 0)
    return Verdict(errors.mean().item(), errors.max().item(), threshold)


def judge_by_row(actual: Tensor, exact: Tensor, floor: Tensor | None = None, threshold: float = 0.0) -> Verdict:
    """For gradients and layers: against the largest magnitude in each row.

    Where a whole row can cancel, `floor` gives the size of the terms that do.
    """
    largest = exact.detach().abs().amax(-1, keepdim=True) if exact.numel() else exact
    return judge(actual, exact, largest if floor is None else largest.maximum(floor), threshold)


def judge_quantized(actual: Tensor, exact: Tensor, threshold: float = QUANTIZED_THRESHOLD) -> Verdict:
    """Where activations may be rounded to 8 bits: the worst token's error, as a share of its norm, is MERE and MARE."""
    if actual.shape != exact.shape:
        return Verdict(math.inf, math.inf, threshold)
    errors = (actual.detach().double() - exact.detach()).norm(dim=-1) / (exact.detach().norm(dim=-1) + 1e-300)
    worst = errors.nan_to_num(math.inf, math.inf).max().item() if errors.numel() else 0.0
    return Verdict(worst, worst, threshold)


def judge_equal(*pairs: tuple[Tensor, Tensor]) -> Verdict:
    """For integers and copies, each paired with what it must equal."""
    wrong = 0
    for actual, exact in pairs:
        if actual.shape != exact.shape or actual.dtype != exact.dtype:
            wrong += max(exact.numel(), 1)
        else:
            wrong += int(((actual != exact) & ((actual == actual) | (exact == exact))).sum())
    return Verdict(mismatches=wrong)


def judge_plan(plan: Plan, expert_ids: Tensor, num_experts: int, **options: Any) -> Verdict:
    exact = formulas.make_plan(expert_ids, num_experts, **options)
    spare = max(plan.row_to_slot.shape[0] - exact.row_to_slot.shape[0], 0)
    exact = exact._replace(row_to_slot=torch.nn.functional.pad(exact.row_to_slot, (0, spare), value=-1))
    return judge_equal(*zip(plan, exact, strict=True))


def judge_unpermute(
    actual: Tensor, rows: Tensor, index: Tensor, weights: Tensor | None, bounds: Sequence[int] | None = None
) -> Verdict:
    """A sum can cancel, so its error is taken against the sum of its terms' magnitudes."""
    rows, weights = rows.detach(), None if weights is None else weights.detach()
    magnitude = formulas.unpermute(rows.abs(), index, None if weights is None else weights.abs(), bounds)
    return judge(actual, formulas.unpermute(rows, index, weights, bounds), magnitude, index.shape[1] * 2.0**-25)


def judge_gate(choice: Sequence[Tensor], logits: Tensor, k: int, **options: Any) -> Verdict:
    """`options` are those of `gate`, apart from `dtype`."""
    weights, ids = choice
    logits = logits.detach()
    exact = formulas.gate(logits, k, **options)
    if ids.shape != exact.expert_ids.shape or ids.dtype != torch.int32:
        return judge_equal((ids, exact.expert_ids))
    differs = (ids != exact.expert_ids).any(-1)
    bias, groups = options.get("bias"), options.get("groups")
    if differs.any() and options.get("expert_ids") is None and (bias is not None or groups is not None):
        options["expert_ids"] = ids
        exact = formulas.gate(logits, k, **options)
        chosen = exact.expert_ids[differs]  # With -1 for a masked token's id, or one out of range.
        differs = ~_is_near_tie(chosen.long(), logits[differs], options.get("scoring", "softmax"), bias, groups)
    return judge(weights, exact.weights)._replace(mismatches=int(differs.sum()))


def _is_near_tie(ids: Tensor, logits: Tensor, scoring: str, bias: Tensor | None, groups: Groups | None) -> Tensor:
    """Whether each token's choice is right, given that ratings within 4 float32 ulp may swap."""
    scores = formulas.scores(logits, scoring)
    offsets = torch.zeros_like(scores) if bias is None else bias.double()
    ratings, size = scores + offsets, scores.maximum(offsets.abs()).maximum((scores + offsets).abs())
    size = size.nan_to_num(0, 0, 0)  # What is not finite is exact, and must not hide its group's other sizes.
    low, high = _interval(logits.double(), None) if bias is None else _interval(ratings, size)
    right = (ids >= 0).all(-1)
    ids = ids.clamp(min=0)
    chosen = torch.zeros_like(ratings, dtype=torch.bool).scatter(-1, ids, True)
    rivals = ~chosen
    if groups is not None:
        least, most = _interval(formulas.group_ratings(ratings, groups), formulas.group_ratings(size, groups))
        used = chosen.unflatten(-1, (groups.count, -1)).any(-1)
        possible = most >= least.topk(groups.keep).values[:, -1:]
        certain = (most[:, None, :] >= least[:, :, None]).sum(-1) <= groups.keep
        right &= (possible | ~used).all(-1) & ((used | certain).sum(-1) <= groups.keep)
        rivals &= (used | certain).repeat_interleave(logits.shape[-1] // groups.count, -1)
    ceiling = high.gather(-1, ids).cummin(-1).values
    in_order = (low.gather(-1, ids) <= ceiling).all(-1)
    unbeaten = ((low <= ceiling[:, -1:]) | ~rivals).all(-1)
    return right & in_order & unbeaten & (chosen.sum(-1) == ids.shape[-1])


def _interval(values: Tensor, size: Tensor | None) -> tuple[Tensor, Tensor]:
    """2 float32 ulp of `size` either side of each value, with NaN above infinity."""
    slack = 0 if size is None else 2 * (size * 2.0**-23 + 2.0**-149)
    values = values.nan_to_num(2e300, 1e300, -1e300)
    return values - slack, values + slack
