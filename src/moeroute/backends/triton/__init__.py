"""Triton kernels for NVIDIA GPUs. docs/gpu.md explains how they work."""

from moeroute.backends.triton.gemm.activation_backward import activation_backward
from moeroute.backends.triton.gemm.products import gemm, outer
from moeroute.backends.triton.routing.count import count_slots
from moeroute.backends.triton.routing.gate import gate
from moeroute.backends.triton.routing.gate_backward import gate_backward
from moeroute.backends.triton.routing.imbalance import imbalance
from moeroute.backends.triton.routing.invert_index import invert_index
from moeroute.backends.triton.routing.loss import router_loss, router_loss_backward
from moeroute.backends.triton.routing.permute import permute
from moeroute.backends.triton.routing.plan import make_plan
from moeroute.backends.triton.routing.priority import keep_highest
from moeroute.backends.triton.routing.route import route
from moeroute.backends.triton.routing.routing_map import fill_experts, read_map, spread
from moeroute.backends.triton.routing.sort import sort_slots
from moeroute.backends.triton.routing.to_int8 import to_int8
from moeroute.backends.triton.routing.unpermute import unpermute
from moeroute.backends.triton.routing.unpermute_backward import unpermute_backward
from moeroute.runtime.memory import allocator

__all__ = [
    "activation_backward",
    "allocator",
    "count_slots",
    "fill_experts",
    "gate",
    "gate_backward",
    "gemm",
    "imbalance",
    "invert_index",
    "keep_highest",
    "make_plan",
    "outer",
    "permute",
    "read_map",
    "route",
    "router_loss",
    "router_loss_backward",
    "sort_slots",
    "spread",
    "to_int8",
    "unpermute",
    "unpermute_backward",
]
