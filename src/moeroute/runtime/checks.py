"""Argument checks that the public functions share. They read metadata only, so none waits for a device."""

import numbers
import operator
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.runtime.errors import MISSING_TENSOR, ArgumentError, invalid

MAX_EXPERTS = 65_536
MAX_INDEX = 2**31 - 1
_LARGEST = sys.float_info.max


class Dtypes(NamedTuple):
    members: frozenset[torch.dtype]
    description: str


FLOATING = Dtypes(
    frozenset({torch.float32, torch.float16, torch.bfloat16, torch.float64}), "float32, float16, bfloat16 or float64"
)
INTEGER = Dtypes(
    frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "of an integer type",
)
BOOL = Dtypes(frozenset({torch.bool}), "bool")
INT32 = Dtypes(frozenset({torch.int32}), "int32")


def dtype_of(tensor: Tensor) -> Dtypes:
    return Dtypes(frozenset({tensor.dtype}), str(tensor.dtype))


def check_tensor(name: str, value: Any, dtypes: Dtypes | None, like: Tensor | None = None) -> torch.Size:
    """Return the shape of `value`, which must be a dense tensor of one of `dtypes` on the device of `like`."""
    if not isinstance(value, Tensor):
        if value is None:
            raise ArgumentError(f"{name} must be a tensor, but was None", MISSING_TENSOR)
        raise invalid(name, "a tensor", type(value).__name__)
    if dtypes is not None and value.dtype not in dtypes.members:
        raise invalid(name, dtypes.description, value.dtype)
    if like is not None and value.device != like.device:
        raise invalid(name, f"on {like.device} like the other tensors", f"on {value.device}")
    if value.layout is not torch.strided:
        raise invalid(name, "a dense tensor", value.layout)
    return value.shape


def check_shape(name: str, value: Any, dtypes: Dtypes | None, shape: Sequence[int], like: Tensor) -> None:
    actual = check_tensor(name, value, dtypes, like)
    if actual != shape:
        raise invalid(name, f"of shape {list(shape)}", list(actual))


def check_matrix(name: str, value: Any, dtypes: Dtypes | None, axes: str, like: Tensor | None = None) -> torch.Size:
    shape = check_tensor(name, value, dtypes, like)
    if len(shape) != 2:
        raise invalid(name, f"of shape {axes}", list(shape))
    return shape


def check_int(name: str, value: Any, low: int, high: int = MAX_INDEX) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise invalid(name, "an integer", repr(value))
        value = operator.index(value)
    if not low <= value <= high:
        raise invalid(name, f"from {low} to {high}", value)
    return value


def check_number(name: str, value: Any) -> float:
    number = value if isinstance(value, int) or not isinstance(value, numbers.Real) else float(value)
    if isinstance(number, bool) or not isinstance(number, (int, float)) or not -_LARGEST <= number <= _LARGEST:
        raise invalid(name, "a finite number", repr(value))
    return float(number)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise invalid(name, "True or False", repr(value))
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, "one of " + ", ".join(map(repr, choices)), repr(value))


def check_count(name: str, count: int) -> None:
    """Slots and rows are numbered in int32."""
    # A traced size is checked when it is known: a comparison here would put a bound on the user's dynamic axis.
    if not torch.compiler.is_compiling() and count > MAX_INDEX:
        raise invalid(name, "below 2^31", count)


def check_slots(name: str, ids: Any, tokens: Tensor) -> torch.Size:
    """Return the shape of `ids`, which must hold k choices for each row of the matrix `tokens`."""
    shape = check_matrix(name, ids, INTEGER, "[T, k]", tokens)
    if shape[0] != tokens.shape[0]:
        raise invalid(name, f"of shape [{tokens.shape[0]}, k] to match the tokens", list(shape))
    check_count("the number of tokens times k", shape[0] * shape[1])
    return shape


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def check_out(out: Any, shape: Sequence[int], like: Tensor, *inputs: Tensor | None) -> None:
    """`out` must be fit to receive a result of `shape` in the dtype of `like`, which is also an input."""
    check_shape("out", out, None, shape, like)
    if out.dtype != like.dtype:
        raise invalid("out", str(like.dtype), out.dtype)
    if not out.is_contiguous():
        raise invalid("out", "contiguous", f"of strides {out.stride()}")
    if needs_gradient(out, like, *inputs):
        raise invalid("out", "None when a gradient is required", "a tensor")


def check_disjoint(out: Tensor, inputs: Sequence[Tensor | None]) -> None:
    begin = out.data_ptr()
    end = begin + out.nbytes
    for tensor in inputs:
        if tensor is not None and (first := tensor.data_ptr()) < end:
            last = first + (tensor.nbytes if tensor.is_contiguous() else _span(tensor))
            if last > begin and last > first > 0 and end > begin:  # Meta tensors are all at address 0.
                raise invalid("out", "apart from the inputs in memory", "overlapping one")


def _span(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize
