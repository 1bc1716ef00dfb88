"""CANN's two-phase call: validate and compile once, then launch many times."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute import backends
from moeroute.ascend.cann import unpermute_arguments
from moeroute.backends.protocol import Window
from moeroute.ops.dispatch import is_plain
from moeroute.runtime.checks import check_disjoint, needs_gradient
from moeroute.runtime.errors import invalid


class UnpermuteExecutor:
    """A prepared `moe_token_unpermute_with_ep`. Get one from `prepare_unpermute_with_ep`."""

    def __init__(self, window: Window, rows: Tensor, index: Tensor, probs: Tensor | None, out: Tensor | None) -> None:
        inputs = (rows, index, probs)
        self._backend = backends.select(backends.forced.name, inputs)
        if out is None:
            out = self._backend.empty(rows, (index.shape[0], rows.shape[1]), rows.dtype)
        check_disjoint(out, inputs)
        self.out = out
        self._staged: list[tuple[Tensor, Tensor]] = []
        index_dtype = torch.int32 if index.itemsize < 4 or index.dtype is torch.int32 else torch.int64
        self._arguments = (
            window,
            self._stage(rows, rows.dtype),
            self._stage(index, index_dtype),
            None if probs is None else self._stage(probs, probs.dtype),
            out.detach(),
        )
        self.workspace_size = sum(scratch.nbytes for scratch, _ in self._staged)
        """Bytes of scratch that this executor holds: copies of the inputs that the kernel cannot read in place."""
        self._backend.unpermute(*self._arguments, launch=False)

    def _stage(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        # An alias shares the contents, but keeps the validated shape whatever is done to the original.
        alias = tensor.detach()
        if alias.is_contiguous() and alias.dtype is dtype and is_plain(alias):
            return alias
        scratch = self._backend.empty(alias, alias.shape, dtype)
        self._staged.append((scratch, alias))
        return scratch

    def run(self, stream: Any = None) -> Tensor:
        """Launch on the tensors' current contents and return `out`. `stream` is a `torch.cuda.Stream`."""
        if stream is not None:
            if not isinstance(stream, torch.cuda.Stream) or stream.device != self.out.device:
                raise invalid("stream", f"None or a CUDA stream of the tensors' device, {self.out.device}", stream)
            with torch.cuda.stream(stream):
                return self.run()
        for scratch, source in self._staged:
            scratch.copy_(source)
        torch._C._increment_version((self.out,))
        self._backend.unpermute(*self._arguments)
        return self.out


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
    window, index = unpermute_arguments(
        permuted_tokens, sorted_indices, probs, num_topk, range, padded_mode, restore_shape, out
    )
    for name, tensor in (("permuted_tokens", permuted_tokens), ("probs", probs)):
        if needs_gradient(tensor):
            raise invalid(name, "a tensor that needs no gradient in a two-phase call", "one that requires grad")
    with torch.inference_mode(False):  # Or what it allocates could not be written outside that mode.
        return UnpermuteExecutor(window, permuted_tokens, index, probs, out)
