"""The back end of meta and fake tensors: outputs are allocated and no kernel runs."""

from collections.abc import Callable

from torch import Tensor

from moeroute.backends.reference import empty

__all__ = ["empty", "gated_experts"]


def gated_experts(activation: str, tokens: Tensor, *tensors: Tensor) -> Tensor:
    return empty(tokens, tokens.shape, tokens.dtype)


def __getattr__(kernel: str) -> Callable[..., None]:
    if kernel.startswith("__"):
        raise AttributeError(kernel)
    return lambda *arguments, **options: None
