"""Launching the kernel of the router's losses."""

from collections.abc import Callable

from torch import Tensor, float64

from moeroute.backends.cpu.launch import CPU, Kernel, parts
from moeroute.backends.protocol import LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Flat, Rows, Slots

_LOGITS_PER_THREAD = 4096
_TOKEN_OVERHEAD = 64


def _bind(spec: LossSpec, logits: Rows, ids: Slots | None, outputs: str, **absent: None) -> Callable[..., None]:
    return Kernel("routing.kernels.loss", logits.dtype, spec.scoring).bind(
        f"logits ids mask loads {outputs}",
        "tokens",
        stride=logits.row_stride,
        experts=logits.shape[-1],
        itemsize=0 if ids is None else ids.itemsize,
        k=spec.k,
        **absent,
    )


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    rate = _bind(spec, logits, ids, "terms", result=None, factor=None, grad=None, grad_logits=None)
    average = _bind(spec, logits, ids, "terms result factor", grad=None, grad_logits=None)
    work, new_terms = logits.shape[-1] + _TOKEN_OVERHEAD, allocator(CPU, float64)

    def launch(
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        terms = new_terms(tokens)
        rate(parts(tokens * work, _LOGITS_PER_THREAD), logits, ids, mask, load, terms, tokens)
        average(1, logits, ids, mask, load, terms, loss, factor, tokens)

    return launch


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    kernel = _bind(spec, logits, ids, "factor grad grad_logits", terms=None, result=None)
    work = logits.shape[-1] + _TOKEN_OVERHEAD

    def launch(
        tokens: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        kernel(parts(tokens * work, _LOGITS_PER_THREAD), logits, ids, mask, load, factor, grad, grad_logits, tokens)

    return launch
