"""Launching the kernel of the router's losses."""

from collections.abc import Callable

from torch import Tensor, float64

from moeroute.backends.cpu.launch import CPU, Kernel, parts
from moeroute.backends.protocol import LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Flat, Rows, Slots

_LOGITS_PER_THREAD = 4096
_TOKEN_OVERHEAD = 64


def _bind(spec: LossSpec, logits: Rows, ids: Slots | None, given: str) -> Callable[..., None]:
    return Kernel("routing.kernels.loss", logits.dtype, spec.scoring).bind(
        f"logits ids mask all_loads {given}",
        "sequences length",
        stride=logits.row_stride,
        experts=logits.shape[-1],
        itemsize=0 if ids is None else ids.itemsize,
        k=spec.k,
        **{name: None for name in ("terms", "result", "factor", "grad", "grad_logits") if name not in given.split()},
    )


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    count, rate, average = (_bind(spec, logits, ids, given) for given in ("", "terms", "terms result factor"))
    work, new_terms = logits.shape[-1] + _TOKEN_OVERHEAD, allocator(CPU, float64)

    def launch(
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        loss: Tensor,
        factor: Tensor,
    ) -> None:
        sequences = factor.numel()
        terms, threads = new_terms(sequences * length), parts(sequences * length * work, _LOGITS_PER_THREAD)
        if load is not None:
            count(threads if sequences >= threads else 1, logits, ids, mask, load, sequences, length)
        rate(threads, logits, ids, mask, load, terms, sequences, length)
        average(1, logits, ids, mask, load, terms, loss, factor, sequences, length)

    return launch


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    kernel, work = _bind(spec, logits, ids, "factor grad grad_logits"), logits.shape[-1] + _TOKEN_OVERHEAD

    def launch(
        length: int,
        logits: Tensor,
        ids: Tensor | None,
        mask: Tensor | None,
        load: Tensor | None,
        factor: Tensor,
        grad: Tensor,
        grad_logits: Tensor,
    ) -> None:
        sequences = factor.numel()
        threads = parts(sequences * length * work, _LOGITS_PER_THREAD)
        kernel(threads, logits, ids, mask, load, factor, grad, grad_logits, sequences, length)

    return launch
