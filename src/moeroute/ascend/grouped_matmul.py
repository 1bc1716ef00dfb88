"""torch_npu's grouped matmul, for floating types."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moeroute.ascend.options import optional_int, refuse_unserved
from moeroute.ops.grouped import Grouping, as_offsets, grouped_matmul, grouped_outer
from moeroute.ops.linear import linear
from moeroute.ops.projection import autocast_dtype, cast, needs_cast
from moeroute.runtime.cache import prepared
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    Described,
    check_count,
    check_int,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import INVALID_ARGUMENT, MISSING_TENSOR, ArgumentError, invalid
from moeroute.runtime.metadata import Fixed, Maybe, Meta, Rows, Strided

Tensors = Sequence[Tensor]
_GroupList = Tensor | Sequence[int]
_CUTS_K = 2


class _Options(NamedTuple):
    has_sizes: bool
    autocast: torch.dtype | None
    output_dtype: torch.dtype | None


def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    *,
    bias: Tensors | None = None,
    scale: None = None,
    offset: None = None,
    antiquant_scale: None = None,
    antiquant_offset: None = None,
    per_token_scale: None = None,
    group_list: _GroupList | None = None,
    activation_input: None = None,
    activation_quant_scale: None = None,
    activation_quant_offset: None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: object = None,
    output_dtype: torch.dtype | None = None,
    x_dtype: None = None,
    weight_dtype: None = None,
    scale_dtype: None = None,
    per_token_scale_dtype: None = None,
) -> list[Tensor]:
    """`x[g] @ weight[g] + bias[g]` for each group g. `tuning_config` is ignored.

    Args:
        x: a tensor [..., K] for each group, or one [R, K] that `group_list` cuts.
        weight: one tensor [E, K, N], or a [K, N] for each group. `bias` is likewise one [E, N] or an [N] for each.
        group_list: each group's end, or its size if `group_list_type` is 1.
        split_item: 0 or 1 gives a tensor for each group; 2 or 3 one, in which rows past the last group are 0.
        group_type: 2 cuts K instead, so that [M, R] and [R, N] give one tensor [E, M, N].
    """
    refuse_unserved(
        scale=scale,
        offset=offset,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        per_token_scale=per_token_scale,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        scale_dtype=scale_dtype,
        per_token_scale_dtype=per_token_scale_dtype,
    )
    optional_int("act_type", act_type, 0, 0, 0)
    joins = optional_int("split_item", split_item, 0, 0, 3) >= 2
    has_sizes = optional_int("group_list_type", group_list_type, 0, 0, 1) == 1
    if (group_type := optional_int("group_type", group_type, -1, -1, _CUTS_K)) == 1:
        raise invalid("group_type", "None, -1, 0 or 2", group_type)
    _check_list("x", x)
    _check_list("weight", weight)
    biases = () if bias is None else _check_list("bias", bias, may_be_empty=True)
    for part in biases:
        check_tensor("bias", part, FLOATING)
    if biases and len(biases) != len(weight):
        raise invalid("bias", f"{len(weight)} tensors, as weight is", len(biases))
    options = _Options(has_sizes, autocast_dtype(x[0]), output_dtype)
    if group_type == _CUTS_K:
        return [_sum_each_group(options, x, weight, biases, group_list)]
    if len(x) != 1 or len(weight) != 1 or group_list is None or getattr(weight[0], "ndim", 3) != 3:
        return _multiply_each(options, x, weight, biases, group_list, joins)
    groups = group_list if isinstance(group_list, Tensor) else _as_tensor(group_list, has_sizes, x[0], 0)
    out = _prepare_stacked(options, x[0], weight[0], biases[0] if biases else None, groups)
    return [out] if joins else _cut(out, group_list, has_sizes)[:-1]


@prepared
def _prepare_stacked(
    options: _Options, x: Rows, weight: Strided, bias: Fixed | None, groups: Fixed
) -> Callable[[Tensor, Tensor, Maybe, Tensor], Tensor]:
    dtype, spec = _check_operands(options, x, weight, bias), Grouping(options.has_sizes)
    check_matrix("x", x, None, "[R, K] with a group_list")
    _check_depth(x, weight)
    check_shape("group_list", groups, INTEGER, (check_int("the number of groups", weight.shape[0], 0, MAX_EXPERTS),), x)
    multiply = None if needs_cast(dtype, x, bias) else grouped_matmul.prepare(spec, x, weight, bias, groups)

    def run(x: Tensor, weight: Tensor, bias: Maybe, groups: Tensor) -> Tensor:
        check_count("the number of rows", x.shape[0])
        if multiply is None:
            return grouped_matmul(spec, cast("x", x, dtype), weight, cast("bias", bias, dtype), groups)
        return multiply(x, weight, bias, groups)

    return run


def _multiply_each(
    options: _Options, x: Tensors, weights: Tensors, biases: Tensors, group_list: _GroupList | None, joins: bool
) -> list[Tensor]:
    tail = 0
    if len(weights) == 1 and getattr(weights[0], "ndim", 2) == 3:
        _check_operands(options, x[0], weights[0], biases[0] if biases else None)
        check_readable("weight", weights[0])
        for bias in biases:
            check_readable("bias", bias)
        weights, biases = weights[0].unbind(), biases[0].unbind() if biases else ()
    if group_list is not None:
        for part in x:
            check_tensor("x", part, FLOATING)
            check_readable("x", part)
        is_listed = isinstance(group_list, (list, tuple))
        shape = (len(group_list),) if is_listed else check_tensor("group_list", group_list, INTEGER, x[0])
        if shape != (len(weights),):
            raise invalid("group_list", f"of shape [{len(weights)}]", list(shape))
        if len(x) == 1:
            _check_ends(group_list, options.has_sizes, check_matrix("x", x[0], None, "[R, K] with a group_list")[0])
            *x, rest = _cut(x[0], group_list, options.has_sizes)
            tail = rest.shape[0]
        elif is_listed:
            sizes = [math.prod(part.shape[:-1]) for part in x]
            if list(group_list) != (sizes if options.has_sizes else list(itertools.accumulate(sizes))):
                raise invalid("group_list", f"None, or agree with the sizes of x, {sizes}", group_list)
    if len(x) != len(weights):
        raise invalid(
            "x", f"a tensor for each of the {len(weights)} groups, or one and a group_list", f"{len(x)} tensors"
        )
    products = [_prepare_pair(options, *operands) for operands in itertools.zip_longest(x, weights, biases)]
    for run, weight in zip(x, weights, strict=True):
        if run.device != x[0].device or (run.dtype is not x[0].dtype and options.autocast is None):
            raise invalid("x", f"{x[0].dtype} on {x[0].device} like the first of x", f"{run.dtype} on {run.device}")
        if joins and weight.shape[1] != weights[0].shape[1]:
            raise wrong_shape("weight", weight, ("K", weights[0].shape[1]), " for the results to be joined")
    if not joins:
        return products
    zeros = products[0].new_zeros(tail, weights[0].shape[1])
    return [torch.cat([*(rows if rows.ndim == 2 else rows[None].flatten(0, -2) for rows in products), zeros])]


@prepared
def _prepare_pair(
    options: _Options, x: Rows, weight: Strided, bias: Fixed | None
) -> Callable[[Tensor, Tensor, Maybe], Tensor]:
    check_matrix("weight", weight, FLOATING, "[K, N], or one tensor [E, K, N]")
    dtype = _check_operands(options, x, weight, bias)
    _check_depth(x, weight)
    is_plain = all(meta is None or (isinstance(meta, Meta) and meta.is_plain) for meta in (x, weight, bias))
    if (
        is_plain
        and x.ndim == 2
        and x.device.type == "cpu"
        and dtype is not torch.float64
        and not needs_cast(dtype, x, bias)
    ):
        multiply = grouped_matmul.prepare(Grouping(False), x, weight, bias, None)
        return lambda x, weight, bias: multiply(x, weight, bias, None)

    def run(x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
        check_readable("x", x)
        check_readable("weight", weight)
        return linear(x, weight.T, cast("bias", bias, dtype))

    return run


def _sum_each_group(options: _Options, x: Tensors, weight: Tensors, biases: Tensors, group_list: Any) -> Tensor:
    if biases:
        raise invalid("bias", "None with group_type 2", "given")
    if len(x) != 1 or len(weight) != 1:
        raise invalid("x and weight", "one tensor each with group_type 2", f"{len(x)} and {len(weight)}")
    check_matrix("x", x[0], FLOATING, "[M, R] with group_type 2")
    if isinstance(group_list, (list, tuple)):
        group_list = _as_tensor(group_list, options.has_sizes, x[0], 1)
    check_readable("x", x[0])
    return _prepare_outer(options, x[0].T, weight[0], group_list)


@prepared
def _prepare_outer(
    options: _Options, left: Rows, right: Rows, groups: Fixed
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    check_matrix("weight", right, FLOATING, "[R, N] with group_type 2")
    dtype = _check_operands(options, left, right, None)
    if len(shape := check_tensor("group_list", groups, INTEGER, left)) != 1:
        raise wrong_shape("group_list", groups, ("E",))
    check_int("the number of groups", shape[0], 0, MAX_EXPERTS)
    spec = Grouping(options.has_sizes)
    multiply = None if needs_cast(dtype, left, right) else grouped_outer.prepare(spec, left, right, groups)

    def run(left: Tensor, right: Tensor, groups: Tensor) -> Tensor:
        check_count("the number of rows", rows := left.shape[0])
        if right.shape[0] != rows:
            raise wrong_shape("weight", right, (rows, "N"), " to match x")
        if multiply is None:
            return grouped_outer(spec, cast("x", left, dtype), cast("weight", right, dtype), groups)
        return multiply(left, right, groups)

    return run


def _check_list(name: str, tensors: Any, may_be_empty: bool = False) -> Tensors:
    if not isinstance(tensors, (list, tuple)):
        code = MISSING_TENSOR if tensors is None else INVALID_ARGUMENT
        raise ArgumentError(f"{name} must be a list of tensors, but was {type(tensors).__name__}", code)
    if not tensors and not may_be_empty:
        raise invalid(name, "a list of one or more tensors", "empty")
    return tensors


def _check_operands(options: _Options, x: Described, weight: Described, bias: Described | None) -> torch.dtype:
    """Return the type of the product. A bias may have another, as Ascend's is float32 for bfloat16."""
    check_tensor("x", x, FLOATING)
    shape = check_tensor("weight", weight, FLOATING, x)
    if weight.dtype is not x.dtype and options.autocast is None:
        raise invalid("weight", f"{x.dtype} like x", weight.dtype)
    if bias is not None:
        check_shape("bias", bias, FLOATING, (*shape[:-2], shape[-1]), weight)
    dtype = options.autocast or x.dtype
    if options.output_dtype is not None and options.output_dtype is not dtype:
        raise invalid("output_dtype", f"None or that of the product, {dtype}", options.output_dtype)
    return dtype


def _check_depth(x: Described, weight: Described) -> None:
    if x.ndim == 0 or x.shape[-1] != weight.shape[-2]:
        raise wrong_shape("x", x, ("...", weight.shape[-2]), " to match the weight")


def _check_ends(group_list: _GroupList, has_sizes: bool, rows: int) -> None:
    """A tensor's values are not checked, as that would wait for its device."""
    end = 0
    for value in () if isinstance(group_list, Tensor) else group_list:
        base = end if has_sizes else 0
        end = base + check_int("each entry of group_list", value, end - base, rows - base)


def _as_tensor(group_list: Any, has_sizes: bool, x: Tensor, axis: int) -> Tensor:
    """A list that cuts that axis of `x`."""
    if not isinstance(group_list, (list, tuple)):
        raise invalid("group_list", "a list or a tensor", type(group_list).__name__)
    _check_ends(group_list, has_sizes, check_matrix("x", x, FLOATING, "[R, K] with a group_list")[axis])
    return torch.tensor(group_list, dtype=torch.int64, device=x.device)


def _cut(rows: Tensor, group_list: _GroupList, has_sizes: bool) -> list[Tensor]:
    """Each group's run, as `grouped_linear` has it, and then the rows past the last."""
    count = rows.shape[0]
    if isinstance(group_list, Tensor):  # Clamped as a tensor: a compiler would have to reason about E nested maxima.
        ends = as_offsets(group_list, has_sizes).clamp(0, count).cummax(0).values
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    else:
        sizes = list(group_list) if has_sizes else [end - start for start, end in itertools.pairwise([0, *group_list])]
    return list(rows.split_with_sizes([*sizes, count - sum(sizes)]))
