"""Quantised experts for the families that hold theirs as [E, K, N]."""

from typing import Any

import torch
from torch import Tensor

from moeroute.ops.quantized import QuantizedWeight


class TransposedWeight(Tensor):
    """`matrices` [E, N, K] under the shape [E, K, N], so that adapters fit the parameter as they did before."""

    matrices: QuantizedWeight

    def __new__(cls, matrices: QuantizedWeight) -> "TransposedWeight":
        *experts, n, k = matrices.shape
        return Tensor._make_wrapper_subclass(cls, (*experts, k, n), dtype=matrices.dtype, device=matrices.device)

    def __init__(self, matrices: QuantizedWeight) -> None:
        self.matrices = matrices

    @property
    def format(self) -> str:
        return self.matrices.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.matrices.nbytes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        """PEFT casts parameters this way, and PyTorch would copy only the outer dtype."""
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.matrices = other.matrices

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.matrices.dequantize(dtype).mT

    def share_memory_(self) -> "TransposedWeight":
        self.matrices.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.matrices.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.matrices!r}.mT"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["matrices"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], *context: Any) -> "TransposedWeight":
        return TransposedWeight(inner["matrices"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A `QuantizedWeight` supports only what moves whole matrices, and that commutes with transposing them."""
        inner = _unwrapped(args)
        result = func(*inner, **kwargs or {})
        if result is inner[0]:
            return args[0]
        with torch.inference_mode(result.is_inference()):  # A view is of its base's kind, whatever the mode.
            return TransposedWeight(result)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrapped(part) for part in value]
    return value.matrices if isinstance(value, TransposedWeight) else value


def packed_matrices(weight: Any) -> QuantizedWeight | None:
    """The quantised matrices [..., N, K] of a parameter, if it has any."""
    if isinstance(weight, TransposedWeight):
        return weight.matrices
    return weight if isinstance(weight, QuantizedWeight) else None
