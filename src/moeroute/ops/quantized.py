"""A quantised weight, as a tensor that a module can hold but that only our products can compute with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.backends import formats
from moeroute.backends.formats import Codes, Format
from moeroute.runtime.checks import FLOATING, check_readable
from moeroute.runtime.errors import ArgumentError, invalid

_aten = torch.ops.aten
PIECE = 1 << 19  # Weights that are converted at a time, so that the steps between stay in the caches.


class QuantizedWeight(Tensor):
    """Matrices [E, N, K] or [N, K] in `format`, which `moeroute.quantize` makes. They get no gradient.

    It can be moved, copied, indexed along E and made a frozen `nn.Parameter`. Its `dtype` is only nominal.
    """

    packed: Tensor
    packing: Format

    def __new__(cls, packed: Tensor, packing: Format, dtype: torch.dtype = torch.float32) -> "QuantizedWeight":
        shape = (*packed.shape[:-2], packing.n, packing.k)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)

    def __init__(self, packed: Tensor, packing: Format, dtype: torch.dtype = torch.float32) -> None:
        self.packed, self.packing = packed, packing

    @property
    def format(self) -> str:
        return self.packing.name

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Libraries move and cast parameters this way, and PyTorch would copy only the outer shape and type."""
        if not isinstance(other, QuantizedWeight):
            raise invalid("the data of a QuantizedWeight", "quantised too", type(other).__name__)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.packed, self.packing = other.packed, other.packing

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that this stands for."""
        if dtype not in FLOATING.members:
            raise invalid("dtype", FLOATING.description, dtype)
        check_readable("the weight", self.packed)
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for packed, rows in pieces(self.packed, out):
            rows.copy_(formats.dequantize(self.packing._replace(n=rows.shape[-2]), packed))
        return out

    def share_memory_(self) -> "QuantizedWeight":
        """PyTorch's own would copy from the outer tensor's storage, which has no memory."""
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.is_shared()

    def codes(self) -> Codes:
        return formats.unpack(self.packing, self.packed)

    def like(self, packed: Tensor) -> "QuantizedWeight":
        """Other matrices of the same size and format."""
        return QuantizedWeight(packed, self.packing, self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, shape={list(self.shape)}, device='{self.device}')"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Format, torch.dtype]]:
        return ["packed"], (self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *layout: Any) -> "QuantizedWeight":
        return QuantizedWeight(inner["packed"], *context)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _rearranged(func.overloadpacket, *args, **kwargs)
        if result is None:  # Under inference_mode, such operators as `to` and `narrow` arrive whole.
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise ArgumentError(f"a QuantizedWeight does not support {func}: call dequantize() for its values")
        return result


def pieces(packed: Tensor, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Matching views of both, each of about `PIECE` weights: some experts, or some whole blocks of one's rows."""
    if weight.is_meta or weight.numel() == 0:
        return []
    if weight.ndim == 2:
        packed, weight = packed[None], weight[None]
    _, n, k = weight.shape
    experts, rows = max(1, PIECE // (n * k)), max(1, PIECE // (128 * k)) * 128
    return [
        piece
        for some, their in zip(packed.split(experts), weight.split(experts), strict=True)
        for piece in zip(some.split(rows // formats.PANEL_N, 1), their.split(rows, 1), strict=True)
    ]


def _rearranged(operator: Any, weight: Any, *args: Any, **options: Any) -> QuantizedWeight | None:
    """The result of an operator that moves whole matrices about, or None for any other."""
    if operator in (_aten.cat, _aten.stack) and not any(args) and _are_alike(weight):
        is_along_experts = weight[0].ndim == (3 if operator is _aten.cat else 2)
        return weight[0].like(operator([part.packed for part in weight])) if is_along_experts else None
    if not isinstance(weight, QuantizedWeight):
        return None
    if operator is _aten.clone:
        return weight.like(weight.packed.clone())
    if operator is _aten.index and weight.ndim == 3 and len(args[0]) == 1 and args[0][0].ndim == 1:
        return weight.like(operator(weight.packed, *args))
    takes_experts = operator in (_aten.slice, _aten.select) and weight.ndim == 3 and args[0] == 0
    if takes_experts or operator in (_aten.detach, _aten.alias):
        view = operator(weight.packed, *args)
        with torch.inference_mode(weight.is_inference()):  # A view is of its base's kind, whatever the mode.
            return weight.like(view)
    if operator is _aten.copy_ and _are_alike([weight, args[0]]):
        weight.packed.copy_(args[0].packed)
        return weight
    if (
        operator in (_aten._to_copy, _aten.empty_like)
        and (dtype := options.get("dtype") or weight.dtype).is_floating_point
    ):
        return QuantizedWeight(operator(weight.packed, device=options.get("device")), weight.packing, dtype)
    return None


def _are_alike(weights: Sequence[Any]) -> bool:
    return all(isinstance(weight, QuantizedWeight) and weight.packing == weights[0].packing for weight in weights)
