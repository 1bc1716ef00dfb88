"""What a back end provides: for each operator, a function from metadata to a launch.

A launch is a function that allocates its scratch and runs its kernels. It serves every later call with that metadata,
whatever its number of tokens, from any thread, and so keeps no state. Its tensors come in the layouts that
`runtime.metadata` describes, at any alignment. Any size may be 0, and an index may hold any value. The operator has
validated the arguments and allocated the outputs, contiguous, apart from those that a launch returns. Only the
reference sees float64.

What a launch cannot rely on is that a tensor still has memory: see `check_storage`.

`start` and `end`, both below 2^63, are a window: an index i names row i - start if start <= i < end, or else no row.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moeroute.runtime.memory import Allocator
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots, Strided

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


class GateInputs(NamedTuple):
    """With `replay` there is no bias and there are no groups. CANN's two come only with a plain softmax."""

    logits: Rows
    bias: Fixed | None = None
    mask: Flat | None = None
    replay: Slots | None = None
    finished: Flat | None = None
    has_row_idx: bool = False


class GateLaunch(Protocol):
    def __call__(
        self,
        tokens: int,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        finished: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        row_idx: Tensor | None,
    ) -> None:
        """Fill `weights` and `ids` [..., k] from `logits` [..., E], as `moeroute.gate` describes.

        A finished token's ids are E, and row_idx[t, j] = j*T + t.
        """


class GateBackwardLaunch(Protocol):
    def __call__(self, tokens: int, grad_weights: Tensor, logits: Tensor, ids: Tensor, grad_logits: Tensor) -> None:
        """Ids are int32 and may repeat. One out of range is ignored, and a token with no other gets exactly 0."""


class PlanSpec(NamedTuple):
    first_expert: int
    experts: int  # How many are local; may be 0.
    has_capacity: bool = False
    align: int = 1


class PlanLaunch(Protocol):
    def __call__(
        self, capacity: int, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        """Fill the four fields of a `Plan` for `ids` [T, k]. Without a capacity, `capacity` is 2^31 - 1."""


class RouteLaunch(Protocol):
    def __call__(
        self,
        tokens: int,
        capacity: int,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        plan: tuple[Tensor, Tensor, Tensor, Tensor],
    ) -> None:
        """The gate on `logits` [T, E], and then the plan."""


class CountLaunch(Protocol):
    def __call__(self, ids: Tensor, counts: Tensor) -> None:
        """counts[e] = how many of `ids`, of any shape, equal e; or if the count is running, are from 0 to e."""


class SortLaunch(Protocol):
    def __call__(self, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        """Sort all of `ids` stably, with no bound on them. Negative ids tie for last place. Both outputs are flat."""


class InvertIndexLaunch(Protocol):
    def __call__(self, start: int, end: int, index: Tensor, row_to_slot: Tensor, next_slot: Tensor) -> None:
        """Invert an `index` that may repeat, as one chain of slots per row, in rising order and ended by -1.

        row_to_slot[r] is the first slot that names row r, and the flat `next_slot` gives each slot's successor.
        """


class PermuteLaunch(Protocol):
    def __call__(
        self,
        count: int,
        start: int,
        end: int,
        tokens: Tensor,
        index: Tensor,
        row_to_slot: Tensor | None,
        offsets: Tensor | None,
        out: Tensor,
    ) -> None:
        """Copy each of `count` tokens, of any dtype, to the rows that its k indices name. `out` is the whole window.

        Rows where `row_to_slot` is negative are zeroed, but only those below offsets[-1] if `offsets` is given (none
        if it is empty). `row_to_slot` is None where every row is named. Here and below, `index` is [T, k] or flat.
        """


class Addends(NamedTuple):
    """Further terms of unpermute's sum, in the rows' dtype: each skip [T, H], and weights[t, j] * bias[ids[t, j]].

    `bias` [E, H] and `ids` [T, k] come together. An id outside 0..E-1, or a weight of 0, adds no bias.
    """

    skip1: Slots | None = None
    skip2: Slots | None = None
    bias: Fixed | None = None
    ids: Slots | None = None


class UnpermuteLaunch(Protocol):
    def __call__(
        self,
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
        """out[t] = the sum, in slot order, of weights[t, j] * the row that index[t, j] names, unless that weight is 0.

        `rows` has at least a row for the whole window. This launch is compiled by the time that it is prepared.
        """


class UnpermuteBackwardSpec(NamedTuple):
    k: int
    for_rows: bool
    weights_dtype: torch.dtype | None  # None where the weights' gradient is not wanted.


class UnpermuteBackwardLaunch(Protocol):
    def __call__(
        self,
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
        """Fill the gradients that are given, in one pass.

        `grad_weights` [T, k] comes with `rows`, and is 0 for a slot that names no row. `grad_rows` comes with
        `row_to_slot`, `weights` if there were any, and `next_slot` if rows repeat; a row that no slot names gets 0.
        """


class LossSpec(NamedTuple):
    scoring: str
    k: int  # Of the load-balancing loss, which has `ids` [..., k] and their int32 `load` [E]. The z-loss has neither.


class LossLaunch(Protocol):
    def __call__(
        self,
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        """The scalar `loss` = `factor` * the sum over real tokens of logsumexp squared, or load . normalised scores."""


class LossBackwardLaunch(Protocol):
    def __call__(
        self,
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        """The scalar `grad` is that of the loss. A token that is not real gets exactly 0."""


class GroupedLinearLaunch(Protocol):
    def __call__(self, rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
        """out[r] = matrices[e] @ rows[r] + bias[e] for each row r of expert e's run, and 0 past the last run.

        The floating tensors have one dtype. `offsets` is that of a plan that an operator has made itself.
        """


class GroupedOuterLaunch(Protocol):
    def __call__(self, left: Tensor, right: Tensor, offsets: Tensor, out: Tensor) -> None:
        """out[e] = left[run].T @ right[run] over expert e's run of rows; 0 where it has none."""


class RouterLogitsLaunch(Protocol):
    def __call__(self, tokens: Tensor, weight: Tensor, out: Tensor) -> None:
        """out = tokens @ weight.T, computed in the dtype of `out`, which is float32 unless either is float64."""


class ExpertsSpec(NamedTuple):
    activation: str
    keeps_pre_activations: bool


class ExpertsLaunch(Protocol):
    def __call__(
        self,
        tokens: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        slot_to_row: Tensor,
        row_to_slot: Tensor,
        offsets: Tensor,
        pre_activations: Tensor | None,
    ) -> Tensor:
        """The result of `moeroute.apply_experts`, given the plan.

        Where the spec keeps them, `pre_activations` [R, 2I] gets the first product, up to the last run. That changes no
        bit of the result.
        """


class Backend(Protocol):
    def allocator(self, device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator: ...

    def gate(self, spec: GateSpec, inputs: GateInputs) -> GateLaunch: ...

    def gate_backward(self, spec: GateSpec, grad_weights: Slots, logits: Rows) -> GateBackwardLaunch: ...

    def make_plan(self, spec: PlanSpec, ids: Slots) -> PlanLaunch: ...

    def route(self, gating: GateSpec, planning: PlanSpec, inputs: GateInputs) -> RouteLaunch: ...

    def count_slots(self, experts: int, running: bool, ids: Flat) -> CountLaunch: ...

    def sort_slots(self, ids: Slots) -> SortLaunch: ...

    def invert_index(self, index: Slots) -> InvertIndexLaunch: ...

    def permute(
        self, k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None
    ) -> PermuteLaunch: ...

    def unpermute(
        self, k: int, rows: Rows, index: Slots, weights: Slots | None, addends: Addends
    ) -> UnpermuteLaunch: ...

    def unpermute_backward(
        self,
        spec: UnpermuteBackwardSpec,
        grad_out: Rows,
        rows: Rows | None,
        index: Slots,
        weights: Slots | None,
        rows_repeat: bool,
    ) -> UnpermuteBackwardLaunch: ...

    def router_loss(self, spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch: ...

    def router_loss_backward(
        self, spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None
    ) -> LossBackwardLaunch: ...

    def grouped_linear(self, rows: Rows, matrices: Strided, bias: Fixed | None) -> GroupedLinearLaunch: ...

    def grouped_outer(self, experts: int, left: Rows, right: Rows) -> GroupedOuterLaunch: ...

    def router_logits(self, tokens: Rows, weight: Strided) -> RouterLogitsLaunch: ...

    def gated_experts(
        self, spec: ExpertsSpec, tokens: Rows, weights: Slots, gate_up: Strided, down: Strided
    ) -> ExpertsLaunch: ...
