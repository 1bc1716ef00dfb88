"""The one function that serves the experts of every family."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moeroute.hf import private
from moeroute.ops.experts import apply_experts, run_experts
from moeroute.ops.plan import make_plan
from moeroute.ops.projection import Projection
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.private import may_have_forward_hooks

NAME = "moeroute"

# By exact class: a subclass, or a config's name for one, may compute anything.
_ACTIVATION_NAMES = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
}


def register() -> None:
    ExpertsInterface.register(NAME, experts_forward)
    FP8ExpertsInterface.register(NAME, _refuse_fp8)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Apply a transformers experts module, of any layout, to `hidden_states` [T, H]. The weights are read in place."""
    if not private.exposes_its_steps(module):
        return _own_forward(type(module))(module, hidden_states, top_k_index, top_k_weights)
    up = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    down = _projection(module, "down_proj")
    tokens, dtype = hidden_states, hidden_states.dtype
    if dtype != up.weight.dtype and not torch.is_autocast_enabled(tokens.device.type):
        tokens = tokens.to(up.weight.dtype)
    norm = _post_expert_norm(module, top_k_index, max(up.weight.shape[0], 1)) if private.has_norm(module) else None
    activation = activation_of(module)
    if norm is None and isinstance(activation, str):
        output = apply_experts(tokens, top_k_index, top_k_weights, up, down, activation=activation)
    else:
        activation = private.gate_of(module) if isinstance(activation, str) else activation
        output = run_experts(tokens, top_k_index, top_k_weights, up, down, activation, norm)
    return output if output.dtype == dtype else output.to(dtype)


def _own_forward(experts_class: type) -> Callable[..., Tensor]:
    """The forward that transformers wrapped when it gave the class, or a base of it, a choice of implementations."""
    forwards = (getattr(base, "forward", None) for base in experts_class.__mro__)
    return next(filter(None, (getattr(forward, "__wrapped__", None) for forward in forwards)))


def _projection(module: Any, name: str) -> Projection:
    weight = getattr(module, name)
    bias = getattr(module, name + "_bias") if module.has_bias else None
    return Projection(weight.mT if module.is_transposed else weight, bias)


def activation_of(module: Any) -> str | Callable[[Tensor], Tensor]:
    """The name of the fused activation that equals the module's gate, or else the gate itself."""
    if not module.has_gate:
        return module.act_fn
    if not private.has_default_gate(module):
        return private.gate_of(module)
    function = module.act_fn
    if not module.is_concatenated:
        return lambda rows: function(rows[..., ::2]) * rows[..., 1::2]
    if function is functional.silu:
        return "silu"
    name = _ACTIVATION_NAMES.get(type(function))
    if name is None or "forward" in vars(function) or may_have_forward_hooks(function):
        return private.gate_of(module)
    return name


def _post_expert_norm(module: Any, expert_ids: Tensor, experts: int) -> Callable[[Tensor], Tensor]:
    """The norm may differ by expert, so it is told each row's. Rows come in the plan's order, skipped slots last."""
    slots = make_plan(expert_ids, experts).row_to_slot
    row_experts = expert_ids.reshape(-1)[slots].clamp(0, experts - 1)
    return lambda rows: private.norm_of(module)(rows, row_experts[: rows.shape[0]])


def _refuse_fp8(module: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError("moeroute cannot serve FP8 experts: load the model dequantised, or with another implementation")
