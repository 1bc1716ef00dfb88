"""Prepare a call once for each kind of arguments, and from then on only run it.

Checking types and options, dispatching and choosing kernels take several times as long as a small kernel does, and
they follow from metadata alone. A `@prepared` function does that part, and returns a function that does the rest:

    @prepared
    def _double(options: tuple[()], x: Rows) -> Callable[[Tensor], Tensor]:
        check_matrix("x", x, FLOATING, "[T, H]")
        ...
        return run

    _double((), x)

It is given each tensor's `Meta`, and so cannot keep a tensor, depend on T or do work that a later call would miss.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from moeroute.runtime import private
from moeroute.runtime.checks import refuse_jit_trace
from moeroute.runtime.metadata import Layout, describe, known, operands_of
from moeroute.runtime.private import has_listener

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)
Made = TypeVar("Made", bound=tuple[Any, ...])

_MOST_KEYS = 1024
_MOST_KINDS_PER_KEY = 32


class _Forced(threading.local):
    backend: str | None = None


forced = _Forced()
"""What `use_backend` has chosen for this thread."""


class Prepared(Protocol[Arguments, Result]):
    def __call__(self, options: tuple[Any, ...], /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result: ...


# A kind of call: the thread's state, the position and type of each number among the options, whether each tensor is
# absent, a function that picks the others, a test of those, and `run`. A plain tuple is quicker to unpack.
_Kind = tuple[
    Any,
    Sequence[tuple[int, type]],
    Sequence[tuple[int, bool]],
    Callable[..., Any],
    Callable[..., bool],
    Callable[..., Any],
]
_tables: list[dict[tuple[Any, ...], tuple[_Kind, ...]]] = []


def forget() -> None:
    for table in _tables:
        table.clear()


def prepared(
    prepare: Callable[..., Callable[Arguments, Result]], layouts: Sequence[Layout] | None = None
) -> Prepared[Arguments, Result]:
    """Turn `prepare(options, *metas) -> run` into `call(options, *tensors, *others)`, which ends in `run`.

    `layouts` are those of the tensors, and by default come from the annotations.
    """
    layouts = [operand.layout for operand in operands_of(prepare)] if layouts is None else layouts
    count, untyped = len(layouts), cast(Callable[..., Callable[..., Any]], prepare)
    table: dict[tuple[Any, ...], tuple[_Kind, ...]] = {}
    _tables.append(table)

    def call(options: tuple[Any, ...], /, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            return untyped(options, *arguments[:count])(*arguments)
        state = (forced.backend, is_grad_enabled(), has_listener())
        try:
            kinds = table.get(options, ())
        except TypeError:  # A symbolic size, or a mistake that deserves its own message.
            kinds = ()
        for its_state, numbers, tensors, present, matches, run in kinds:
            if its_state != state:
                continue
            for position, number_type in numbers:  # 1, 1.0 and True are equal, but not all are valid.
                if type(options[position]) is not number_type:
                    break
            else:
                for position, is_absent in tensors:  # A nested tensor would make the native test abort the process.
                    value = arguments[position]
                    if not (value is None if is_absent else getattr(value, "is_nested", None) is False):
                        break
                else:
                    if matches(*present(arguments)):
                        return run(*arguments)
        refuse_jit_trace()
        metas = [*map(describe, arguments, layouts)]
        run = untyped(options, *metas)
        if all(map(_is_exact_key, options)) and all(map(_can_be_guarded, arguments[:count])):
            if len(table) >= _MOST_KEYS:
                table.clear()
            table[options] = (_kind_of(state, options, arguments, metas, run), *kinds[: _MOST_KINDS_PER_KEY - 1])
        return run(*arguments)

    return cast(Prepared[Arguments, Result], call)


def _is_exact_key(option: Any) -> bool:
    """Whether all values of this type that equal it mean the same. Not so for (0, 8) and (0.0, 8), or 0.0 and -0.0."""
    if isinstance(option, Real):
        return isinstance(option, Integral) or option != 0
    return option is None or isinstance(option, str | torch.dtype)


def _can_be_guarded(tensor: Tensor | None) -> bool:
    """Comparing a traced tensor's sizes would make them constants of the trace."""
    if tensor is None:
        return True
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and all(type(n) is int for n in tensor.shape)


def _kind_of(
    state: Any, options: Sequence[Any], arguments: Sequence[Any], metas: Sequence[Any], run: Callable[..., Any]
) -> _Kind:
    numbers = tuple((position, type(option)) for position, option in enumerate(options) if isinstance(option, Real))
    tensors = tuple((position, meta is None) for position, meta in enumerate(metas))
    positions = [position for position, meta in enumerate(metas) if meta is not None]
    present = operator.itemgetter(*positions) if len(positions) > 1 else operator.itemgetter(slice(1))
    sizes, strides = zip(*((known(meta.shape), known(meta.strides)) for meta in present(metas)), strict=True)
    return state, numbers, tensors, present, private.guard(present(arguments), sizes, strides), run


def maker(named_tuple: type[Made]) -> Callable[[Iterable[Any]], Made]:
    """`named_tuple._make`, in half the time."""
    return cast(Any, named_tuple)._make if is_dynamo_compiling() else functools.partial(tuple.__new__, named_tuple)
