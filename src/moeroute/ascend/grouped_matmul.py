"""torch_npu's grouped matmul, for floating types."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.ascend.options import optional_int, refuse_unserved
from moeroute.ops.dispatch import NO_OPTIONS
from moeroute.ops.linear import grouped_linear, linear
from moeroute.ops.outer import grouped_outer
from moeroute.ops.projection import Projection, autocast_dtype, cast
from moeroute.runtime.checks import (
    FLOATING,
    INTEGER,
    MAX_EXPERTS,
    check_count,
    check_int,
    check_matrix,
    check_readable,
    check_shape,
    check_tensor,
    wrong_shape,
)
from moeroute.runtime.errors import invalid

Tensors = Sequence[Tensor]
_Ends = Tensor | list[int]
"""Of each group: int32 on the tensors' device, or already checked."""
_CUTS_K = 2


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
    group_list: Tensor | Sequence[int] | None = None,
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
    first = _check_list("x", x, None)
    _check_list("weight", weight, first)
    if bias is not None and not (isinstance(bias, (list, tuple)) and not bias):
        _check_list("bias", bias, first, may_differ=True)
    dtype = autocast_dtype(first) or first.dtype
    if output_dtype is not None and output_dtype != dtype:
        raise invalid("output_dtype", f"None or that of the product, {dtype}", output_dtype)
    if group_type == _CUTS_K:
        return [_sum_each_group(x, weight, bias, group_list, has_sizes, dtype)]

    biases = [part if part.dtype is first.dtype else cast("bias", part, dtype) for part in bias or ()]
    groups = _check_weights(weight, biases)
    if group_list is None or len(x) > 1:
        if len(x) != groups:
            raise invalid(
                "x", f"a tensor for each of the {groups} groups, or one and a group_list", f"{len(x)} tensors"
            )
        if group_list is not None:
            _check_agrees(group_list, has_sizes, x)
        return _multiply_each(x, weight, biases, 0 if joins else None)
    rows, _ = check_matrix("x", first, None, "[R, K] with a group_list")
    ends = _check_group_list(group_list, has_sizes, groups, rows, first)
    if weight[0].ndim == 2:
        *runs, tail = _cut(first, ends)
        return _multiply_each(runs, weight, biases, tail.shape[0] if joins else None)
    _check_depth(first, weight[0])
    out = grouped_linear(first, Projection(weight[0].mT, biases[0] if biases else None), _as_offsets(ends, first))
    return [out] if joins else _cut(out, ends)[:-1]


def _check_list(name: str, tensors: Any, like: Tensor | None, may_differ: bool = False) -> Tensor:
    """Return the first. All are floating, and of the type of `like` or that one unless they `may_differ`."""
    if not isinstance(tensors, (list, tuple)) or not tensors:
        if tensors is None:
            check_tensor(name, tensors, FLOATING)
        raise invalid(
            name,
            "a list of one or more tensors",
            "empty" if isinstance(tensors, (list, tuple)) else type(tensors).__name__,
        )
    like = tensors[0] if like is None else like
    for tensor in tensors:
        check_tensor(name, tensor, FLOATING, like)
        if tensor.dtype is not like.dtype and not may_differ and autocast_dtype(like) is None:
            raise invalid(name, f"{like.dtype} like the first of x", tensor.dtype)
    return tensors[0]


def _check_weights(weights: Tensors, biases: Tensors) -> int:
    """Return the number of groups."""
    is_stacked = len(weights) == 1 and weights[0].ndim == 3
    if not is_stacked:
        for weight in weights:
            check_matrix("weight", weight, None, "[K, N], or one tensor [E, K, N]")
    if biases:
        if len(biases) != len(weights):
            raise invalid("bias", f"{len(weights)} tensors, as weight is", len(biases))
        for bias, weight in zip(biases, weights, strict=True):
            check_shape("bias", bias, None, (*weight.shape[:-2], weight.shape[-1]), weight)
    return weights[0].shape[0] if is_stacked else len(weights)


def _check_depth(x: Tensor, weight: Tensor) -> None:
    if x.ndim == 0 or x.shape[-1] != weight.shape[-2]:
        raise wrong_shape("x", x, ("...", weight.shape[-2]), " to match the weight")


def _check_group_list(group_list: Any, has_sizes: bool, groups: int | None, rows: int, like: Tensor) -> _Ends:
    """A tensor's values are not read, as that would wait for its device."""
    if not isinstance(group_list, (list, tuple)) and len(check_tensor("group_list", group_list, INTEGER, like)) != 1:
        raise wrong_shape("group_list", group_list, ("E",))
    count = check_int("the number of groups", len(group_list), 0, MAX_EXPERTS)
    if groups is not None and count != groups:
        raise invalid("group_list", f"as long as the {groups} groups of weight", f"of length {count}")
    check_count("the number of rows", rows)
    if isinstance(group_list, Tensor):
        check_readable("group_list", group_list)
        return group_list.cumsum(0, dtype=torch.int32) if has_sizes else group_list.int()
    ends, end = [], 0
    for value in group_list:
        base = end if has_sizes else 0
        end = base + check_int("each entry of group_list", value, end - base, rows - base)
        ends.append(end)
    return ends


def _check_agrees(group_list: Any, has_sizes: bool, x: Tensors) -> None:
    """Where `x` is cut already, `group_list` can only say so again."""
    expected = list(itertools.accumulate(math.prod(part.shape[:-1]) for part in x))
    ends = _check_group_list(group_list, has_sizes, len(x), expected[-1], x[0])
    if isinstance(ends, list) and ends != expected:
        raise invalid("group_list", f"None, or end the groups where x does, at {expected}", group_list)


def _as_offsets(ends: _Ends, like: Tensor) -> Tensor:
    return ends if isinstance(ends, Tensor) else torch.tensor(ends, dtype=torch.int32, device=like.device)


def _cut(rows: Tensor, ends: _Ends) -> list[Tensor]:
    """Each group's run, as `grouped_linear` has it, and then the rows past the last."""
    count, bounds = rows.shape[0], [0]
    for end in ends.tolist() if isinstance(ends, Tensor) else ends:
        bounds.append(max(bounds[-1], min(end, count)))
    return list(rows.split_with_sizes([end - start for start, end in itertools.pairwise([*bounds, count])]))


def _multiply_each(runs: Tensors, weights: Tensors, biases: Tensors, tail: int | None) -> list[Tensor]:
    """With a `tail`, the products are joined, and followed by that many rows of zeros."""
    if weights[0].ndim == 3:
        weights, biases = weights[0].unbind(), biases[0].unbind() if biases else ()
    for run, weight in zip(runs, weights, strict=True):
        _check_depth(run, weight)
        if tail is not None and weight.shape[1] != weights[0].shape[1]:
            raise wrong_shape("weight", weight, ("K", weights[0].shape[1]), " for the results to be joined")
        check_readable("x", run)
        check_readable("weight", weight)
    products = [linear(run, weight.T, bias) for run, weight, bias in itertools.zip_longest(runs, weights, biases)]
    if tail is None:
        return products
    zeros = products[0].new_zeros(tail, weights[0].shape[1])
    return [torch.cat([*(rows if rows.ndim == 2 else rows[None].flatten(0, -2) for rows in products), zeros])]


def _sum_each_group(
    x: Tensors, weight: Tensors, bias: Tensors | None, group_list: Any, has_sizes: bool, dtype: torch.dtype
) -> Tensor:
    if bias:
        raise invalid("bias", "None with group_type 2", "given")
    for name, tensors, axes in ("x", x, "[M, R]"), ("weight", weight, "[R, N]"):
        if len(tensors) != 1:
            raise invalid(name, "one tensor with group_type 2", f"{len(tensors)} tensors")
        check_matrix(name, tensors[0], None, f"{axes} with group_type 2")
    _check_depth(x[0], weight[0])
    offsets = _as_offsets(_check_group_list(group_list, has_sizes, None, x[0].shape[1], x[0]), x[0])
    left, right = x[0].T, weight[0]
    if left.dtype is not dtype or right.dtype is not dtype:
        left, right = cast("x", left, dtype), cast("weight", right, dtype)
    return grouped_outer(NO_OPTIONS, left, right, offsets)
