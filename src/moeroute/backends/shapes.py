"""The back end of meta and fake tensors: outputs are allocated, in sizes that may be symbolic, and no kernel runs."""

from collections.abc import Callable
from typing import Any

import torch

from moeroute.backends.formats import matrix_shape
from moeroute.backends.protocol import GemmInputs, GemmLaunch, GemmSpec
from moeroute.runtime.memory import Allocator


def allocator(device: torch.device, dtype: torch.dtype, *trailing: int) -> Allocator:
    return lambda leading: torch.empty(
        (*leading, *trailing) if isinstance(leading, tuple) else (leading, *trailing), dtype=dtype, device=device
    )


def _idle(*metadata: Any, **named: Any) -> Callable[..., None]:
    return lambda *arguments: None


gate = gate_backward = make_plan = route = count_slots = sort_slots = invert_index = permute = unpermute = _idle
unpermute_backward = router_loss = router_loss_backward = outer = activation_backward = _idle
keep_highest = read_map = spread = fill_experts = imbalance = to_int8 = _idle


def gemm(spec: GemmSpec, inputs: GemmInputs) -> GemmLaunch:
    width = spec.activation.width(matrix_shape(spec.format, inputs.weight, spec.transposes)[0])
    new_out = allocator(inputs.rows.device, torch.float32 if spec.widens else inputs.rows.dtype, width)

    def launch(*tensors: Any, **named: Any) -> torch.Tensor:
        rows, *_, slot_to_row, row_to_slot, _, _ = tensors
        return new_out((slot_to_row if spec.combines else row_to_slot if spec.gathers else rows).shape[0])

    return launch
