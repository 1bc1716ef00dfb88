"""Makes a PyTorch operator of a function that prepares a call on a back end.

A call is prepared for the shortest of three ways down:

    plain tensors                     straight to the back end's launch
    plain tensors, gradient required  through an autograd.Function
    tracing, tools, tensor subclasses through the registered operator, torch.ops.moeroute.<name>
"""

import functools
import inspect
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from moeroute.backends.protocol import Backend
from moeroute.backends.selection import load, name_for
from moeroute.ops.staging import staged, stand_in
from moeroute.runtime import private
from moeroute.runtime.cache import forced, prepared
from moeroute.runtime.checks import check_disjoint, check_readable, needs_gradient, refuse_onnx_export
from moeroute.runtime.errors import BackendUnavailable
from moeroute.runtime.loading import when_imported
from moeroute.runtime.metadata import operands_of

Spec = TypeVar("Spec", bound=tuple[Any, ...])
Metas = ParamSpec("Metas")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("moeroute", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_SCHEMA_TYPES: dict[Any, str] = {
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


class NoOptions(NamedTuple):
    """The spec of an operator that has none."""


NO_OPTIONS = NoOptions()


class Derivative(NamedTuple):
    """How to differentiate an operator.

    `save(ctx, tensors, outputs)` keeps what is needed. `ctx.spec`, `ctx.sizes` and `ctx.needs_input_grad`, which starts
    with the tensors, are there already. `backward(ctx, *grads)` returns the gradients of the leading tensors.
    """

    save: Callable[[Any, Sequence[Any], Any], None]
    backward: Callable[..., tuple[Tensor | None, ...]]


def save_inputs(ctx: Any, tensors: Sequence[Any], _: Any) -> None:
    ctx.save_for_backward(*tensors)


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    raise NotImplementedError("moeroute's backward kernels have no derivative of their own")


NO_DERIVATIVE = Derivative(lambda *_: None, refuse_second_derivative)


class Operator(Generic[Spec, Metas, Arguments, Result]):
    """Made from `define(backend, spec, *metas) -> run`, where `run(*tensors, *sizes)` allocates and launches.

    `spec` is a named tuple of the plain values that a launch is prepared for, and `sizes` names the integers that may
    differ on every call. A last tensor called `out` may receive the result. Nothing here validates an argument.
    """

    def __init__(
        self,
        name: str,
        define: Callable[Concatenate[Backend, Spec, Metas], Callable[Arguments, Result]],
        sizes: Sequence[str],
        derivative: Derivative,
        flops: Callable[..., int] | None,
    ) -> None:
        self._define: Callable[..., Callable[..., Any]] = define
        self._derivative, self._operands = derivative, operands_of(define)
        self._inputs = len(self._operands) - (self._operands[-1].name == "out")
        self._first_option = self._inputs + len(sizes)
        signature = inspect.signature(define)
        self._spec_type = [*signature.parameters.values()][1].annotation
        layouts = [operand.layout for operand in self._operands]
        self._call = prepared(self.prepare, layouts)
        self._call_dispatched = prepared(self._prepare_dispatched, layouts)
        self._register(name, sizes, typing.get_args(signature.return_annotation)[1], flops)

    def __call__(self, spec: Spec, /, *arguments: Arguments.args, **none: Arguments.kwargs) -> Result:
        return self._call(spec, *arguments, **none)

    def prepare(self, spec: Spec, /, *metas: Metas.args, **none: Metas.kwargs) -> Callable[Arguments, Result]:
        """For a `@prepared` function to call, so that one look-up serves both its checks and this.

        The back end is left until the first run, so that a call with wrong sizes does not wait for a compiler.
        """
        described: Sequence[Any] = metas
        run: Callable[..., Any]
        has_others = not is_dynamo_compiling() and not all(m is None or m.is_plain for m in described)
        if has_others or is_dynamo_compiling() or private.is_watched():
            run = functools.partial(self._check_and_dispatch if has_others else self._dispatch, spec)
            return run
        run = _deferred(functools.partial(self._launch, forced.backend, spec, described))
        if needs_gradient(*described):
            run = functools.partial(self._differentiate, (run, spec, _backend_for(forced.backend, spec, described)))
        return run

    def compile(self, spec: Spec, /, *metas: Metas.args, **none: Metas.kwargs) -> None:
        """Have the back end build now what the first run would."""
        described: Sequence[Any] = metas
        self._launch(forced.backend, spec, described)

    def _launch(self, chosen: str | None, spec: Any, metas: Sequence[Any]) -> Callable[..., Any]:
        def on(backend: str) -> Callable[..., Any]:
            return staged(functools.partial(self._define, load(backend), spec), self._operands, metas)

        try:
            run = on(name_for(metas[0].device, _backend_for(chosen, spec, metas)))
        except BackendUnavailable as cause:
            warnings.warn(f"moeroute is falling back on plain PyTorch, which is slower: {cause}", stacklevel=1)
            run = on("reference")
        inputs = self._inputs
        if len(metas) == inputs or metas[inputs] is None:
            return run

        def run_into_out(*arguments: Any) -> Any:
            check_disjoint(arguments[inputs], arguments[:inputs])
            increment_version(arguments[inputs])  # So that autograd notices if it had saved `out`.
            return run(*arguments)

        return run_into_out

    def _differentiate(self, call: tuple[Callable[..., Any], Any, str | None], *arguments: Any) -> Any:
        return self._apply_directly(*arguments, call)  # Last, so that `needs_input_grad` starts with the tensors.

    def _check_and_dispatch(self, spec: Any, *arguments: Any) -> Any:
        """The dispatcher copies a negative or conjugate view before any kernel of ours can see that it is freed."""
        for operand, tensor in zip(self._operands, arguments, strict=False):
            check_readable(operand.name, tensor)
        return self._dispatch(spec, *arguments)

    def _dispatch(self, spec: Any, *arguments: Any) -> Any:
        tensors, sizes = arguments[: self._inputs], arguments[len(self._operands) :]
        if private.may_have_tangents():
            _refuse_tangents(tensors)
        transformed = not is_dynamo_compiling() and private.is_transforming()
        values = (*tensors, *sizes, *_flatten(spec), forced.backend)
        out = None if len(self._operands) == self._inputs else arguments[self._inputs]
        if out is None:
            return self._apply_transformed(*values) if transformed else self._registered(*values)
        if transformed:  # vmap has no loop for an operator that writes.
            return out.copy_(self._apply_transformed(*values))
        self._registered_into(out, *values)
        return out

    def _prepare_dispatched(self, options: tuple[Any, ...], *metas: Any) -> Callable[..., Any]:
        return self._launch(options[-1], _unflatten(self._spec_type, iter(options)), metas)

    def _register(self, name: str, sizes: Sequence[str], result: Any, flops: Callable[..., int] | None) -> None:
        """The registered operator takes the tensors, the sizes, the spec's values and the back end's name."""
        inputs, first_option = self._inputs, self._first_option
        no_out = (None,) * (len(self._operands) - inputs)
        declared = [f"Tensor{'?' * operand.is_optional} {operand.name}" for operand in self._operands[:inputs]]
        declared += [f"SymInt {size}" for size in sizes]
        declared += [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in _fields(self._spec_type)]
        results = ", ".join(["Tensor"] * (len(typing.get_args(result)) or 1))
        parameters = f"{', '.join(declared)}, str? backend"
        _LIBRARY.define(f"{name}({parameters}) -> ({results})", tags=_TAGS)

        def spec_in(values: Sequence[Any]) -> Any:
            return _unflatten(self._spec_type, iter(values[first_option:]))

        def compute(*values: Any) -> Any:
            return self._call_dispatched(values[first_option:], *values[:inputs], *no_out, *values[inputs:first_option])

        def compute_into(out: Tensor, *values: Any) -> None:
            self._call_dispatched(values[first_option:], *values[:inputs], out, *values[inputs:first_option])

        def fake(*values: Any) -> Any:
            refuse_onnx_export()
            tensors = (*map(stand_in, self._operands, values[:inputs]), *no_out)
            return self._define(load("shapes"), spec_in(values), *tensors)(*tensors, *values[inputs:first_option])

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            tensors, ctx.sizes, ctx.spec = inputs[: self._inputs], inputs[self._inputs : first_option], spec_in(inputs)
            ctx.backend = _backend_for(inputs[-1], ctx.spec, tensors)
            self._derivative.save(ctx, tensors, output)

        def forward(ctx: Any, *values: Any) -> Any:
            *arguments, (launch, ctx.spec, ctx.backend) = values
            ctx.sizes = arguments[len(self._operands) :]
            output = launch(*arguments)
            self._derivative.save(ctx, arguments[:inputs], output)
            return output

        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            outer, forced.backend = forced.backend, ctx.backend
            try:
                leading = self._derivative.backward(ctx, *grads)
            finally:
                forced.backend = outer
            return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

        _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moeroute::{name}", fake, lib=_LIBRARY)
        torch.library.register_autograd(f"moeroute::{name}", backward, setup_context=setup_context, lib=_LIBRARY)
        for key, bare in private.BARE_AUTOGRAD_KEYS.items():
            kernel = _unless_bare(bare, inputs, compute, torch.library.get_kernel(f"moeroute::{name}", key).call_boxed)
            _LIBRARY.impl(name, kernel, key, with_keyset=True)
        if no_out:
            _LIBRARY.define(f"{name}_into(Tensor(a!) out, {parameters}) -> ()", tags=_TAGS)
            _LIBRARY.impl(f"{name}_into", compute_into, "CompositeExplicitAutograd")
            torch.library.register_fake(f"moeroute::{name}_into", lambda *_: refuse_onnx_export(), lib=_LIBRARY)
            self._registered_into = getattr(torch.ops.moeroute, f"{name}_into").default
        packet = getattr(torch.ops.moeroute, name)
        self._registered = registered = packet.default
        self._apply_directly = private.bare_apply(_function(name, forward=forward, backward=backward))
        self._apply_transformed = _function(
            name, forward=lambda *values: registered(*values), setup_context=setup_context, backward=backward
        ).apply
        if flops is not None:
            _count_flops(packet, lambda *values, **_: flops(spec_in(values), *values[:inputs]))


class _Decorator(NamedTuple):
    name: str
    sizes: Sequence[str]
    derivative: Derivative
    flops: Callable[..., int] | None

    def __call__(
        self, define: Callable[Concatenate[Backend, Spec, Metas], Callable[Arguments, Result]]
    ) -> Operator[Spec, Metas, Arguments, Result]:
        return Operator(self.name, define, self.sizes, self.derivative, self.flops)


def operator(
    name: str,
    sizes: Sequence[str] = (),
    derivative: Derivative = NO_DERIVATIVE,
    flops: Callable[..., int] | None = None,
) -> _Decorator:
    """Make an `Operator`. `flops` takes the spec and the tensors' shapes, for `FlopCounterMode`."""
    return _Decorator(name, sizes, derivative, flops)


def _deferred(prepare: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """What `prepare()` returns, made on the first call. A partial is the cheapest function that can be redirected."""

    def first_call(*arguments: Any) -> Any:
        proxy.__setstate__((prepare(), (), None, None))
        return proxy(*arguments)

    proxy: Any = functools.partial(first_call)
    return proxy


def _unless_bare(bare: Any, inputs: int, compute: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """An autograd kernel. The `usual` one passes a compiled graph's calls on to `compute`, at twice the cost."""

    def kernel(keys: Any, *values: Any) -> Any:
        return compute(*values) if keys == bare and not needs_gradient(*values[:inputs]) else usual(keys, *values)

    return kernel


def _count_flops(packet: Any, formula: Callable[..., int]) -> None:
    when_imported("torch.utils.flop_counter", lambda module: module.register_flop_formula(packet)(formula))


def _backend_for(chosen: str | None, spec: Any, tensors: Sequence[Any]) -> str | None:
    """`chosen`, unless anything is float64, which only the reference computes in."""
    dtypes = [*_flatten(spec), *(tensor.dtype for tensor in tensors if tensor is not None)]
    return "reference" if any(dtype is torch.float64 for dtype in dtypes) else chosen


def _refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("moeroute has no forward-mode derivatives")


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), {"generate_vmap_rule": True, **members})


def _fields(spec_type: Any) -> Iterator[tuple[str, Any]]:
    for field, kind in spec_type.__annotations__.items():
        yield from [(field, kind)] if kind in _SCHEMA_TYPES else ((f"{field}_{a}", b) for a, b in _fields(kind))


def _flatten(spec: Any) -> list[Any]:
    return [leaf for value in spec for leaf in (_flatten(value) if isinstance(value, tuple) else [value])]


def _unflatten(spec_type: Any, values: Iterator[Any]) -> Any:
    kinds = spec_type.__annotations__.values()
    return spec_type._make([next(values) if kind in _SCHEMA_TYPES else _unflatten(kind, values) for kind in kinds])
