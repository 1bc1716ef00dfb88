"""Triton kernels for NVIDIA GPUs. docs/gpu.md explains how they work."""

from moeroute.backends.triton.experts import gated_experts, grouped_linear, grouped_outer, router_logits
from moeroute.backends.triton.gate import gate
from moeroute.backends.triton.gate_backward import gate_backward
from moeroute.backends.triton.launch import empty
from moeroute.backends.triton.loss import router_loss, router_loss_backward
from moeroute.backends.triton.permute import permute
from moeroute.backends.triton.plan import count_slots, make_plan
from moeroute.backends.triton.route import route
from moeroute.backends.triton.sort import link_slots, sort_slots
from moeroute.backends.triton.unpermute import unpermute
from moeroute.backends.triton.unpermute_backward import unpermute_backward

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
