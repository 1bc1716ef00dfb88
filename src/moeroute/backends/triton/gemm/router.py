"""The router's GEMM, which is PyTorch's."""

import torch
from torch import Tensor

from moeroute.backends import reference
from moeroute.backends.protocol import RouterLogitsLaunch
from moeroute.backends.triton.launch import check_memory
from moeroute.runtime.metadata import Rows, Strided


def router_logits(tokens: Rows, weight: Strided) -> RouterLogitsLaunch:
    if tokens.device.type == "cuda" and tokens.dtype is weight.dtype and tokens.itemsize == 2:
        return _without_widening
    return reference.router_logits(tokens, weight)


def _without_widening(tokens: Tensor, weight: Tensor, out: Tensor) -> None:
    check_memory(tokens=tokens, weight=weight)
    torch.mm(tokens, weight.T, out_dtype=out.dtype, out=out)
