"""torch_npu's gated activations."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from moeroute.ascend.options import optional_flag, optional_int
from moeroute.backends.protocol import Activation
from moeroute.ops.activate import activate
from moeroute.ops.activation import ClampedSwiGLU, activation_spec, check_limit
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import FLOATING, INTEGER, check_number, check_readable, check_tensor, wrong_shape
from moeroute.runtime.errors import invalid
from moeroute.runtime.metadata import Flat, Maybe, Rows


def npu_swiglu(self: Tensor, dim: int | None = -1) -> Tensor:
    """silu(first half) * second half, along `dim`."""
    return _prepare_swiglu((dim,), self, None)


@prepared
def _prepare_swiglu(options: tuple[Any, ...], x: Rows) -> Callable[[Tensor, Maybe], Tensor]:
    return _along("self", options[0], activation_spec("silu"), x, None)


def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int | None = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool | None = True,
) -> Tensor:
    """`ClampedSwiGLU(limit, alpha, bias)` on `x` flattened to two axes at `dim`, which the result has halved.

    The gate is the even columns, or else the first half. With `group_index`, rows from its sum on are 0.
    """
    return _prepare_clipped((dim, limit, alpha, bias, interleaved), x, group_index)


@prepared
def _prepare_clipped(options: tuple[Any, ...], x: Rows, sizes: Flat | None) -> Callable[[Tensor, Maybe], Tensor]:
    dim, limit, alpha, shift, interleaved = options
    clamped = ClampedSwiGLU(check_limit("limit", limit), check_number("alpha", alpha), check_number("bias", shift))
    return _along("x", dim, activation_spec(clamped, True, optional_flag("interleaved", interleaved, True)), x, sizes)


def _along(
    name: str, dim: int | None, activation: Activation, x: Rows, sizes: Flat | None
) -> Callable[[Tensor, Maybe], Tensor]:
    if not (axes := len(check_tensor(name, x, FLOATING))):
        raise wrong_shape(name, x, ("...", "2I"))
    axis = optional_int("dim", dim, -1, -axes, axes - 1) % axes
    if sizes is not None and len(check_tensor("group_index", sizes, INTEGER, x)) != 1:
        raise wrong_shape("group_index", sizes, ("groups",))
    if axes == 2 and axis == 1 and x.shape[1] % 2 == 0:
        return activate.prepare(activation, x, sizes)

    def run(x: Tensor, sizes: Maybe) -> Tensor:
        shape = x.shape
        if shape[axis] % 2:
            raise invalid(name, f"of even size along axis {axis}", f"of shape {list(shape)}")
        check_readable(name, x)
        out = activate(activation, x.reshape(math.prod(shape[:axis]), math.prod(shape[axis:])), sizes)
        return out.view(*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])

    return run
