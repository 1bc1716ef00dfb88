"""What a back end provides.

The core has validated every argument and has allocated every output with the back end's `empty`, apart from those
that are returned. Outputs are contiguous. Inputs have any strides and alignment, and any size may be 0. Index tensors
have any integer type and hold any values. Only the reference sees float64.
"""

from types import NotImplementedType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

RENORMALIZE_EPSILON = 1e-20
SOFTPLUS_TAIL = -20.0  # Below this, sqrt(softplus(x)) is taken as exp(x / 2).
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


class GateSpec(NamedTuple):
    k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: int  # 1 where the choice is not limited to groups.
    kept_groups: int
    group_top: int
    dtype: torch.dtype  # Of the weights.


class PlanSpec(NamedTuple):
    first_expert: int
    experts: int  # How many are local; may be 0.
    capacity: int | None
    align: int


class RouteSpec(NamedTuple):
    gate: GateSpec
    plan: PlanSpec


class Window(NamedTuple):
    """An index i names row i - start if start <= i < end, and otherwise no row. Both are below 2^63."""

    start: int
    end: int


class Addends(NamedTuple):
    """Further terms of unpermute's sum, in the rows' dtype: each skip [T, H], and weights[t, j] * bias[ids[t, j]].

    `bias` [E, H] and `ids` [T, k] come together. An id outside 0..E-1, or a weight of 0, adds no bias.
    """

    skip1: Tensor | None
    skip2: Tensor | None
    bias: Tensor | None
    ids: Tensor | None


class LossInputs(NamedTuple):
    """The load-balancing loss has `ids` [T, k] and their `load` [E]. The z-loss has neither, and may have a `mask`."""

    scoring: str
    logits: Tensor
    ids: Tensor | None
    mask: Tensor | None
    load: Tensor | None


class Backend(Protocol):
    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor of up to three axes on the device of `like`."""

    def gate(
        self,
        spec: GateSpec,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        finished: Tensor | None = None,
        row_idx: Tensor | None = None,
    ) -> None:
        """Fill `weights` and `ids` [T, k] from `logits` [T, E], as `moeroute.gate` describes.

        With `replay` there is no bias and there are no groups. The last two arguments are CANN's: a finished token's
        ids are E, and row_idx[t, j] = j*T + t. They come only with an unbiased, ungrouped, unmasked softmax.
        """

    def gate_backward(
        self, spec: GateSpec, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor
    ) -> None:
        """Ids may repeat. A slot whose id is out of range is ignored; a token with no other slot gets exactly 0."""

    def make_plan(
        self, spec: PlanSpec, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        """Fill the four fields of a `Plan`."""

    def route(
        self,
        spec: RouteSpec,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        slot_to_row: Tensor,
        row_to_slot: Tensor,
        counts: Tensor,
        offsets: Tensor,
    ) -> None:
        """`gate`, then `make_plan`."""

    def count_slots(self, ids: Tensor, counts: Tensor, totals: Tensor | None) -> None:
        """counts[e] = how many of `ids` [T, k] equal e, and totals[e] how many are from 0 to e."""

    def router_loss(self, inputs: LossInputs, loss: Tensor, factor: Tensor) -> None:
        """loss[0] = factor[0] * the sum over real tokens of logsumexp squared, or of load . normalised scores."""

    def router_loss_backward(self, inputs: LossInputs, factor: Tensor, grad: Tensor, grad_logits: Tensor) -> None:
        """`grad` [1] is that of the loss. A token that is not real gets exactly 0."""

    def sort_slots(self, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        """Sort all slots of `ids` [T, k] stably by id, with no bound on the ids. Negative ids tie for last place."""

    def link_slots(self, window: Window, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
        """Invert an `index` [T, k] that may repeat, as one chain of slots per row, in rising order and ended by -1.

        row_to_slot[r] is the first slot that names row r. next_slot [T, k] gives each slot's successor.
        """

    def permute(
        self,
        window: Window,
        tokens: Tensor,
        index: Tensor,
        row_to_slot: Tensor | None,
        offsets: Tensor | None,
        out: Tensor,
    ) -> None:
        """Copy token t, of any dtype, to each row that index[t] names; `out` has a row for the whole window.

        Rows where `row_to_slot` is negative are zeroed, but only those below offsets[-1] if `offsets` is given (none
        if it is empty). `row_to_slot` is None where every row is named.
        """

    def unpermute(
        self,
        window: Window,
        rows: Tensor,
        index: Tensor,
        weights: Tensor | None,
        out: Tensor,
        addends: Addends | None = None,
        launch: bool = True,
    ) -> None:
        """out[t] = the sum, in slot order, of weights[t, j] * the row that index[t, j] names, unless that weight is 0.

        `rows` has at least a row for the whole window. With `launch` false, only compile what this call would run.
        """

    def unpermute_backward(
        self,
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
        """Fill the gradients that are given, in one pass.

        `grad_weights` comes with `rows`, and is 0 for a slot that names no row. `grad_rows` comes with `row_to_slot`,
        `weights` if there were any, and `next_slot` if rows can repeat (see `link_slots`); a row that no slot names
        gets 0.
        """

    def grouped_linear(self, rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
        """out[r] = matrices[e] @ rows[r] + bias[e] for each row r of expert e's run, and 0 past the last run.

        The floating tensors have one dtype. `offsets` is that of a plan that the core has made itself.
        """

    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        """out[e] = left[run].T @ right[run] over expert e's run of rows; 0 where it has none."""

    def router_logits(self, tokens: Tensor, weight: Tensor, out: Tensor) -> None:
        """out = tokens @ weight.T, computed in the dtype of `out`."""

    def gated_experts(
        self,
        activation: str,
        tokens: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        slot_to_row: Tensor,
        row_to_slot: Tensor,
        offsets: Tensor,
    ) -> Tensor | NotImplementedType:
        """The result of `moeroute.apply_experts`, or NotImplemented to have the core run it step by step."""
