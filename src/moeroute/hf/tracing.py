"""Runs a module on tensors without data, to write down what it computes as nested tuples, called terms.

    F.linear(x, self.weight).sigmoid()   ->   ("sigmoid", ("mm", TOKENS, ("t", ("state", "weight"))))

A term is an ATen operator's name and its arguments. Copies and casts between floating types leave no mark.
"""

import copy
import functools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moeroute.runtime import private
from moeroute.runtime.checks import FLOATING

Result = TypeVar("Result")
Term = Any
TOKENS = ("tokens",)
ARGUMENT = ("argument",)
_UNKNOWN = ("unknown",)
_RESHAPES = ("view", "unsqueeze")

CASES = ((1, torch.bfloat16, False), (1_000_003, torch.float32, True))
"""Tokens, dtype and `training`. A forward pass that branches on any of them gives two different traces."""


class Unrecognised(Exception):
    """The module cannot be shown to compute what we would in its place. The message says why."""


def found_once(find: Callable[..., Result]) -> Callable[..., Result]:
    """For an experiment whose result a forward pass needs. It is cached, and a constant to torch.compile.

    It runs on a new thread, out of reach of the caller's modes, transforms and saved-tensor hooks.
    """

    @functools.lru_cache(1024)
    def cached(*arguments: Any) -> Result:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(find, *arguments).result()

    @torch.compiler.assume_constant_result
    def constant(*arguments: Any) -> Result:
        return cached(*arguments)

    return constant


def trace(
    module: nn.Module,
    shape: Sequence[int],
    dtype: torch.dtype,
    training: bool,
    argument: tuple[int, torch.dtype] | None = None,
    stubs: Mapping[str, Any] | None = None,
) -> list[tuple[Term, torch.dtype]]:
    """The term and dtype of each result, for tokens of `shape` and perhaps one more argument: a vector of
    that size and type.

    `stubs` take the place of attributes, such as the layers that the module calls.
    """
    stand_in = copy.copy(module)
    containers = {name: value for name, value in vars(module).items() if isinstance(value, list | dict | set)}
    vars(stand_in).update({name: copy.copy(value) for name, value in containers.items()}, training=training)
    vars(stand_in).update(stubs or {})
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    recorder = _Recorder()
    try:
        without_data, recording = private.fake_tensor_mode(), private.operator_listener(recorder.record)
    except NotImplementedError as error:
        raise Unrecognised(str(error)) from error
    with torch.inference_mode(False), torch.enable_grad(), without_data:

        def source(term: Term, shape: Sequence[int], dtype: torch.dtype, is_parameter: bool = False) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if device.type == "meta" else device)
            tensor = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            recorder.terms[tensor] = term
            recorder.sources.append(tensor)
            return tensor

        for name, real in _own_state(module).items():
            fake = source(("state", name), real.shape, _as(dtype, real), isinstance(real, nn.Parameter))
            setattr(stand_in, name, fake)
        arguments = [source(TOKENS, shape, dtype)]
        if argument is not None:
            arguments.append(source(ARGUMENT, argument[:1], argument[1]))
        before = _attributes(stand_in)
        try:
            with recording, torch.autocast(arguments[0].device.type, enabled=False):
                results = type(stand_in).forward(stand_in, *arguments)
        except Unrecognised:
            raise
        except Exception as error:  # The forward is anyone's code.
            raise Unrecognised(_why_untraceable(error)) from error
    after = _attributes(stand_in)
    changed = after.keys() != before.keys() or any(after[name] is not value for name, value in before.items())
    if changed or any(len(vars(stand_in)[name]) != len(original) for name, original in containers.items()):
        raise Unrecognised("it changes its own state")
    results = results if type(results) is tuple else (results,)
    if not all(isinstance(result, Tensor) for result in results):
        raise Unrecognised("it does not return just tensors")
    return [(recorder.term(result), result.dtype) for result in results]


def _why_untraceable(error: Exception) -> str:
    kind, message = type(error).__name__, textwrap.shorten(str(error), 100)
    if "DataDependent" in kind or "DynamicOutputShape" in kind:
        return "its steps depend on the values of its input, so it cannot be traced without data"
    return f"it fails when traced without data ({kind}: {message})"


def _as(dtype: torch.dtype, real: Tensor) -> torch.dtype:
    return dtype if real.dtype in FLOATING.members else real.dtype


def _own_state(module: nn.Module) -> dict[str, Tensor]:
    kinds = (module.named_parameters, module.named_buffers)
    return {name: tensor for named in kinds for name, tensor in named(recurse=False, remove_duplicate=False)}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return vars(module) | _own_state(module)


class _Recorder:
    def __init__(self) -> None:
        self.terms = WeakIdKeyDictionary()
        self.sources: list[Tensor] = []
        self._alive: list[Tensor] = []  # A tensor whose Python object died would come back as a stranger.

    def term(self, value: Any) -> Term:
        if isinstance(value, Tensor):
            return self.terms.get(value, _UNKNOWN)
        return tuple(map(self.term, value)) if isinstance(value, list | tuple) else value

    def record(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = [out for out in (result if isinstance(result, list | tuple) else [result]) if isinstance(out, Tensor)]
        if not outputs:
            return
        terms = self._describe(name.removesuffix("_"), args, kwargs, outputs)
        if not torch.is_grad_enabled():
            terms = [("detach", term) for term in terms]
        # An operator that writes to an argument returns that argument.
        self._forget_aliases([out for out in outputs if any(out is given for given in (*args, *kwargs.values()))])
        for output, term in zip(outputs, terms, strict=True):
            self.terms[output] = term
        self._alive += outputs

    def _forget_aliases(self, written: list[Tensor]) -> None:
        for target in written:
            if any(target.untyped_storage() is source.untyped_storage() for source in self.sources):
                raise Unrecognised("it changes its input or its own state")
            for tensor in self._alive:
                if target.untyped_storage() is tensor.untyped_storage():
                    self.terms[tensor] = _UNKNOWN

    def _describe(self, name: str, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> list[Term]:
        """One term per output, with the many spellings of the same step made one."""
        output, terms = outputs[0], self.term(args)
        if name == "clone" or (name == "cast" and {args[0].dtype, output.dtype} <= FLOATING.members):
            return [terms[0]]
        if name == "cast":
            return [("to", terms[0], output.dtype)]
        if name in _RESHAPES:
            if terms[0] == TOKENS and output.shape[1:] == args[0].shape[-1:]:
                return [TOKENS]
            return [("reshape", terms[0], tuple(output.shape[1:]))]
        if name == "expand":
            return [("expand", terms[0], tuple(output.shape[1:]))]
        if name == "zeros_like":
            return [("zeros", tuple(output.shape[1:]))]
        if name == "full_like":
            return [("full", tuple(output.shape[1:]), terms[1])]
        if name == "detach" and terms[0][0] in ("zeros", "full"):  # PyTorch's own, as a factory function returns.
            return [terms[0]]
        if name == "permute" and terms[1] == (1, 0):
            return [("t", terms[0])]
        if name in ("topk", "max") and len(outputs) == 2:
            k, dim, largest = (*args[1:], *(-1, True)[len(args) - 2 :])[:3] if name == "topk" else (1, args[1], True)
            if largest and _is_last(dim, args[0]):
                best = ("best", terms[0], k)
                values = ("gather", terms[0], best)
                return [values, best] if output.dim() == args[0].dim() else [("sum", values), _UNKNOWN]
        if name == "sum" and len(args) > 1 and len(args[1] or ()) == 1 and _is_last(args[1][0], args[0]):
            return [("total" if output.dim() == args[0].dim() else "sum", terms[0])]
        if name == "softmax" and _is_last(args[1], args[0]):
            return [("softmax", terms[0])]
        if name in ("gather", "scatter") and _is_last(args[1], args[0]) and not kwargs:
            return [(name, terms[0], *terms[2:])]
        term = (name, *terms, *((key, self.term(value)) for key, value in kwargs.items()))
        return [term] if len(outputs) == 1 else [("item", term, index) for index in range(len(outputs))]


def _is_last(dim: int, tensor: Tensor) -> bool:
    return dim in (-1, tensor.dim() - 1)
