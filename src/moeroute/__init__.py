"""Mixture-of-Experts routing operators for PyTorch."""

from moeroute.backends import use_backend
from moeroute.balance import expert_load, load_balancing_loss, update_selection_bias, z_loss
from moeroute.cann import moe_gating_top_k_softmax, moe_token_permute_with_ep, moe_token_unpermute_with_ep
from moeroute.errors import ArgumentError
from moeroute.executor import UnpermuteExecutor, prepare_unpermute_with_ep
from moeroute.experts import apply_experts
from moeroute.gating import Choice, Groups, gate
from moeroute.layer import MoE, Routing
from moeroute.parallel import exclude_experts_from_ddp, shard_experts
from moeroute.permutation import permute, unpermute
from moeroute.plan import Plan, make_plan
from moeroute.routing import Route, route

__all__ = [
    "ArgumentError",
    "Choice",
    "Groups",
    "MoE",
    "Plan",
    "Route",
    "Routing",
    "UnpermuteExecutor",
    "apply_experts",
    "exclude_experts_from_ddp",
    "expert_load",
    "gate",
    "load_balancing_loss",
    "make_plan",
    "moe_gating_top_k_softmax",
    "moe_token_permute_with_ep",
    "moe_token_unpermute_with_ep",
    "permute",
    "prepare_unpermute_with_ep",
    "route",
    "shard_experts",
    "unpermute",
    "update_selection_bias",
    "use_backend",
    "z_loss",
]
