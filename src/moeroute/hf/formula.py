"""Reads a router's formula from its trace. Whatever is not exactly one of `gate`'s is refused, with the reason."""

import contextlib
import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from moeroute.backends.protocol import RENORMALIZE_EPSILON
from moeroute.hf import mixins
from moeroute.hf.tracing import ARGUMENT, CASES, TOKENS, Term, Unrecognised, trace
from moeroute.ops.gate import Groups, gate_spec
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError

PASSED = "<argument>"


class Formula(NamedTuple):
    """What a router computes. Its tensors are given by attribute name, so that they are read afresh at each call."""

    weight: str
    logit_bias: str | None
    selection_bias: str | None  # Or PASSED, where it is the second argument of forward.
    k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: Groups | None
    order: tuple[int, ...]  # What each result is: 0 the logits, 1 the weights, 2 the ids.


class Recipe(NamedTuple):
    """A formula, and how to stand in for the router that computes it."""

    formula: Formula
    float32_logits: bool  # Otherwise they have the tokens' type.
    float32_weights: bool
    flattens: bool  # It takes [B, S, H] as [B*S, H].
    arguments: int  # After the tokens.
    settings: tuple[tuple[str, Any], ...]  # The plain attributes that it had when it was traced.


def read_recipe(router: nn.Module) -> Recipe:
    """Raises `Unrecognised` unless the router computes one formula in training and evaluation, at any size and type."""
    experts, hidden = _check_layout(router)
    arguments = len(inspect.signature(type(router).forward).parameters) - 2
    if arguments > 1:
        raise Unrecognised("it takes more arguments than tokens and a selection bias")

    def read(tokens: int, dtype: torch.dtype, training: bool, *batch: int) -> tuple[Formula, dict[int, torch.dtype]]:
        bias = (experts, torch.float32) if arguments else None
        results = trace(router, (*batch, tokens, hidden), dtype, training, bias)
        if len(results) != 3:
            raise Unrecognised(f"it does not return just logits, weights and ids, but {len(results)} tensors")
        terms, dtypes = zip(*results, strict=True)
        formula = _read_formula(terms, experts)
        return formula, dict(zip(formula.order, dtypes, strict=True))

    try:
        formula, dtypes = read(*CASES[0])
    except Unrecognised as error:
        if arguments and (table := _lookup_table(router, hidden)) is not None:
            raise Unrecognised(f"it does not rank experts, but looks them up by token id in its {table}") from error
        raise
    try:
        in_training, _ = read(*CASES[1])
    except Unrecognised as error:
        raise Unrecognised(f"in training or on a large batch, {error}") from error
    if in_training != formula:
        raise Unrecognised("its formula changes in training, or with the batch's size or type")
    _check_formula(router, formula, experts)
    try:
        flattens = read(5, torch.bfloat16, False, 3)[0] == formula
    except Unrecognised:
        flattens = False
    settings = tuple(
        (name, value)
        for name, value in vars(router).items()
        if isinstance(value, int | float | str | None) and name != "training" and name not in vars(nn.Module())
    )
    return Recipe(formula, dtypes[0] == torch.float32, dtypes[1] == torch.float32, flattens, arguments, settings)


def _lookup_table(router: nn.Module, hidden: int) -> str | None:
    """The table from which a hash router reads its choice, if its second argument is the tokens' ids."""
    if all(tensor.is_floating_point() for tensor in router.state_dict().values()):
        return None  # A trace would fail, and PyTorch would log that.
    with contextlib.suppress(Unrecognised):
        for term, _ in trace(router, (2, hidden), torch.float32, False, (2, torch.int64)):
            match term:
                case ("index", ("state", table), _) | ("to", ("index", ("state", table), _), _):
                    return table
    return None


def _check_layout(router: nn.Module) -> torch.Size:
    if not mixins.runs_its_class(router):
        raise Unrecognised("another library has wrapped its forward")
    if any(True for child in router.children() for _ in child.state_dict()):
        raise Unrecognised("it has layers of its own")
    matrices = [weight for weight in router.parameters() if weight.dim() == 2]
    if len(matrices) != 1 or type(matrices[0]) is not nn.Parameter or matrices[0].dtype not in FLOATING.members:
        raise Unrecognised("it does not have exactly one plain floating-point matrix")
    return matrices[0].shape


def _check_formula(router: nn.Module, formula: Formula, experts: int) -> None:
    for name in (formula.logit_bias, formula.selection_bias):
        if name not in (None, PASSED) and getattr(router, str(name)).shape != (experts,):
            raise Unrecognised(f"its {name} is not one value per expert")
    try:
        gate_spec(
            experts, formula.k, formula.scoring, formula.renormalize, formula.scale, formula.groups, torch.float32
        )
    except ArgumentError as error:
        raise Unrecognised(str(error)) from error


def _read_formula(results: tuple[Term, ...], experts: int) -> Formula:
    order = tuple({"mm": 0, "addmm": 0, "best": 2}.get(term[0], 1) for term in results)
    if 2 not in order:
        raise Unrecognised("its choice is not a top-k")
    if sorted(order) != [0, 1, 2]:
        raise Unrecognised("its logits are not a linear map of the tokens")
    logits, weights, ids = (results[order.index(role)] for role in range(3))
    _, ranked, k = ids
    ungrouped, groups, filler = _read_groups(ranked, experts)
    scores, selection_bias = _read_selection_bias(ungrouped)
    weights, scale = _read_scale(weights)
    weights, renormalize = _read_renormalization(weights)

    match weights:
        case ("softmax", ("gather", source, index)) if (source, index) == (logits, ids):
            scoring, renormalize = "softmax", True  # The softmax of the chosen few is the whole one, renormalised.
        case ("sigmoid", ("gather", source, index)) if (source, index) == (logits, ids):
            scoring = "sigmoid"
        case ("gather", source, index) if index == ids:
            # The group mask changes no chosen expert's value.
            scoring = _read_scoring(ungrouped if source == ranked else source, logits)
        case _:
            raise Unrecognised("its weights are not the chosen experts' scores")

    # Scores rise with the logits, so they rank alike until a bias is added to them or a group's best are summed.
    ranks_logits = scores == logits and selection_bias is None and groups is None
    if not ranks_logits and _read_scoring(scores, logits) != scoring:
        raise Unrecognised("it ranks experts by other scores than it weights them with")
    if filler != -math.inf and (filler != 0 or selection_bias is not None):
        raise Unrecognised(f"it gives the experts of dropped groups a score of {filler}, with which they can still win")
    return Formula(*_read_logits(logits), selection_bias, k, scoring, renormalize, scale, groups, order)


def _read_logits(term: Term) -> tuple[str, str | None]:
    match term:
        case ("mm", tokens, ("t", ("state", weight))) if tokens == TOKENS:
            return weight, None
        case ("addmm", ("state", bias), tokens, ("t", ("state", weight))) if tokens == TOKENS:
            return weight, bias
    raise Unrecognised("its logits are not a linear map of the tokens")


def _read_scoring(term: Term, logits: Term) -> str:
    match term:
        case ("softmax" | "sigmoid" as scoring, source) if source == logits:
            return scoring
        case ("sqrt", ("softplus", source)) if source == logits:
            return "sqrt_softplus"
    raise Unrecognised("it does not rank and weight by a softmax, sigmoid or sqrt-softplus of its logits")


def _read_selection_bias(term: Term) -> tuple[Term, str | None]:
    match term:
        case ("add", scores, ("state", name)):
            return scores, name
        case ("add", scores, bias) if bias == ARGUMENT:
            return scores, PASSED
    return term, None


def _read_scale(term: Term) -> tuple[Term, float]:
    match term:
        case ("mul", weights, int() | float() as factor):
            return weights, float(factor)
        case ("div", weights, int() | float() as divisor) if divisor:
            return weights, 1 / divisor
    return term, 1.0


def _read_renormalization(term: Term) -> tuple[Term, bool]:
    match term:
        case ("div", weights, ("total", summed)) if summed == weights:
            return weights, True
        case ("div", weights, ("add", ("total", summed), float(epsilon))) if summed == weights:
            if epsilon != RENORMALIZE_EPSILON:
                raise Unrecognised(f"it renormalises with an epsilon of {epsilon}, not {RENORMALIZE_EPSILON}")
            return weights, True
    return term, False


def _read_groups(term: Term, experts: int) -> tuple[Term, Groups | None, float]:
    """The scores under a group mask, the groups, and the score that the mask gives to the experts that it drops."""
    match term:
        case ("masked_fill", scores, ("bitwise_not", ("to", ("reshape", spread, _), torch.bool)) as mask, filler):
            groups = _guess_groups(spread)
            if groups is None or mask != _group_mask(scores, groups, experts):
                raise Unrecognised("it masks experts by a rule other than keeping the best groups")
            return scores, groups, filler
    return term, None, -math.inf


def _guess_groups(term: Term) -> Groups | None:
    match term:
        case ("expand" | "reshape", inner, _):
            return _guess_groups(inner)
        case ("scatter", ("zeros", (count,)), ("best", ("sum", ("gather", _, ("best", _, top))), keep), 1):
            return Groups(count, keep, top)
    return None


def _group_mask(scores: Term, groups: Groups, experts: int) -> Term:
    count, keep, top = groups
    grouped = ("reshape", scores, (count, experts // count))
    ratings = ("sum", ("gather", grouped, ("best", grouped, top)))
    kept = ("scatter", ("zeros", (count,)), ("best", ratings, keep), 1)
    spread = ("expand", ("reshape", kept, (count, 1)), (count, experts // count))
    return ("bitwise_not", ("to", ("reshape", spread, (experts,)), torch.bool))
