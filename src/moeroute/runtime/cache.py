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
import math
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
_MOST_KINDS = 32


class _Forced(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None  # On torch 2.10, Dynamo would read a class's default and never this.


forced = _Forced()
"""What `use_backend` has chosen for this thread."""


class Prepared(Protocol[Arguments, Result]):
    def __call__(self, options: tuple[Any, ...], /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result: ...


_Kind = tuple[Callable[..., bool], Callable[..., Any]]
"""A test of the tensors that are present, and the `run` for those that pass."""
_Form = tuple[Any, Sequence[tuple[int, type]], Sequence[int], Sequence[int], Callable[..., Any], list[_Kind]]
"""What such calls share: the thread's state, the position and type of each number among the options, the positions of
0.0 and of the absent tensors, and a function that picks the others. Plain tuples are the quickest to unpack."""
_tables: list[dict[tuple[Any, ...], list[_Form]]] = []


_exact_types: set[type] = {type(None), torch.dtype}


def exact_key(named_tuple: type[Made]) -> type[Made]:
    """Let this be an option. Only validated values may be put in it, for the types of its fields are not compared."""
    _exact_types.add(named_tuple)
    return named_tuple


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
    table: dict[tuple[Any, ...], list[_Form]] = {}
    _tables.append(table)

    def call(options: tuple[Any, ...], /, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            return untyped(options, *arguments[:count])(*arguments)
        state = (forced.backend, is_grad_enabled(), has_listener())
        try:
            forms = table.get(options, ())
        except TypeError:  # A symbolic size, or a mistake that deserves its own message.
            forms = ()
        for its_state, numbers, zeros, absent, pick, kinds in forms:
            if its_state != state:
                continue
            fits, tensors = True, pick(arguments)
            for position, number_type in numbers:  # 1, 1.0 and True are equal, but not all are valid.
                if type(options[position]) is not number_type:
                    fits = False
            for position in zeros:
                if fits and _is_negative_zero(options[position]):
                    fits = False
            for position in absent:
                if arguments[position] is not None:
                    fits = False
            try:
                for tensor in tensors:  # A nested tensor would make the native test abort the process.
                    if tensor.is_nested is not False:
                        fits = False
            except AttributeError:  # None, or no tensor at all.
                continue
            if fits:
                for kind in kinds:
                    if kind[0](*tensors):
                        if kind is not kinds[0] and kind not in kinds[:2]:  # Two may take turns without moving.
                            _promote(kinds, kind)
                        return kind[1](*arguments)
        refuse_jit_trace()
        metas = [*map(describe, arguments, layouts)]
        run = untyped(options, *metas)
        if all(map(_is_exact_key, options)) and all(map(_can_be_guarded, arguments[:count])):
            if len(table) >= _MOST_KEYS:
                table.clear()
            _remember(table.setdefault(options, []), state, options, arguments, metas, run)
        return run(*arguments)

    return cast(Prepared[Arguments, Result], call)


def _is_exact_key(option: Any) -> bool:
    """Whether a call can tell it from all that equal it but mean something else. Not so for (0, 8) and (0.0, 8)."""
    if isinstance(option, Real):
        return not _is_negative_zero(option)
    return isinstance(option, str) or type(option) in _exact_types


def _is_negative_zero(number: Any) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def _can_be_guarded(tensor: Tensor | None) -> bool:
    """Comparing a traced tensor's sizes would make them constants of the trace."""
    if tensor is None:
        return True
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and all(type(n) is int for n in tensor.shape)


def _remember(
    forms: list[_Form],
    state: Any,
    options: Sequence[Any],
    arguments: Sequence[Any],
    metas: Sequence[Any],
    run: Callable[..., Any],
) -> None:
    numbers = tuple((position, type(option)) for position, option in enumerate(options) if isinstance(option, Real))
    zeros = tuple(at for at, kind in numbers if options[at] == 0 and not issubclass(kind, Integral))
    absent = tuple(position for position, meta in enumerate(metas) if meta is None)
    present = tuple(position for position, meta in enumerate(metas) if meta is not None)
    pick = operator.itemgetter(*present) if len(present) > 1 else operator.itemgetter(slice(1))
    form = next((form for form in forms if form[:4] == (state, numbers, zeros, absent)), None)
    if form is None:
        forms.insert(0, form := (state, numbers, zeros, absent, pick, []))
    sizes, strides = zip(*((known(meta.shape), known(meta.strides)) for meta in pick(metas)), strict=True)
    _promote(form[-1], (private.guard(pick(arguments), sizes, strides), run))


def _promote(kinds: list[_Kind], kind: _Kind) -> None:
    kinds[:] = [kind, *(other for other in kinds if other is not kind)][:_MOST_KINDS]


def maker(named_tuple: type[Made]) -> Callable[[Iterable[Any]], Made]:
    """`named_tuple._make`, in half the time."""
    return cast(Any, named_tuple)._make if is_dynamo_compiling() else functools.partial(tuple.__new__, named_tuple)
