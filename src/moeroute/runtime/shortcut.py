"""Shortcuts for calls that repeat, as a model's do in every layer of every step.

A small call spends a tenth of its time in a kernel. The rest is validating, dispatching and choosing the launch, and
all of that follows from the options and the tensors' metadata alone. So a `@shortcut` function is recorded once it has
been called a few times alike, and from then on such a call does only what was recorded, much like a CUDA graph:

    def repeat(logits, bias):
        if unchanged(logits):              # type, device, dtype, shape, strides, autograd state and active modes
            weights, ids = allocate(...), allocate(...)
            launch(1, 13, logits, 128, ..., weights, ids, ...)
            return Choice(weights, ids)

A back end takes part by reporting its allocations and launches to `recorder.steps`. A call that involves any other
tensor (a contiguous copy, a cast, a result of PyTorch's) gets no shortcut. Code that reads a tensor's contents, or
writes to a reported allocation, other than in a reported step must call `abandon_recording`.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad  # noqa: F401 (the wrappers use it)

from moeroute.backends import forced  # noqa: F401

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_KEYS = 1024
_MOST_SHORTCUTS_PER_KEY = 4
_FIRST_RECORDED_CALL = 4  # Recording costs about as much as this many calls.
_tables: list[dict[Any, "_Entry"]] = []


class Allocation(NamedTuple):
    tensor: Tensor
    allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
    """Takes a shape, strides and a dtype."""


class Step(NamedTuple):
    """A call that takes from each tensor among its arguments only the address and the span of bytes."""

    function: Callable[..., Any]
    arguments: Sequence[Any]


class Chore(Step):
    """A step that does none of the work. Chores alone mean that a back end has not reported it."""


class _Recorder(threading.local):
    steps: list[Allocation | Step] | None = None


recorder = _Recorder()


class _Entry:
    __slots__ = ("misses", "shortcuts")

    def __init__(self) -> None:
        self.misses = 0
        self.shortcuts: tuple[Callable[..., Any], ...] = ()


class _NotRepeatable(Exception):
    pass


def step(function: Callable[..., Any], *arguments: Any, kind: type[Step] = Step) -> None:
    """Call `function`, and have any shortcut that is being recorded do the same."""
    if (steps := recorder.steps) is not None:
        steps.append(kind(function, arguments))
    function(*arguments)


def abandon_recording() -> None:
    """For a call that does more than its steps show."""
    if not torch.compiler.is_dynamo_compiling():
        recorder.steps = None


def forget() -> None:
    for table in _tables:
        table.clear()


# Written out for each signature, because a loop over *args and **kwargs would double the cost of a small call.
_WRAPPER = """
def bind(function, table, miss, compiling, threads):
    def {name}({parameters}):
        if compiling() or recorder.steps is not None or forward_ad._current_level >= 0:
            return function({arguments})
        try:
            key = ({first}.shape, {first}.dtype, forced.name, threads(), {options})
            entry = table.get(key)
        except (AttributeError, TypeError):  # A bad argument or a symbolic size.
            key = entry = None
        if key is None:
            return function({arguments})
        if entry is not None:
            for repeat in entry.shortcuts:
                if (result := repeat({tensors})) is not None:
                    return result
        return miss(table, key, ({tensors},), function, {arguments})
    return {name}
"""


def shortcut(function: Function) -> Function:
    """Give shortcuts to a function that returns a tensor, or nested tuples of them."""
    signature = inspect.signature(function)
    tensors, options = [], []
    for name, parameter in signature.parameters.items():
        kind = parameter.annotation
        if kind is Tensor:
            tensors.append(name)
        elif kind == Tensor | None:
            tensors.append(name)
            options.append(f"{name} is None")
        elif set(getattr(kind, "__annotations__", {}).values()) == {Tensor}:  # A named tuple of tensors.
            tensors.append(f"*{name}")
            options += [f"type({name})", f"{name}._fields"]
        else:  # 1, 1.0 and True are one key, but not all are valid.
            options += [name, f"type({name})"] if kind in (int, int | None, float, bool) else [name]
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    source = _WRAPPER.format(
        name=function.__name__,
        parameters=str(inspect.Signature(bare))[1:-1],
        arguments=", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in bare),
        first=tensors[0],
        options=", ".join(options),
        tensors=", ".join(tensors),
    )
    _tables.append({})
    wrapper = _binder(source)(function, _tables[-1], _miss, torch.compiler.is_dynamo_compiling, torch.get_num_threads)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return cast(Function, functools.wraps(function)(wrapper))


@functools.cache
def _binder(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<moeroute shortcut>", "exec"), globals(), namespace)
    return namespace["bind"]


def _miss(
    table: dict[Any, _Entry], key: Any, tensors: Sequence[Any], function: Any, /, *arguments: Any, **options: Any
) -> Any:
    if (entry := table.get(key)) is None:
        if len(table) >= _MOST_KEYS:
            table.clear()
        entry = table[key] = _Entry()
    entry.misses = misses = entry.misses + 1
    if misses < _FIRST_RECORDED_CALL or misses & (misses - 1):  # Ever more seldom, if recording does not help.
        return function(*arguments, **options)
    steps: list[Allocation | Step] = []
    recorder.steps = steps
    try:
        result = function(*arguments, **options)
        repeatable = any(type(step) is Step for step in recorder.steps or ())
    finally:
        recorder.steps = None
    if repeatable:
        with contextlib.suppress(_NotRepeatable):
            entry.shortcuts = (_write_shortcut(tensors, steps, result), *entry.shortcuts)[:_MOST_SHORTCUTS_PER_KEY]
    return result


def _write_shortcut(tensors: Sequence[Any], steps: Sequence[Allocation | Step], result: Any) -> Callable[..., Any]:
    inputs = {f"input{i}": tensor for i, tensor in enumerate(tensors) if tensor is not None}
    learns = any(tensor.requires_grad for tensor in inputs.values())
    allocations = {f"output{i}": step for i, step in enumerate(steps) if isinstance(step, Allocation)}
    known = inputs | {name: allocation.tensor for name, allocation in allocations.items()}
    names = {tensor.data_ptr(): name for name, tensor in known.items()}
    if len(names) < len(known) or 0 in names:  # Tensors are told apart by address, which views share.
        raise _NotRepeatable
    constants: list[Any] = []

    def spell(value: Any) -> str:
        if not isinstance(value, Tensor):
            constants.append(value)
            return f"c{len(constants) - 1}"
        if (name := names.get(value.data_ptr())) is None:
            raise _NotRepeatable
        return name

    def spell_result(value: Any) -> str:
        if not isinstance(value, Tensor):
            items = "".join(f"{spell_result(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"{spell(tuple.__new__)}({spell(type(value))}, ({items}))"
        name = spell(value)
        if value is not known[name]:  # A view: allocate in its shape.
            if name in inputs or value.nbytes != known[name].nbytes or not value.is_contiguous():
                raise _NotRepeatable
            known[name] = value
        return name

    def spell_call(function: Any, arguments: Sequence[Any]) -> str:
        return f"{spell(function)}({', '.join(map(spell, arguments))})"

    returned = spell_result(result)
    lines = []
    for name, allocation in allocations.items():
        tensor = known[name]
        lines.append(
            f"{name} = {spell_call(allocation.allocate, (tuple(tensor.shape), tensor.stride(), tensor.dtype))}"
        )
    lines += [spell_call(*step) for step in steps if isinstance(step, Step)]
    guards = TensorGuards(*inputs.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    unchanged = f"{spell(guards.check)}({', '.join(inputs)})" + " and not torch.is_grad_enabled()" * learns
    source = f"""
def bind({", ".join(f"c{i}" for i in range(len(constants)))}):
    def repeat({", ".join(f"input{i}" for i in range(len(tensors)))}):
        if {unchanged}:
            {"; ".join(lines)}; return {returned}
    return repeat
"""
    return _binder(source)(*constants)
