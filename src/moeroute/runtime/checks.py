"""Argument checks that the public functions share. They read metadata only, so none waits for a device."""

import numbers
import operator
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moeroute.runtime.errors import MISSING_TENSOR, ArgumentError, invalid
from moeroute.runtime.metadata import Meta
from moeroute.runtime.private import has_memory

Described = Tensor | Meta

MAX_EXPERTS = 65_536
MAX_INDEX = 2**31 - 1
SLOTS = "the number of tokens times k"
TRACE_WITH = "use torch.compile or torch.export"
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


def dtype_of(tensor: Described) -> Dtypes:
    return Dtypes(frozenset({tensor.dtype}), str(tensor.dtype))


def check_tensor(name: str, value: Any, dtypes: Dtypes | None, like: Described | None = None) -> tuple[int, ...]:
    """Return the shape of `value`, which must be a dense tensor of one of `dtypes` on the device of `like`."""
    if not isinstance(value, (Tensor, Meta)):
        if value is None:
            raise ArgumentError(f"{name} must be a tensor, but was None", MISSING_TENSOR)
        if isinstance(value, torch.fx.Proxy):
            raise ArgumentError(f"torch.fx.symbolic_trace cannot follow moeroute's operators: {TRACE_WITH}")
        raise invalid(name, "a tensor", type(value).__name__)
    if dtypes is not None and value.dtype not in dtypes.members:
        raise invalid(name, dtypes.description, value.dtype)
    if like is not None and value.device != like.device:
        raise invalid(name, f"on {like.device} like the other tensors", f"on {value.device}")
    if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_nested):
        raise invalid(name, "a dense tensor", "a nested one" if value.is_nested else value.layout)
    return value.shape


def wrong_shape(name: str, value: Described, shape: Sequence[object], reason: str = "") -> ArgumentError:
    return invalid(name, f"of shape [{', '.join(map(str, shape))}]{reason}", list(value.shape))


def check_shape(name: str, value: Any, dtypes: Dtypes | None, shape: Sequence[int], like: Described) -> None:
    if check_tensor(name, value, dtypes, like) != shape:
        raise wrong_shape(name, value, shape)


def check_matrix(
    name: str, value: Any, dtypes: Dtypes | None, axes: str, like: Described | None = None
) -> tuple[int, ...]:
    shape = check_tensor(name, value, dtypes, like)
    if len(shape) != 2:
        raise invalid(name, f"of shape {axes}", list(shape))
    return shape


def check_logits(name: str, logits: Any) -> int:
    """Return E."""
    shape = check_tensor(name, logits, FLOATING)
    if not len(shape):
        raise invalid(name, "of shape [..., E]", [])
    return check_int("the number of experts", shape[-1], 1, MAX_EXPERTS)


def check_int(name: str, value: Any, low: int, high: int = MAX_INDEX) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            refuse_jit_trace()  # Its sizes are tensors.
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
    # A traced size is let through: a comparison here would put a bound on the user's dynamic axis.
    if not is_dynamo_compiling() and type(count) is int and count > MAX_INDEX:
        raise invalid(name, "below 2^31", count)


def check_counts(slots: int, rows: int) -> None:
    if not is_dynamo_compiling() and type(slots) is type(rows) is int and slots | rows > MAX_INDEX:
        check_count(SLOTS, slots)
        check_count("the number of rows", rows)


def count_tokens(name: str, ids: Tensor, tokens: Tensor) -> int:
    """Return T, given that `ids` must hold the choices of each row of the matrix `tokens`."""
    count = tokens.shape[0]
    if ids.shape[0] != count:
        raise wrong_shape(name, ids, (count, "k"), " to match the tokens")
    check_count(SLOTS, ids.numel())
    return count


def needs_gradient(*tensors: Described | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def check_out(out: Any, like: Described, *inputs: Described | None) -> None:
    """`out` must be of a kind to receive a result in the dtype of `like`, which is also an input."""
    check_tensor("out", out, dtype_of(like), like)
    if needs_gradient(out, like, *inputs):
        raise invalid("out", "None when a gradient is required", "a tensor")


def check_out_shape(out: Tensor, shape: tuple[int, int]) -> None:
    if out.shape != shape:
        raise wrong_shape("out", out, shape)
    if not out.is_contiguous():
        raise invalid("out", "contiguous", f"of strides {out.stride()}")


def check_disjoint(out: Tensor, inputs: Sequence[Tensor | None]) -> None:
    begin = out.data_ptr()
    end = begin + out.nbytes
    for tensor in inputs:
        if tensor is not None and (first := tensor.data_ptr()) < end:
            last = first + _span(tensor)
            if last > begin and last > first > 0 and end > begin > 0:  # Meta tensors are all at address 0.
                raise invalid("out", "apart from the inputs in memory", "overlapping one")


def check_storage(name: str, tensor: Tensor) -> None:
    """FSDP and offloading free a tensor's memory and leave its shape. PyTorch's own kernels would crash on it."""
    held = tensor.untyped_storage().nbytes()
    if tensor.numel() and held < (needed := tensor.storage_offset() * tensor.itemsize + _span(tensor)):
        raise invalid(name, f"backed by {needed} bytes of memory", f"freed: its storage has {held}")


def check_readable(name: str, tensor: Tensor | None) -> None:
    """`check_storage` for above the operators, where a tensor may be traced, or a wrapper with no storage."""
    if tensor is not None and not is_dynamo_compiling() and has_memory(tensor):
        check_storage(name, tensor)


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise ArgumentError(f"torch.jit.trace cannot record moeroute's operators: {TRACE_WITH}")


def refuse_onnx_export() -> None:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise ArgumentError(
            "moeroute's operators have no ONNX form: deploy through torch.export, "
            "or call moeroute.hf.unpatch before exporting a transformers model"
        )
