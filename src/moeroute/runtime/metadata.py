"""What may be known of a tensor while a call is prepared: not its values, its address or its number of tokens."""

import enum
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moeroute.runtime import private

Maybe = Tensor | None


class Varying:
    """A size that differs between the calls that one preparation serves. It can be printed, and nothing else."""

    def __init__(self, size: object = "T") -> None:
        self._size = size

    def __repr__(self) -> str:
        return repr(self._size)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("this size is not known while a call is prepared: read it when the call runs")

    __eq__ = __ne__ = __bool__ = _refuse


class Meta(NamedTuple):
    """The attributes that a tensor has too mean the same, so while tracing a tensor can stand in for its own."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    """Sizes and strides that depend on the number of tokens are `Varying`."""
    strides: tuple[int, ...]
    requires_grad: bool = False
    is_plain: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def row_stride(self) -> int:
        """Of `Rows` as a back end gets them, in elements."""
        return self.strides[0] if self.ndim == 2 else self.shape[-1]


class Layout(enum.Enum):
    """Which of an operand's sizes vary, and the form in which a back end gets it."""

    ROWS = enum.auto()
    SLOTS = enum.auto()
    FLAT = enum.auto()
    FIXED = enum.auto()
    STRIDED = enum.auto()


Rows = Annotated[Meta, Layout.ROWS]
"""[..., width]. A back end gets contiguous rows, `row_stride` apart."""
Slots = Annotated[Meta, Layout.SLOTS]
"""[..., k], or a vector of any length. A back end gets these and the next two contiguous, and ids as int32 or int64."""
Flat = Annotated[Meta, Layout.FLAT]
"""Every size varies."""
Fixed = Annotated[Meta, Layout.FIXED]
"""No size varies."""
Strided = Annotated[Meta, Layout.STRIDED]
"""No size varies, and it is too large to copy: a back end gets any strides."""


class Operand(NamedTuple):
    name: str
    layout: Layout
    is_optional: bool


def operands_of(prepare: Callable[..., Any]) -> list[Operand]:
    """The parameters that are annotated with a layout."""
    found = []
    for name, parameter in inspect.signature(prepare).parameters.items():
        is_optional = typing.get_origin(parameter.annotation) is typing.Union
        annotation = typing.get_args(parameter.annotation)[0] if is_optional else parameter.annotation
        if typing.get_origin(annotation) is Annotated:
            found.append(Operand(name, annotation.__metadata__[0], is_optional))
    return found


def describe(value: Any, layout: Layout) -> Any:
    """The `Meta` of a dense tensor. Anything else is left as it is, for validation to refuse."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return value
    ndim = value.ndim
    if layout in (Layout.FIXED, Layout.STRIDED):
        varying = 0
    else:
        varying = ndim if layout is Layout.FLAT or (layout is Layout.SLOTS and ndim == 1) else max(ndim - 1, 0)
    shape: list[Any] = [*map(Varying, value.shape[:varying]), *value.shape[varying:]]
    strides: list[Any] = [*value.stride()]
    if varying > 1:
        strides = [*map(Varying, strides)]
    elif varying and ndim == 2 and strides[0] == 1 and strides[1] != 1:  # Transposed, so the second stride is T.
        strides[1] = Varying(strides[1])
    return Meta(value.dtype, value.device, tuple(shape), tuple(strides), value.requires_grad, private.is_plain(value))


def known(sizes: tuple[int, ...]) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Varying) else size for size in sizes)


def contiguous(device: torch.device, dtype: torch.dtype, *trailing: int) -> Meta:
    """Of a tensor [T, *trailing] that one launch makes and another takes."""
    rows: Any = Varying()
    strides = contiguous_strides.__wrapped__((1, *trailing))  # Not cached: sizes may be symbolic.
    return Meta(dtype, device, (rows, *trailing), strides)


@functools.lru_cache(maxsize=256)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    stride = 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * (size or 1)
    return strides
