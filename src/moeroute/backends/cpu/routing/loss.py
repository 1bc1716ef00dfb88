"""Launching the kernels of the router's losses."""

from collections.abc import Callable

from torch import Tensor, float64

from moeroute.backends.cpu.launch import CPU, Kernel, parts, workspace
from moeroute.backends.cpu.limits import LOSS_BATCH
from moeroute.backends.cpu.routing.count import count_by_sequence
from moeroute.backends.protocol import LossBackwardLaunch, LossLaunch, LossSpec
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Flat, Rows, Slots

_LOGITS_PER_THREAD = 4096
_TOKEN_OVERHEAD = 64
_BATCH_BYTES = 8192  # Of scores, which stay in the first-level cache with their logits.


def _bind(
    kernel: Kernel, spec: LossSpec, logits: Rows, ids: Slots | None, tensors: str, **fixed: int | None
) -> Callable[..., None]:
    itemsize = 0 if ids is None else ids.itemsize
    return kernel.bind(tensors, "sequences length", experts=logits.shape[-1], itemsize=itemsize, k=spec.k, **fixed)


def _bind_terms(spec: LossSpec, logits: Rows, ids: Slots | None, outputs: str, **absent: None) -> Callable[..., None]:
    code, tensors = Kernel("routing.kernels.loss", logits.dtype, spec.scoring, ids is not None), "logits ids mask loads"
    row_size = 4 * (logits.shape[-1] + 16)
    batch = max(1, min(LOSS_BATCH, _BATCH_BYTES // row_size))
    sizes = {"stride": logits.row_stride, "batch": batch, "workspace_size": batch * row_size}
    kernel = _bind(code, spec, logits, ids, f"workspace {tensors} {outputs}", **sizes, **absent)
    new_scores = workspace(batch * row_size)
    return lambda threads, *arguments: kernel(threads, new_scores and new_scores(threads), *arguments)


def router_loss(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossLaunch:
    experts = logits.shape[-1]
    count = None if ids is None else count_by_sequence(experts, False, ids)
    rate = _bind_terms(spec, logits, ids, "terms", factor=None, grad=None, grad_logits=None)
    average = _bind(Kernel("routing.kernels.mean_loss"), spec, logits, ids, "ids mask loads terms result factor")
    work, new_terms = experts + _TOKEN_OVERHEAD, allocator(CPU, float64)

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
        if count is not None and ids is not None and load is not None:
            count(threads if sequences >= threads else 1, sequences, ids, load)
        rate(threads, logits, ids, mask, load, terms, sequences, length)
        average(1, ids, mask, load, terms, loss, factor, sequences, length)

    return launch


def router_loss_backward(spec: LossSpec, logits: Rows, ids: Slots | None, mask: Flat | None) -> LossBackwardLaunch:
    kernel = _bind_terms(spec, logits, ids, "factor grad grad_logits", terms=None)
    work = logits.shape[-1] + _TOKEN_OVERHEAD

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
