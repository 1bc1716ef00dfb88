"""Any contender's call under torch.compile, or with its backward pass."""

import functools
import types
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeroute.bench.cases import Batch
from moeroute.bench.workloads import Call

_THREADED_TOKENS = 64


def first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def compiled(call: Call, batch: Batch) -> Call:
    """On a GPU each shape gets its own code. On a CPU, where that gains little, one graph serves many shapes."""
    case, dynamic = batch.case, batch.device.type == "cpu"
    # Inductor decides from the first shape that it sees whether to use threads.
    kind = (case.dtype, case.backward, case.tokens >= _THREADED_TOKENS) if dynamic else case
    return partial(_compile(call.func, dynamic, kind), *call.args, **call.keywords)


@functools.cache
def _compile(function: Any, dynamic: bool, kind: Hashable) -> Callable[..., Any]:
    # Dynamo keeps its graphs on the code object, so each kind needs its own.
    twin = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return torch.compile(twin, fullgraph=True, dynamic=dynamic)


def with_backward(call: Call, batch: Batch) -> Call:
    """The new call returns the result, then the gradient of each floating argument and module parameter."""
    arguments = [
        x.detach().requires_grad_() if isinstance(x, Tensor) and x.is_floating_point() else x for x in call.args
    ]
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    leaves += [
        weight for x in arguments if isinstance(x, torch.nn.Module) for weight in x.parameters() if weight.requires_grad
    ]
    forward = partial(call.func, *arguments, **call.keywords)

    def step() -> tuple[Tensor, ...]:
        result = first(forward())
        incoming = batch.activation("gradient", *result.shape, dtype=result.dtype)
        return result.detach(), *torch.autograd.grad(result, leaves, incoming)

    return partial(step)
