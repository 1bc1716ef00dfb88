"""Triton kernels for NVIDIA GPUs. docs/gpu.md explains how they work."""

from moeroute.backends.triton.gemm.experts import gated_experts, grouped_linear, grouped_outer, router_logits
from moeroute.backends.triton.launch import empty
from moeroute.backends.triton.routing.gate import gate
from moeroute.backends.triton.routing.gate_backward import gate_backward
from moeroute.backends.triton.routing.loss import router_loss, router_loss_backward
from moeroute.backends.triton.routing.permute import permute
from moeroute.backends.triton.routing.plan import count_slots, make_plan
from moeroute.backends.triton.routing.route import route
from moeroute.backends.triton.routing.sort import link_slots, sort_slots
from moeroute.backends.triton.routing.unpermute import unpermute
from moeroute.backends.triton.routing.unpermute_backward import unpermute_backward

__all__ = [
    "count_slots",
    "empty",
    "gate",
    "gate_backward",
    "gated_experts",
    "grouped_linear",
    "grouped_outer",
    "link_slots",
    "make_plan",
    "permute",
    "route",
    "router_logits",
    "router_loss",
    "router_loss_backward",
    "sort_slots",
    "unpermute",
    "unpermute_backward",
]
