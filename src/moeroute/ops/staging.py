"""Copying the operands that are not in the layout that back ends take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeroute.runtime.checks import INTEGER, check_storage
from moeroute.runtime.metadata import Layout, Meta, Operand, contiguous_strides, known

Conversion = Callable[[Tensor], Tensor]
_contiguous = Tensor.contiguous
_NARROW_INTEGERS = INTEGER.members - {torch.int32, torch.int64}


def staged(
    prepare: Callable[..., Callable[..., Any]], operands: Sequence[Operand], metas: Sequence[Meta | None]
) -> Callable[..., Any]:
    """`prepare(*metas)` for operands in any layout."""
    conformed, conversions = list(metas), []
    for position, (operand, meta) in enumerate(zip(operands, metas, strict=True)):
        if meta is not None and (change := conversion(meta, operand.layout)) is not None:
            conformed[position], convert = change
            conversions.append((position, operand.name, convert))
    run = prepare(*conformed)

    def convert_and_run(*arguments: Any) -> Any:
        for position, name, convert in conversions:
            tensor = arguments[position]
            if convert is not _contiguous or not tensor.is_contiguous():
                check_storage(name, tensor)
                arguments = (*arguments[:position], convert(tensor), *arguments[position + 1 :])
        return run(*arguments)

    return convert_and_run if conversions else run


def stand_in(operand: Operand, fake: Any) -> Any:
    """A tensor without data as `staged` would pass it on, for an operator that views or indexes with it."""
    if fake is None or operand.layout in (Layout.ROWS, Layout.STRIDED):
        return fake
    return fake.new_empty(fake.shape, dtype=torch.int64 if fake.dtype in _NARROW_INTEGERS else fake.dtype)


def conversion(meta: Meta, layout: Layout) -> tuple[Meta, Conversion] | None:
    """What an operand becomes and how, or None if it is sure to fit as it is."""
    sizes, strides = known(meta.shape), known(meta.strides)
    dense = meta.strides if None in sizes[1:] else contiguous_strides((1, *meta.shape[1:])[: meta.ndim])
    if layout is Layout.STRIDED or (layout is Layout.ROWS and meta.ndim == 2 and strides[1] == 1):
        return None
    if layout is Layout.ROWS and meta.ndim == 2 and strides[0] == 0:  # The gradient of a sum: one row serves for all.
        return meta._replace(strides=(0, 1)), lambda rows: rows[:1].contiguous().expand(rows.shape)
    if layout is not Layout.ROWS and meta.dtype in _NARROW_INTEGERS:
        widened = meta._replace(dtype=torch.int64, strides=dense)
        return widened, lambda ids: ids.to(torch.int64, memory_format=torch.contiguous_format)
    if None not in sizes[1:] and strides == dense:
        return None
    return meta._replace(strides=dense), _contiguous
