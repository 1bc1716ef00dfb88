"""An expert's linear map, as users give it and as the operators take it."""

from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from moeroute.backends.formats import FLOATING as NOT_PACKED
from moeroute.backends.formats import Format, matrix_shape
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.cache import exact_key
from moeroute.runtime.checks import (
    FLOATING,
    MAX_EXPERTS,
    check_int,
    check_number,
    check_readable,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Maybe, Meta


class LoRA(NamedTuple):
    """Adds `scale * b[e] @ a[e]` to expert e's weight, without forming it. `a` is [E, r, K] and `b` [E, N, r].

    They may have any floating type, and are rounded to the tokens' as they are read.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Projection(NamedTuple):
    """One linear map per expert: `weight` [E, N, K], with any strides or quantised, and `bias` [E, N]."""

    weight: Tensor
    bias: Tensor | None = None
    lora: LoRA | None = None


@exact_key
class ProjectionSpec(NamedTuple):
    format: Format = NOT_PACKED
    lora_scale: float = 1.0


PLAIN = ProjectionSpec()


def packed_spec(weight: QuantizedWeight) -> ProjectionSpec:
    format = weight.packing
    if is_dynamo_compiling():  # `dynamic=True` makes these symbolic, and torch 2.10 then reads none of its properties.
        format = format._replace(n=index(format.n), k=index(format.k), group_size=index(format.group_size))
    return ProjectionSpec(format)


def take_apart(name: str, projection: Any) -> tuple[ProjectionSpec, Any, Any, Any, Any]:
    """The spec, and the weight's memory, the bias and LoRA's two factors."""
    weight, bias, lora = projection if isinstance(projection, Projection) else (projection, None, None)
    spec = PLAIN
    if isinstance(weight, QuantizedWeight):
        spec, weight = packed_spec(weight), weight.packed
    if lora is None:
        return spec, weight, bias, None, None
    if not isinstance(lora, LoRA):
        raise invalid(f"{name}.lora", "a LoRA or None", type(lora).__name__)
    if lora.a is None:
        check_tensor(f"{name}.lora.a", lora.a, FLOATING)
    return ProjectionSpec(spec.format, check_number(f"{name}.lora.scale", lora.scale)), weight, bias, lora.a, lora.b


def check_projection(
    name: str, spec: ProjectionSpec, parts: tuple[Any, ...], rows: Meta, casts: bool, axes: int = 3
) -> tuple[int, ...]:
    """Return the weight's shape. Unless autocast `casts` them, a floating weight and a bias are of the rows' dtype."""
    (weight, bias, a, b), is_packed = parts, spec.format.is_packed
    if len(check_tensor(name, weight, None if is_packed else FLOATING, rows)) != axes:
        actual = [*weight.shape[:-2], *matrix_shape(spec.format, weight)] if is_packed else list(weight.shape)
        raise invalid(name, "of shape [E, N, K]" if axes == 3 else "of shape [N, K]", actual)
    experts, (n, k) = weight.shape[:-2], matrix_shape(spec.format, weight)
    if experts:
        check_int("the number of experts", experts[0], 0, MAX_EXPERTS)
    if bias is not None:
        check_shape(f"{name}.bias", bias, FLOATING, (*experts, n), rows)
    if a is not None:
        shape = check_tensor(f"{name}.lora.a", a, FLOATING, rows)
        if len(shape) != axes or (*shape[:-2], shape[-1]) != (*experts, k):
            raise wrong_shape(f"{name}.lora.a", a, (*experts, "r", k))
        check_shape(f"{name}.lora.b", b, FLOATING, (*experts, n, shape[-2]), rows)
    if not is_packed and not casts:
        for label, part in (name, weight), (f"{name}.bias", bias):
            if part is not None and part.dtype != rows.dtype:
                raise invalid(label, f"{rows.dtype} like the tokens", part.dtype)
    return (*experts, n, k)


def autocast_dtype(tokens: Tensor) -> torch.dtype | None:
    """The type in which autocast has a product work on `tokens`, or None where it does not apply."""
    if not isinstance(tokens, Tensor) or tokens.is_meta or tokens.dtype is torch.float64:
        return None
    device_type = "cpu" if tokens.is_cpu else tokens.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def needs_cast(dtype: torch.dtype, *tensors: Meta | None) -> bool:
    return any(tensor is not None and tensor.dtype != dtype for tensor in tensors)


def cast(name: str, tensor: Maybe, dtype: torch.dtype) -> Any:
    """For tokens and biases. Weights are rounded as they are read, so that idle experts cost nothing."""
    check_readable(name, tensor)
    return None if tensor is None else tensor.to(dtype)
