"""What a back end provides: for each operator, a function from metadata to a launch.

A launch is a function that allocates its scratch and runs its kernels. It serves every later call with that metadata,
whatever its number of tokens, from any thread, and so keeps no state. Its tensors come in the layouts that
`runtime.metadata` describes, at any alignment. Any size may be 0, and an index may hold any value. The operator has
validated the arguments and allocated the outputs, contiguous, apart from those that a launch returns. Only the
reference sees float64.

What a launch cannot rely on is that a tensor still has memory: see `check_storage`.

`start` and `end`, both below 2^63, are a window: an index i names row i - start if start <= i < end, or else no row.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moeroute.backends.formats import FLOATING, Format
from moeroute.runtime.cache import exact_key
from moeroute.runtime.memory import Allocator
from moeroute.runtime.metadata import Fixed, Flat, Rows, Slots, Strided

RENORMALIZE_EPSILON = 1e-20
SOFTPLUS_TAIL = -20.0  # Below this, sqrt(softplus(x)) is taken as exp(x / 2).
LEAST_STEP = 2.0**-126  # float32's least normal. Rows are rounded to int8 in no finer steps, so that 0 stays 0.
ROUNDER = 1.5 * 2**23  # Adding this to a float32 leaves the nearest integer in its low bits.
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
CLAMPED = "clamped_swiglu"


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
    pads_to_capacity: bool = False  # Every run has `capacity` rows, which is then a multiple of `align`.


class PlanLaunch(Protocol):
    def __call__(
        self, capacity: int, ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, counts: Tensor, offsets: Tensor
    ) -> None:
        """Fill the four fields of a `Plan` for `ids` [T, k]. Without a capacity, `capacity` is 2^31 - 1."""


class KeepHighestLaunch(Protocol):
    def __call__(self, capacity: int, priority: Tensor, row_to_slot: Tensor, offsets: Tensor, ids: Tensor) -> None:
        """For each slot in expert e's run of a plain plan, ids[slot] = e if it is among the run's `capacity` highest.

        Otherwise it is -1. `priority` [T, k] ranks as the gate's logits do. Slots that have no row are left alone.
        """


class ReadMapLaunch(Protocol):
    def __call__(self, routing_map: Tensor, probs: Tensor | None, weights: Tensor, ids: Tensor) -> None:
        """Fill `weights` and `ids` [T, k] from a bool or integer map [T, E], as `choice_from_map` describes."""


class SpreadLaunch(Protocol):
    def __call__(self, weights: Tensor, ids: Tensor, out: Tensor) -> None:
        """`out` [T, E] is `weights` at `ids` and 0 elsewhere. A token's int32 ids in 0..E-1 are distinct."""


class FillExpertsLaunch(Protocol):
    def __call__(self, capacity: int, routing_map: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        """Give each expert `capacity` <= T rows: its tokens by the map in order, then the other tokens in order.

        Every cell of the bool or integer map [T, E] is a slot.
        """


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


class ImbalanceLaunch(Protocol):
    def __call__(self, load: Tensor, signs: Tensor) -> None:
        """Fill the float32 `signs` [E] with those of sum(load) - E * load, in int64 or float64. That of NaN is 0."""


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


class ToInt8Launch(Protocol):
    def __call__(self, rows: Tensor, factors: Tensor | None, groups: Tensor | None, out: Tensor, steps: Tensor) -> None:
        """With x = rows[r] * factors[groups[r]], steps[r] = max|x| / 127 and out[r] = round(x / steps[r]), NaN as 0.

        `steps` [R, 1] and `factors` [G, H] are float32, and H > 0. The int32 `groups` are in range, or absent if G = 1.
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
    k: int  # Of the load-balancing loss, which has `ids` [..., k] and `load`. The z-loss has neither.
    per_sequence: bool = False  # Otherwise all the tokens are one sequence.


class LossLaunch(Protocol):
    def __call__(
        self,
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        """Fill the int32 `load` [B, E], `factor` [B] and the scalar `loss`, for B sequences of `length` tokens.

        Each real token adds its sequence's factor times logsumexp squared, or times load . normalised scores.
        """


class LossBackwardLaunch(Protocol):
    def __call__(
        self,
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        """The scalar `grad` is that of the loss. A token that is not real gets exactly 0."""


@exact_key
class Activation(NamedTuple):
    name: str = ""  # One of ACTIVATIONS, CLAMPED, or none.
    gate: str = "none"  # Or where the gate's and the up projection's columns are: in "halves" or "interleaved".
    limit: float = math.inf  # These three are `ClampedSwiGLU`'s.
    alpha: float = 1.0
    shift: float = 0.0

    def width(self, columns: int) -> int:
        """Of its result."""
        return columns if self.gate == "none" else columns // 2


class GemmSpec(NamedTuple):
    """The one product. For each row x of expert e's run, summed in float32:

        y = scale * weight[e] @ x + lora[e] @ low[row] + bias[e]

    Its epilogue is one of these:

        plain          out[row] = y
        an activation  out[row] = activation(y)
        combining      out[token] = the sum over its rows of routing weight * y, unless that weight is 0
    """

    format: Format = FLOATING
    transposes: bool = False  # Use the transposes of `weight` and `lora`. Rows are then never rounded to 8 bits.
    scale: float = 1.0  # Only with a plain epilogue, floating weights, and no other term.
    k: int = 1  # Slots a token.
    gathers: bool = False  # `rows` are the tokens, and x is that of the row's slot.
    activation: Activation = Activation()
    keeps_pre_activations: bool = False
    combines: bool = False
    widens: bool = False  # A plain result is float32.
    clears_tail: bool = False  # Plain rows past the last run are 0. Otherwise they may hold anything.
    is_batch_invariant: bool = (
        False  # On the CPU, a row's bits depend on nothing but that row. Packed weights imply it.
    )


class GemmInputs(NamedTuple):
    """`rows` [R, K], `low` [R, r] and `bias` [E, N] have one dtype, which is the result's.

    A floating `weight` [E, N, K] or `lora` [E, N, r] of another dtype is rounded to that one. Without `offsets` there
    is no axis E, and one run holds all rows. Without routing `weights` [T, k], combining takes them as 1.
    """

    rows: Rows
    weight: Strided
    bias: Fixed | None = None
    low: Rows | None = None
    lora: Strided | None = None
    offsets: Fixed | None = None
    weights: Slots | None = None


class GemmLaunch(Protocol):
    def __call__(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        lora: Tensor | None,
        offsets: Tensor | None,
        slot_to_row: Tensor | None,
        row_to_slot: Tensor | None,
        weights: Tensor | None,
        pre_activations: Tensor | None,
    ) -> Tensor:
        """Only the weights of experts that have rows are read.

        `offsets` is int32 and may hold any values: a run ends no earlier than the one before it, and no later than R.
        Gathering and combining come with a whole plan, which an operator has made itself and which has no padding.

        Where the spec keeps them, `pre_activations` [R, N] gets y, which changes no bit of the result. A value that
        the activation clamps may be kept as an infinity, so that rounding cannot bring it within the limit.
        """


class OuterSpec(NamedTuple):
    dtype: torch.dtype  # Of the result.
    k: int = 1
    gathers_left: bool = False
    gathers_right: bool = False


class OuterLaunch(Protocol):
    def __call__(
        self, left: Tensor, right: Tensor, offsets: Tensor | None, row_to_slot: Tensor | None, out: Tensor
    ) -> None:
        """The weights' gradient: out[e] = left[run].T @ right[run], which is 0 for an expert with no rows.

        Runs, gathering and the absence of `offsets` are as in a GEMM. At most one side is gathered.
        """


class ActivationBackwardSpec(NamedTuple):
    activation: Activation
    for_pre_activations: bool
    for_down: bool
    for_weights: bool


class ActivationBackwardLaunch(Protocol):
    def __call__(
        self,
        pre_activations: Tensor,
        grad: Tensor | None,
        offsets: Tensor | None,
        row_to_slot: Tensor | None,
        weights: Tensor | None,
        grad_pre_activations: Tensor | None,
        weighted: Tensor | None,
        grad_weights: Tensor | None,
    ) -> None:
        """One pass over the rows of a plan's runs, or without one over all rows, whose weights are then 1.

        With a = activation(pre_activations[row]) and w its routing weight, `grad` [R, I] is the gradient of w * a. Fill
        those that are given: `weighted[row]` = w * a; the gradient of the pre-activations; and the float32
        `grad_weights[slot]` = grad[row] . a, which is 0 already for other slots. Where w is 0, so are the first two.
        `grad` is absent if only `weighted` is wanted.

        A clamp passes the gradient of a value up to its limit, with the limit rounded to the rows' dtype.
        """


class Backend(Protocol):
    def allocator(self, device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator: ...

    def gate(self, spec: GateSpec, inputs: GateInputs) -> GateLaunch: ...

    def gate_backward(self, spec: GateSpec, grad_weights: Slots, logits: Rows) -> GateBackwardLaunch: ...

    def make_plan(self, spec: PlanSpec, ids: Slots) -> PlanLaunch: ...

    def keep_highest(self, experts: int, priority: Slots) -> KeepHighestLaunch: ...

    def read_map(self, k: int, routing_map: Rows, probs: Rows | None) -> ReadMapLaunch: ...

    def spread(self, experts: int, weights: Slots) -> SpreadLaunch: ...

    def fill_experts(self, routing_map: Rows) -> FillExpertsLaunch: ...

    def route(self, gating: GateSpec, planning: PlanSpec, inputs: GateInputs) -> RouteLaunch: ...

    def count_slots(self, experts: int, running: bool, ids: Flat) -> CountLaunch: ...

    def imbalance(self, load: Fixed) -> ImbalanceLaunch: ...

    def sort_slots(self, ids: Slots) -> SortLaunch: ...

    def invert_index(self, index: Slots) -> InvertIndexLaunch: ...

    def permute(
        self, k: int, tokens: Rows, index: Slots, row_to_slot: Flat | None, offsets: Fixed | None
    ) -> PermuteLaunch: ...

    def to_int8(self, rows: Rows, factors: Fixed | None, groups: Flat | None) -> ToInt8Launch: ...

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

    def gemm(self, spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch: ...

    def outer(self, spec: OuterSpec, left: Rows, right: Rows, offsets: Fixed | None) -> OuterLaunch: ...

    def activation_backward(
        self, spec: ActivationBackwardSpec, pre_activations: Rows, grad: Rows | None, weights: Slots | None
    ) -> ActivationBackwardLaunch: ...
