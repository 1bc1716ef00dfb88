"""Turns a function over a back end into a PyTorch operator that costs as little as each call allows.

A call takes the shortest of three ways down:

    plain tensors                     straight to the back end
    plain tensors, gradient required  through an autograd.Function
    tracing, modes, tensor subclasses through the registered operator, torch.ops.moeroute.<name>
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from moeroute.backends import forced, load, name_for, select
from moeroute.runtime.checks import check_disjoint
from moeroute.runtime.shortcut import Chore, abandon_recording, shortcut, step

_LIBRARY = torch.library.Library("moeroute", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


class NoOptions(typing.NamedTuple):
    """The spec of an operator that has none."""


NO_OPTIONS = NoOptions()


class Derivative(typing.NamedTuple):
    """How to differentiate an operator.

    `save(ctx, spec, tensors, outputs)` keeps what is needed; `ctx.spec` and `ctx.needs_input_grad`, which starts with
    the tensors, are there already. `backward(ctx, *grads)` returns the gradients of the leading tensors.
    """

    save: Callable[..., None]
    backward: Callable[..., tuple[Tensor | None, ...]]


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    raise NotImplementedError("moeroute's backward kernels have no derivative of their own")


NO_DERIVATIVE = Derivative(lambda *_: None, _refuse_second_derivative)


def operator(name: str, derivative: Derivative = NO_DERIVATIVE) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate `run(backend, spec, *tensors)` to get `call(spec, *tensors, out=None)`.

    `spec` is a named tuple of plain values, and the schema comes from the annotations. `run` allocates with
    `backend.empty` and reads only shapes, which makes it the fake implementation too. Where `run` has a keyword `out`,
    `call` passes it on.
    """

    def decorate(run: Callable[..., Any]) -> Callable[..., Any]:
        # A public function's own shortcut cannot serve autograd or the dispatcher. This one is built on first use.
        quick = functools.cache(lambda: shortcut(run))
        registered, direct_apply, transformed_apply = _register(name, run, quick, derivative)

        def through_dispatcher(spec: Any, tensors: Sequence[Any], out: Tensor | None) -> Any:
            abandon_recording()
            if forward_ad._current_level >= 0:
                _refuse_tangents(tensors)
            transformed = not is_dynamo_compiling() and _are_functorch_transforms_active()
            result = (transformed_apply if transformed else registered)(*tensors, *_flatten(spec), forced.name)
            return result if out is None else out.copy_(result)

        def call(spec: Any, *tensors: Any, out: Tensor | None = None) -> Any:
            if (
                is_dynamo_compiling()
                or _len_torch_dispatch_stack()
                or _are_functorch_transforms_active()
                or _is_tracing()
                or forward_ad._current_level >= 0
            ):
                return through_dispatcher(spec, tensors, out)
            differentiable = False
            for tensor in (*tensors, out):
                if tensor is not None:
                    if not is_plain(tensor):
                        return through_dispatcher(spec, tensors, out)
                    differentiable = differentiable or tensor.requires_grad
            backend = select(forced.name, tensors)
            if differentiable and is_grad_enabled():
                abandon_recording()
                return direct_apply(*tensors, spec, backend)
            if out is None:
                return quick()(backend, spec, *tensors)
            step(_claim, out, *tensors, kind=Chore)
            return run(backend, spec, *tensors, out=out)

        return call

    return decorate


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are simply what its memory holds."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    return _has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj())


def _claim(out: Tensor, *inputs: Tensor | None) -> None:
    check_disjoint(out, inputs)
    torch._C._increment_version((out,))  # So that autograd notices if it had saved `out`.


def _refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("moeroute has no forward-mode derivatives")


def _register(
    name: str, run: Callable[..., Any], quick: Callable[[], Callable[..., Any]], derivative: Derivative
) -> tuple[Any, Any, Any]:
    """The registered operator, and the `apply` of two autograd.Functions: a cheap one, and one for torch.func."""
    signature = inspect.signature(run)
    _, spec_parameter, *parameters = (p for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY)
    spec_type, tensor_count = spec_parameter.annotation, len(parameters)
    arguments = [(p.name, p.annotation) for p in parameters] + list(_fields(spec_type))
    results = ", ".join(["Tensor"] * (len(typing.get_args(signature.return_annotation)) or 1))
    declared = ", ".join(f"{_SCHEMA_TYPES[kind]} {argument}" for argument, kind in arguments)
    _LIBRARY.define(f"{name}({declared}, str? backend) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))

    def split(values: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        return _unflatten(spec_type, iter(values[tensor_count:])), values[:tensor_count]

    def compute(*values: Any) -> Any:
        spec, tensors = split(values)
        return quick()(select(values[-1], tensors), spec, *tensors)

    def fake(*values: Any) -> Any:
        spec, tensors = split(values)
        return run(load("shapes"), spec, *tensors)

    def save(ctx: Any, spec: Any, tensors: Sequence[Any], backend_name: str | None, output: Any) -> None:
        ctx.spec, ctx.backend_name = spec, name_for(backend_name, tensors)
        derivative.save(ctx, spec, tensors, output)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        outer, forced.name = forced.name, ctx.backend_name
        try:
            leading = derivative.backward(ctx, *grads)
        finally:
            forced.name = outer
        return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

    def forward(ctx: Any, *values: Any) -> Any:
        *tensors, spec, backend = values
        output = quick()(backend, spec, *tensors)
        save(ctx, spec, tensors, forced.name, output)
        return output

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, *split(inputs), inputs[-1], output)

    qualified = f"moeroute::{name}"
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_LIBRARY)
    registered = getattr(torch.ops.moeroute, name).default
    direct = _function(name, forward=forward, backward=backward)
    transformed = _function(
        name, forward=lambda *values: registered(*values), setup_context=setup_context, backward=backward
    )
    # Function.apply only adds the handling of torch.func.
    return registered, super(torch.autograd.Function, direct).apply, transformed.apply


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), {"generate_vmap_rule": True, **members})


def _fields(spec_type: Any) -> Iterator[tuple[str, Any]]:
    for field, kind in spec_type.__annotations__.items():
        yield from [(field, kind)] if kind in _SCHEMA_TYPES else _fields(kind)


def _flatten(spec: Any) -> list[Any]:
    return [leaf for value in spec for leaf in (_flatten(value) if isinstance(value, tuple) else [value])]


def _unflatten(spec_type: Any, values: Iterator[Any]) -> Any:
    kinds = spec_type.__annotations__.values()
    return spec_type._make([next(values) if kind in _SCHEMA_TYPES else _unflatten(kind, values) for kind in kinds])
