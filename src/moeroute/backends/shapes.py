"""The back end of meta and fake tensors: outputs are allocated, in sizes that may be symbolic, and no kernel runs."""

from collections.abc import Callable
from typing import Any

import torch

from moeroute.backends.protocol import ExpertsLaunch, ExpertsSpec, GroupedLinearLaunch
from moeroute.runtime.memory import Allocator
from moeroute.runtime.metadata import Fixed, Rows, Slots, Strided


def allocator(device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator:
    return lambda leading: torch.empty(
        (*leading, *trailing) if isinstance(leading, tuple) else (leading, *trailing), dtype=dtype, device=device
    )


def _idle(*metadata: Any, **named: Any) -> Callable[..., None]:
    return lambda *arguments: None


gate = gate_backward = make_plan = route = count_slots = sort_slots = invert_index = permute = unpermute = _idle
unpermute_backward = router_loss = router_loss_backward = grouped_outer = router_logits = _idle


def grouped_linear(rows: Rows, matrices: Strided, bias: Fixed | None) -> GroupedLinearLaunch:
    return lambda rows, matrices, bias, offsets: rows.new_empty(rows.shape[0], matrices.shape[1])


def gated_experts(spec: ExpertsSpec, tokens: Rows, weights: Slots, gate_up: Strided, down: Strided) -> ExpertsLaunch:
    return lambda tokens, weights, gate_up, down, slot_to_row, row_to_slot, offsets, pre_activations: tokens.new_empty(
        tokens.shape
    )
