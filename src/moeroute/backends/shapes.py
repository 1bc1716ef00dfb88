"""The back end of meta and fake tensors: outputs are allocated and no kernel runs."""

from collections.abc import Callable

from moeroute.backends.reference import empty

__all__ = ["empty"]


def __getattr__(kernel: str) -> Callable[..., None]:
    if kernel.startswith("__"):
        raise AttributeError(kernel)
    return lambda *arguments, **options: None
