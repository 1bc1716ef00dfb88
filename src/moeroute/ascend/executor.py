"""CANN's two-phase call: validate and compile once, then launch many times."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moeroute.ascend.cann import (
    Bounds,
    check_unpermute,
    check_unpermute_sizes,
    moe_token_unpermute_with_ep,
    refuse_padding,
)
from moeroute.backends.selection import use_backend
from moeroute.ops.staging import conversion
from moeroute.ops.unpermute import TopK, sum_rows
from moeroute.runtime import private
from moeroute.runtime.cache import forced
from moeroute.runtime.checks import check_disjoint, needs_gradient, refuse_jit_trace
from moeroute.runtime.errors import invalid
from moeroute.runtime.memory import allocator
from moeroute.runtime.metadata import Layout, Maybe, describe
from moeroute.runtime.private import has_listener

_LAYOUTS = (Layout.ROWS, Layout.SLOTS, Layout.SLOTS, Layout.ROWS)


class _Ready(NamedTuple):
    """A launch, which holds for as long as the tensors keep their metadata and the same tools are watching."""

    had_listener: bool
    is_unchanged: Callable[..., bool]
    launch: Callable[..., Tensor]
    arguments: tuple[Any, ...]


class UnpermuteExecutor:
    """A prepared `moe_token_unpermute_with_ep`. Get one from `prepare_unpermute_with_ep`."""

    out: Tensor
    workspace_size: int
    """Bytes of scratch that a run takes: copies of the inputs that the kernel cannot read in place."""

    def __init__(self, rows: Tensor, index: Tensor, probs: Maybe, k: int, bounds: Bounds, out: Maybe) -> None:
        k = check_unpermute(k, *map(describe, (rows, index, probs, out), _LAYOUTS))
        tokens, start, end = check_unpermute_sizes(k, rows, index, probs, out, bounds)
        for name, tensor in (("permuted_tokens", rows), ("probs", probs)):
            if needs_gradient(tensor):
                raise invalid(name, "a tensor that needs no gradient in a two-phase call", "one that requires grad")
        if out is None:
            with torch.inference_mode(False):  # Or it could not be written outside that mode.
                out = allocator(rows.device, rows.dtype, rows.shape[1])(tokens).zero_()
        check_disjoint(out, (rows, index, probs))
        self.out, self._k, self._bounds, self._backend = out, k, (start, end), forced.backend
        self._tensors = rows, index, probs, out
        self._present = [tensor for tensor in self._tensors if tensor is not None]
        self._prepare()

    @torch.no_grad()
    def _prepare(self) -> _Ready:
        refuse_jit_trace()
        metas = rows, index, probs, out = [*map(describe, self._tensors, _LAYOUTS)]
        check_unpermute(self._k, rows, index, probs, out)
        sizes = check_unpermute_sizes(self._k, *self._tensors, self._bounds)
        with contextlib.nullcontext() if self._backend is None else use_backend(self._backend):
            sum_rows.compile(TopK(self._k), rows, index, probs, None, out)
            launch: Callable[..., Tensor] = sum_rows.prepare(TopK(self._k), rows, index, probs, None, out)
        if any(tensor.requires_grad for tensor in self._present):
            launch = torch.no_grad()(launch)
        self.workspace_size = sum(
            tensor.numel() * change[0].itemsize
            for tensor, meta, layout in zip(self._tensors[:3], metas, _LAYOUTS, strict=False)
            if tensor is not None and (change := conversion(meta, layout))
            if not tensor.is_contiguous() or change[0].dtype != tensor.dtype
        )
        present = self._present
        guard = private.guard(present, [tensor.shape for tensor in present], [tensor.stride() for tensor in present])
        self._ready = _Ready(has_listener(), guard, launch, (*self._tensors[:3], None, self._tensors[3], *sizes))
        return self._ready

    def run(self, stream: Any = None) -> Tensor:
        """Launch on the tensors' current contents and return `out`. `stream` is a `torch.cuda.Stream`."""
        if stream is not None:
            if not isinstance(stream, torch.cuda.Stream) or stream.device != self.out.device:
                raise invalid("stream", f"None or a CUDA stream of the tensors' device, {self.out.device}", stream)
            with torch.cuda.stream(stream):
                return self.run()
        if is_dynamo_compiling():
            with torch.no_grad():
                return moe_token_unpermute_with_ep(*self._tensors[:3], self._k, self._bounds, out=self.out)
        had_listener, is_unchanged, launch, arguments = self._ready
        if has_listener() != had_listener or not is_unchanged(*self._present):
            _, _, launch, arguments = self._prepare()
        return launch(*arguments)


def prepare_unpermute_with_ep(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None,
    num_topk: int,
    range: Sequence[int] | None,
    padded_mode: bool = False,
    restore_shape: None = None,
    *,
    out: Tensor | None = None,
) -> UnpermuteExecutor:
    """Validate a call of `moe_token_unpermute_with_ep`, compile its kernel and allocate `out`, without running it."""
    refuse_padding(padded_mode, restore_shape)
    return UnpermuteExecutor(permuted_tokens, sorted_indices, probs, num_topk, range, out)
