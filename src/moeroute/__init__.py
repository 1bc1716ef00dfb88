"""Mixture-of-Experts routing operators for PyTorch."""

from moeroute import stored
from moeroute.ascend.cann import moe_gating_top_k_softmax, moe_token_permute_with_ep, moe_token_unpermute_with_ep
from moeroute.ascend.executor import UnpermuteExecutor, prepare_unpermute_with_ep
from moeroute.backends.selection import use_backend
from moeroute.nn.clipping import clip_grad_norm_
from moeroute.nn.layer import MoE, Routing
from moeroute.nn.sharding import exclude_experts_from_ddp, expert_parameters, shard_experts
from moeroute.ops.activation import ClampedSwiGLU
from moeroute.ops.balance import expert_load, load_balancing_loss, update_selection_bias, z_loss
from moeroute.ops.experts import apply_experts
from moeroute.ops.gate import Choice, Groups, gate
from moeroute.ops.linear import grouped_linear
from moeroute.ops.permute import permute
from moeroute.ops.plan import Plan, make_plan
from moeroute.ops.projection import LoRA, Projection
from moeroute.ops.quantization import quantize
from moeroute.ops.quantized import QuantizedWeight
from moeroute.ops.route import Route, route
from moeroute.ops.routing_map import choice_from_map
from moeroute.ops.unpermute import unpermute
from moeroute.runtime.errors import ArgumentError

stored.register()

__all__ = [
    "ArgumentError",
    "Choice",
    "ClampedSwiGLU",
    "Groups",
    "LoRA",
    "MoE",
    "Plan",
    "Projection",
    "QuantizedWeight",
    "Route",
    "Routing",
    "UnpermuteExecutor",
    "apply_experts",
    "choice_from_map",
    "clip_grad_norm_",
    "exclude_experts_from_ddp",
    "expert_load",
    "expert_parameters",
    "gate",
    "grouped_linear",
    "load_balancing_loss",
    "make_plan",
    "moe_gating_top_k_softmax",
    "moe_token_permute_with_ep",
    "moe_token_unpermute_with_ep",
    "permute",
    "prepare_unpermute_with_ep",
    "quantize",
    "route",
    "shard_experts",
    "unpermute",
    "update_selection_bias",
    "use_backend",
    "z_loss",
]
