"""A Mixture-of-Experts layer."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from moeroute.backends import formats
from moeroute.ops.activation import ClampedSwiGLU, activation_spec
from moeroute.ops.experts import apply_experts, apply_shared_expert
from moeroute.ops.gate import Groups, gate, gate_spec
from moeroute.ops.linear import router_logits
from moeroute.ops.plan import make_plan
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.checks import (
    BOOL,
    FLOATING,
    INTEGER,
    check_flag,
    check_int,
    check_number,
    check_shape,
    check_tensor,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.loading import import_module

if TYPE_CHECKING:
    from moeroute.nn.share import Share

EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")
_SHARED_PARAMETERS = ("shared_gate_up_proj", "shared_down_proj")
_PROJECTIONS = EXPERT_PARAMETERS + _SHARED_PARAMETERS
_LATER_OPTIONS = {"gated": True, "shared_intermediate_size": 0}
"""Those that 0.1.0 lacked, with their defaults."""


class Routing(NamedTuple):
    """What the router chose, before any capacity."""

    logits: Tensor
    weights: Tensor
    expert_ids: Tensor


class MoE(nn.Module):
    """A router and `num_experts` feed-forward experts, of which each token takes `k`.

    The state is `router_weight` [E, H], `gate_up_proj` [E, 2I, H] with the gate half first, `down_proj` [E, H, I] and,
    if asked for, `shared_gate_up_proj` [2S, H], `shared_down_proj` [H, S] and `selection_bias` [E].

    Args:
        renormalize, scoring, scale, groups: as for `gate`, but `groups` may also be a list, as `options` gives it.
        selection_bias: keep a float32 buffer that is added to the scores for the choice alone.
        capacity_factor: an expert takes at most ceil(capacity_factor * T*k / E) slots, the earliest ones.
        activation: as for `apply_experts`, but a `ClampedSwiGLU` may also be a list, as `options` gives it.
        gated: if False, the first projections have no gate half, and so I and S rows.
        shared_intermediate_size: S. Above 0, one more expert takes every real token, with weight 1.
    """

    selection_bias: Tensor | None
    shared_gate_up_proj: Tensor
    shared_down_proj: Tensor

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        k: int,
        *,
        renormalize: bool,
        scoring: str = "softmax",
        scale: float = 1.0,
        groups: Groups | list[int] | None = None,
        selection_bias: bool = False,
        capacity_factor: float | None = None,
        activation: str | ClampedSwiGLU | list[float | None] = "silu",
        gated: bool = True,
        shared_intermediate_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = torch.get_default_dtype() if dtype is None else dtype
        grouping: Any = tuple(groups) if isinstance(groups, list) else groups
        spec = gate_spec(num_experts, k, scoring, renormalize, scale, grouping, dtype)
        self.activation, self.gated = _as_activation(activation), check_flag("gated", gated)
        activation_spec(self.activation, self.gated)
        biased = check_flag("selection_bias", selection_bias)
        self.hidden_size = hidden = check_int("hidden_size", hidden_size, 1)
        self.intermediate_size = width = check_int("intermediate_size", intermediate_size, 1)
        self.shared_intermediate_size = shared = check_int("shared_intermediate_size", shared_intermediate_size, 0)
        self.num_experts = experts = int(num_experts)
        self.k, self.scoring, self.renormalize, self.scale = spec.k, spec.scoring, spec.renormalize, spec.scale
        self.groups = None if groups is None else Groups._make(map(int, groups))
        self.capacity_factor = capacity_factor
        self.share: Share | None = None
        """This rank's part of the experts, once `shard_experts` has been called."""

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        halves = 2 if gated else 1
        self.router_weight = parameter(experts, hidden)
        self.gate_up_proj = parameter(experts, halves * width, hidden)
        self.down_proj = parameter(experts, hidden, width)
        self.register_parameter("shared_gate_up_proj", parameter(halves * shared, hidden) if shared else None)
        self.register_parameter("shared_down_proj", parameter(hidden, shared) if shared else None)
        bias = torch.empty(experts, device=device, dtype=torch.float32) if biased else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    @property
    def capacity_factor(self) -> float | None:
        return self._capacity_factor

    @capacity_factor.setter
    def capacity_factor(self, factor: float | None) -> None:
        ratio = None
        if factor is not None:
            factor = check_number("capacity_factor", factor)
            if factor <= 0:
                raise invalid("capacity_factor", "positive or None", factor)
            # As a ratio of integers, because in floating point ceil(1.1 * 50) is 56.
            ratio = Fraction(min(max(factor, 2**-24), self.num_experts)).limit_denominator(2**24).as_integer_ratio()
        self._capacity_factor, self._capacity_ratio = factor, ratio

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP replaces parameters through this method, where a module has its own."""
        if isinstance(value, Tensor) and (share := vars(self).get("share")) is not None:
            if name in EXPERT_PARAMETERS:
                share.check_experts(name, value)
            elif name == "router_weight":
                share.note_router(value)
        super().__setattr__(name, value)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw every matrix as `nn.Linear` does, and zero the selection bias. If sharded, call it on every rank."""
        for name in _PROJECTIONS:
            if (format := format_of(self._weight(name))).is_packed:
                raise invalid(name, "floating, to be drawn afresh", f"quantised to {format.name}")
        experts: list[Tensor] = [self.gate_up_proj, self.down_proj]
        shared = [self.shared_gate_up_proj, self.shared_down_proj] if self.shared_intermediate_size else []
        if self.share is None:
            for weight in (self.router_weight, *experts, *shared):
                _draw(weight)
        else:
            self.share.draw(_draw, experts, [self.router_weight, *shared])
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def _weight(self, name: str) -> Any:
        """A projection, or this rank's share of it."""
        weight = getattr(self, name)
        return weight if self.share is None or name not in EXPERT_PARAMETERS else self.share.local(name, weight)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, expert_ids: Tensor | None = None, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """Map `x` [..., H] to [..., H].

        Args:
            mask: bool [...], true for a real token. Other tokens give zeros and reach no gradient, whatever they hold.
            expert_ids: [..., k], a recorded choice to replay.
            return_routing: return `(output, routing)`; `routing` has logits [..., E], and weights and ids [..., k].
        """
        router_weight = self.router_weight
        leading = self._check_input(x, router_weight)
        tokens = x if len(leading) == 1 else x.reshape(-1, self.hidden_size)
        if mask is not None:
            check_shape("mask", mask, BOOL, leading, x)
            mask = mask.reshape(-1)
            tokens = tokens.where(mask.unsqueeze(1), 0)  # Or 0 * NaN would reach the router's gradient.
        if expert_ids is not None:
            check_shape("expert_ids", expert_ids, INTEGER, (*leading, self.k), x)
            expert_ids = expert_ids.reshape(-1, self.k)

        logits = router_logits(tokens, router_weight)
        weights, chosen = gate(
            logits,
            self.k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            scale=self.scale,
            bias=self.selection_bias,
            groups=self.groups,
            mask=mask,
            expert_ids=expert_ids,
        )
        choice = (tokens, self._within_capacity(chosen), weights)
        options: dict[str, Any] = {"activation": self.activation, "gated": self.gated}
        if self.share is None:
            output = apply_experts(*choice, self.gate_up_proj, self.down_proj, **options)
        else:
            experts = {name: getattr(self, name) for name in EXPERT_PARAMETERS}
            output = self.share.apply_experts(*choice, experts, self.selection_bias, **options)
        if self.shared_intermediate_size:
            shared = apply_shared_expert(tokens, self.shared_gate_up_proj, self.shared_down_proj, **options)
            output = output + (shared if mask is None else shared.where(mask.unsqueeze(1), 0))

        results = [output, logits, weights, chosen] if return_routing else [output]
        if len(leading) != 1:
            results = [part.view(*leading, part.shape[1]) for part in results]
        return (results[0], Routing(*results[1:])) if return_routing else results[0]

    def _check_input(self, x: Tensor, weight: Tensor) -> tuple[int, ...]:
        shape = check_tensor("x", x, FLOATING, weight)
        if not shape or shape[-1] != self.hidden_size:
            raise invalid("x", f"of shape [..., {self.hidden_size}]", list(shape))
        check_shape("router_weight", weight, FLOATING, (self.num_experts, self.hidden_size), x)
        experts = self.down_proj
        is_right = x.dtype == experts.dtype or self.share is not None or isinstance(experts, QuantizedWeight)
        if not is_right and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
            raise invalid("x", f"{experts.dtype} like the experts", x.dtype)
        return shape[:-1]

    def _within_capacity(self, expert_ids: Tensor) -> Tensor:
        if self._capacity_ratio is None:
            return expert_ids
        numerator, denominator = self._capacity_ratio
        divisor = denominator * self.num_experts
        capacity = (numerator * expert_ids.shape[0] * self.k + divisor - 1) // divisor
        return expert_ids.where(make_plan(expert_ids, self.num_experts, capacity=capacity).slot_to_row >= 0, -1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the selection bias follow moves but not casts: its updates are below bfloat16's resolution."""
        before = self.selection_bias
        super()._apply(fn, recurse)
        after = self.selection_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.selection_bias = before.to(after.device, torch.float32)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.share is not None:
            for name in EXPERT_PARAMETERS:
                self.share.for_saving(name, destination[prefix + name])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any) -> None:
        # `state` is load_state_dict's own copy.
        if isinstance(bias := state.get(prefix + "selection_bias"), Tensor):
            state[prefix + "selection_bias"] = bias.float()  # `assign=True` would keep the stored type.
        assigns = metadata.get("assign_to_params_buffers", False)
        names = [name for name in _PROJECTIONS if isinstance(state.get(prefix + name), Tensor)]
        for name in names:
            state[prefix + name] = self._for_loading(prefix + name, name, state[prefix + name], assigns)
        for name in names:
            if isinstance(state[prefix + name], QuantizedWeight) and getattr(self, name) is not None:
                getattr(self, name).requires_grad_(False)  # An assigned parameter takes this from the one before.
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _for_loading(self, key: str, name: str, stored: Any, assigns: bool) -> Tensor:
        """What this layer keeps of `stored`. A DTensor has the whole's shape, whichever experts it holds."""
        parameter, share = getattr(self, name), self.share if name in EXPERT_PARAMETERS else None
        if parameter is None:
            return stored
        if share is not None or not assigns:
            _check_same_format(key, format_of(self._weight(name)), format_of(stored))
        if share is not None:
            return share.for_loading(key, name, stored, parameter)
        is_a_share = name in EXPERT_PARAMETERS and is_distributed(stored) and not is_distributed(parameter)
        if is_a_share and stored.shape == parameter.shape:
            return import_module("moeroute.nn.share").local_experts(key, stored, range(self.num_experts))
        return stored

    def options(self) -> dict[str, Any]:
        """The arguments that build a layer like this one, apart from `device` and `dtype`, in JSON's types.

        `gated` and `shared_intermediate_size` are left out at their defaults: torch.distributed.checkpoint looks for
        every key in the checkpoint, and 0.1.0's have neither.
        """
        names = ("hidden_size", "intermediate_size", "num_experts", "k", "renormalize", "scoring", "scale", "groups")
        options = {name: _plain(getattr(self, name)) for name in (*names, "capacity_factor", "activation")}
        later = {name: getattr(self, name) for name, usual in _LATER_OPTIONS.items() if getattr(self, name) != usual}
        return options | later | {"selection_bias": self.selection_bias is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_LATER_OPTIONS | state)
        for name in _SHARED_PARAMETERS:
            if not hasattr(self, name):
                self.register_parameter(name, None)

    def extra_repr(self) -> str:
        shown = self.options() | {"groups": self.groups, "activation": self.activation, "share": self.share}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if value is not None)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError("torch.jit.script cannot compile moeroute.MoE: use torch.compile or torch.export")


def _as_activation(option: Any) -> Any:
    if isinstance(option, list) and len(option) == 3:
        return ClampedSwiGLU(math.inf if option[0] is None else option[0], *option[1:])
    return option


def _plain(option: Any) -> Any:
    """`option` as one of Python's own types. It may be an enum's member or NumPy's, or have been assigned later."""
    if isinstance(option, ClampedSwiGLU) and option.limit == math.inf:
        return [None, *_plain(option[1:])]  # JSON has no infinity.
    if isinstance(option, tuple):
        return [*map(_plain, option)]
    if isinstance(option, str):
        return str.__str__(option)  # `str` would give an enum member's name.
    return option.item() if hasattr(option, "item") else option


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # DTensor takes most of a second to import.


def format_of(weight: Tensor | None) -> formats.Format:
    return weight.packing if isinstance(weight, QuantizedWeight) else formats.FLOATING


def _check_same_format(key: str, ours: formats.Format, stored: formats.Format) -> None:
    if ours != stored:
        wanted, found = (ours, stored) if ours.name == stored.name else (ours.name, stored.name)
        advice = "quantise the layer alike first, or load a whole layer with assign=True"
        raise invalid(key, f"{wanted} like the layer's", f"{found}: {advice}")


def _draw(weight: Tensor, generator: torch.Generator | None = None) -> None:
    bound = 1 / math.sqrt(weight.shape[-1])
    weight.uniform_(-bound, bound, generator=generator)
