"""Launching the kernels that read a [T, E] routing map."""

from torch import Tensor, float32, int32

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, CPU, FLOAT_CODES, SLOT_BYTES, Kernel, parts
from moeroute.backends.protocol import FillExpertsLaunch, ReadMapLaunch, SpreadLaunch
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Rows, Slots


def read_map(k: int, routing_map: Rows, probs: Rows | None) -> ReadMapLaunch:
    experts = routing_map.shape[1]
    kernel = Kernel("routing.kernels.read_map", routing_map.itemsize).bind(
        "routing_map probs weights ids",
        "tokens",
        stride=routing_map.row_stride,
        probs_stride=0 if probs is None else probs.row_stride,
        code=FLOAT_CODES[float32 if probs is None else probs.dtype],
        experts=experts,
        k=k,
    )
    work = experts * routing_map.itemsize + k * SLOT_BYTES

    def launch(routing_map: Tensor, probs: Tensor | None, weights: Tensor, ids: Tensor) -> None:
        tokens = ids.shape[0]
        kernel(parts(tokens * work, BYTES_PER_THREAD), routing_map, probs, weights, ids, tokens)

    return launch


def spread(experts: int, weights: Slots) -> SpreadLaunch:
    k, size = weights.shape[1], weights.itemsize
    kernel = Kernel("routing.kernels.spread").bind("weights ids out", "tokens", itemsize=size, experts=experts, k=k)
    work = experts * size + SLOT_BYTES

    def launch(weights: Tensor, ids: Tensor, out: Tensor) -> None:
        tokens = ids.shape[0]
        kernel(parts(tokens * work, BYTES_PER_THREAD), weights, ids, out, tokens)

    return launch


def fill_experts(routing_map: Rows) -> FillExpertsLaunch:
    experts = routing_map.shape[1]
    kernel = Kernel("routing.kernels.fill_experts", routing_map.itemsize).bind(
        "routing_map cursors slot_to_row row_to_slot", "tokens capacity", stride=routing_map.row_stride, experts=experts
    )
    new_cursors = allocator(CPU, int32)

    def launch(capacity: int, routing_map: Tensor, slot_to_row: Tensor, row_to_slot: Tensor) -> None:
        kernel(1, routing_map, new_cursors(experts), slot_to_row, row_to_slot, routing_map.shape[0], capacity)

    return launch
