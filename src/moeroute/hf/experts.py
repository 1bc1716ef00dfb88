"""The one function that serves the experts of every family."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from moeroute.hf import private
from moeroute.hf.gates import fused_gate, own_gate
from moeroute.hf.taps import tap_of
from moeroute.hf.transposed import TransposedWeight
from moeroute.ops.experts import apply_experts, run_experts
from moeroute.ops.plan import make_plan
from moeroute.ops.projection import LoRA, Projection
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.private import parameter_of

NAME = "moeroute"

Adapters = dict[str, LoRA]
"""By the name of the parameter that each adapts. `b @ a` has that parameter's own layout."""

_LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# The forward that transformers gives to experts: it passes its arguments to the implementation that is selected.
_SELECTING_FORWARD = use_experts_implementation(type("Experts", (nn.Module,), {})).forward.__code__


def register() -> None:
    ExpertsInterface.register(NAME, experts_forward)
    FP8ExpertsInterface.register(NAME, _refuse_fp8)


def is_experts(module: nn.Module) -> bool:
    """Whether a module uses transformers' experts interface."""
    return all(flag in vars(module) for flag in _LAYOUT_FLAGS)


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def reaches_us(module: Any) -> bool:
    """Whether the forward of the module's class hands its arguments to `experts_forward`, which then serves it."""
    selects = getattr(type(module).forward, "__code__", None) is _SELECTING_FORWARD
    return selects and private.experts_implementation(module) == NAME and private.exposes_its_steps(module)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, adapters: Adapters | None = None
) -> Tensor:
    """Apply a transformers experts module, of any layout, to `hidden_states` [T, H]. The weights are read in place."""
    if (tap := tap_of(module)) is not None:
        tap.record(module, top_k_index)
    if not private.exposes_its_steps(module):
        return _own_forward(type(module))(module, hidden_states, top_k_index, top_k_weights)
    gated, layout = module.has_gate, (module.is_transposed, module.has_bias, adapters)
    up = projection(module, "gate_up_proj" if gated else "up_proj", *layout)
    down = projection(module, "down_proj", *layout)
    experts, width, _ = up.weight.shape
    tokens, dtype = hidden_states, hidden_states.dtype
    if dtype != up.weight.dtype and not torch.is_autocast_enabled(tokens.device.type):
        tokens = tokens.to(up.weight.dtype)
    arguments = (tokens, top_k_index, top_k_weights, up, down)
    if private.has_norm(module):
        output = run_experts(*arguments, own_gate(module), _post_expert_norm(module, top_k_index, max(experts, 1)))
    elif (fused := fused_gate(module, width)) is None:
        output = run_experts(*arguments, own_gate(module))
    else:
        output = apply_experts(*arguments, activation=fused[0], gated=gated, interleaved=fused[1])
    return output if output.dtype == dtype else output.to(dtype)


def _own_forward(experts_class: type) -> Callable[..., Tensor]:
    """The forward that transformers wrapped when it gave the class, or a base of it, a choice of implementations."""
    forwards = (getattr(base, "forward", None) for base in experts_class.__mro__)
    return next(filter(None, (getattr(forward, "__wrapped__", None) for forward in forwards)))


def projection(module: Any, name: str, is_transposed: bool, has_bias: bool, adapters: Adapters | None) -> Projection:
    weight = parameter_of(module, name)
    bias = parameter_of(module, name + "_bias") if has_bias else None
    lora = adapters.get(name) if adapters else None
    if is_transposed:
        weight = weight.matrices if isinstance(weight, TransposedWeight) else weight.mT
        return Projection(weight, bias, None if lora is None else LoRA(lora.b.mT, lora.a.mT, lora.scale))
    return Projection(weight, bias, lora)


def _post_expert_norm(module: Any, expert_ids: Tensor, experts: int) -> Callable[[Tensor], Tensor]:
    """The norm may differ by expert, so it is told each row's. Rows come in the plan's order, skipped slots last."""
    slots = make_plan(expert_ids, experts).row_to_slot
    row_experts = expert_ids.reshape(-1)[slots].clamp(0, experts - 1)
    return lambda rows: private.norm_of(module)(rows, row_experts[: rows.shape[0]])


def _refuse_fp8(module: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError("moeroute cannot serve transformers' FP8 experts: read the checkpoint with moeroute.hf.load")
