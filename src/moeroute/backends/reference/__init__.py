"""Plain PyTorch: the specification of the kernels, and the back end for float64 and for other devices."""

from moeroute.backends.reference.gate import gate, gate_backward
from moeroute.backends.reference.loss import imbalance, router_loss, router_loss_backward
from moeroute.backends.reference.permute import permute
from moeroute.backends.reference.plan import count_slots, invert_index, keep_highest, make_plan, route, sort_slots
from moeroute.backends.reference.products import activation_backward, gemm, outer
from moeroute.backends.reference.routing_map import fill_experts, read_map, spread
from moeroute.backends.reference.to_int8 import to_int8
from moeroute.backends.reference.unpermute import unpermute, unpermute_backward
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
