"""The one function that serves the experts of every family."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate

from moeroute.ops.experts import apply_experts, run_experts
from moeroute.ops.plan import make_plan
from moeroute.ops.projection import Projection
from moeroute.runtime.errors import ArgumentError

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
    up = _projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    down = _projection(module, "down_proj")
    tokens, dtype = hidden_states, hidden_states.dtype
    if dtype != up.weight.dtype and not torch.is_autocast_enabled(tokens.device.type):
        tokens = tokens.to(up.weight.dtype)
    norm = None
    if module.__dict__.get("has_post_expert_norm"):  # Older releases lack it, and a failed getattr is slow.
        norm = _post_expert_norm(module, top_k_index, max(up.weight.shape[0], 1))
    activation = activation_of(module)
    if norm is None and not module.has_bias and isinstance(activation, str):
        output = apply_experts(tokens, top_k_index, top_k_weights, up.weight, down.weight, activation=activation)
    else:
        output = run_experts(tokens, top_k_index, top_k_weights, up, down, activation, norm)
    return output if output.dtype == dtype else output.to(dtype)


def _projection(module: Any, name: str) -> Projection:
    weight = getattr(module, name)
    bias = getattr(module, name + "_bias") if module.has_bias else None
    return Projection(weight.mT if module.is_transposed else weight, bias)


def activation_of(module: Any) -> str | Callable[[Tensor], Tensor]:
    """The name of the fused activation that equals the module's gate, or else the gate itself."""
    if not module.has_gate:
        return module.act_fn
    if type(module)._apply_gate is not _default_apply_gate or "_apply_gate" in module.__dict__:
        return module._apply_gate
    function = module.act_fn
    if not module.is_concatenated:
        return lambda rows: function(rows[..., ::2]) * rows[..., 1::2]
    if function is functional.silu:
        return "silu"
    name = _ACTIVATION_NAMES.get(type(function))
    if name is None or function._forward_hooks or function._forward_pre_hooks:
        return module._apply_gate
    return name


def _post_expert_norm(module: Any, expert_ids: Tensor, experts: int) -> Callable[[Tensor], Tensor]:
    """The norm may differ by expert, so it is told each row's. Rows come in the plan's order, skipped slots last."""
    slots = make_plan(expert_ids, experts).row_to_slot
    row_experts = expert_ids.reshape(-1)[slots].clamp(0, experts - 1)
    return lambda rows: module._apply_post_expert_norm(rows, row_experts[: rows.shape[0]])


def _refuse_fp8(module: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError("moeroute cannot serve FP8 experts: load the model dequantised, or with another implementation")
