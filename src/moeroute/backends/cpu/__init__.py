"""Numba kernels with explicit vectors, on PyTorch's thread pool.

The modules here choose and launch; `kernels` holds the kernels and `jit` what they are written with.
"""

from moeroute.backends.cpu.allocation import empty
from moeroute.backends.cpu.gemm.experts import gated_experts, grouped_linear, grouped_outer, router_logits
from moeroute.backends.cpu.routing.gate import gate, gate_backward
from moeroute.backends.cpu.routing.loss import router_loss, router_loss_backward
from moeroute.backends.cpu.routing.permute import permute
from moeroute.backends.cpu.routing.plan import count_slots, link_slots, make_plan, route, sort_slots
from moeroute.backends.cpu.routing.unpermute import unpermute, unpermute_backward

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
