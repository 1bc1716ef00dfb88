"""Numba kernels with explicit vectors, on PyTorch's thread pool.

`routing` and `gemm` prepare launches of the kernels below them, and `jit` is what those are written with.
"""

from moeroute.backends.cpu.gemm.backward import activation_backward, outer
from moeroute.backends.cpu.gemm.forward import gemm
from moeroute.backends.cpu.routing.count import count_slots, imbalance
from moeroute.backends.cpu.routing.gate import gate, gate_backward
from moeroute.backends.cpu.routing.loss import router_loss, router_loss_backward
from moeroute.backends.cpu.routing.permute import permute
from moeroute.backends.cpu.routing.plan import invert_index, keep_highest, make_plan, route, sort_slots
from moeroute.backends.cpu.routing.routing_map import fill_experts, read_map, spread
from moeroute.backends.cpu.routing.to_int8 import to_int8
from moeroute.backends.cpu.routing.unpermute import unpermute, unpermute_backward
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
