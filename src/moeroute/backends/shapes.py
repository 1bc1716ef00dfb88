"""The back end of meta and fake tensors: outputs are allocated and no kernel runs."""

from collections.abc import Callable

from torch import Tensor

from moeroute.backends.reference import empty

__all__ = ["empty", "gated_experts", "grouped_linear", "grouped_outer"]


def grouped_linear(rows: Tensor, matrices: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    return empty(rows, (rows.shape[0], matrices.shape[1]), rows.dtype)


def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return empty(left, (offsets.shape[0], left.shape[1], right.shape[1]), left.dtype)


def gated_experts(activation: str, tokens: Tensor, *tensors: Tensor) -> Tensor:
    return empty(tokens, tokens.shape, tokens.dtype)


def __getattr__(kernel: str) -> Callable[..., None]:
    if kernel.startswith("__"):
        raise AttributeError(kernel)
    return lambda *arguments, **options: None
