"""Every private name of PyTorch that moeroute uses. Where one is missing, a slower public route takes its place."""

import ctypes
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

Sizes = Sequence[int | None]
EmptyStrided = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

NAMES: list[str] = []
"""What has been looked up, as `module:attribute`."""


def find(name: str) -> Any:
    """The private object, or None."""
    if name not in NAMES:
        NAMES.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _question(name: str) -> Callable[..., Any]:
    """Each of these asks whether a call needs the dispatcher, so yes is the safe answer."""
    return find(name) or (lambda *_: True)


_has_dispatch_mode = _question("torch._C:_len_torch_dispatch_stack")
_has_function_mode = _question("torch._C:_is_torch_function_mode_enabled")
_is_profiling = _question("torch.autograd:_profiler_enabled")
_is_zero_tensor = _question("torch._C:TensorBase._is_zerotensor")
is_transforming = _question("torch._C:_are_functorch_transforms_active")
_has_storage = find("torch._C:_has_storage") or (lambda _: False)
_knows_dual_level = find("torch.autograd.forward_ad:_current_level") is not None
_TensorGuards = find("torch._C._dynamo.guards:TensorGuards")
_FunctionBase = find("torch._C:_FunctionBase")
# What Inductor's generated code allocates with, at under half the cost of torch.empty_strided.
_empty_strided_cpu = find("torch._C._dynamo.guards:_empty_strided_cpu")
_empty_strided_cuda = find("torch._C._dynamo.guards:_empty_strided_cuda")
current_cuda_device: Callable[[], int] = find("torch._C:_cuda_getDevice") or torch.cuda.current_device
current_cuda_stream: Callable[[int], int] = find("torch._C:_cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)
current_backward_pass: Callable[[], int] = find("torch._C:_current_graph_task_id") or (lambda: -1)
"""Negative outside one."""
next_node_number: Callable[[], int] = find("torch.autograd:_get_sequence_nr") or (lambda: 0)
"""Autograd numbers the nodes that each thread makes."""
current_node: Callable[[], Any] = find("torch._C:_current_autograd_node") or (lambda: None)
"""The one that the backward pass is running, if any."""
_has_forward_grad = find("torch._C:_is_fwd_grad_enabled")
_saved_tensor_hooks = _question("torch._C._autograd:_top_saved_tensors_default_hooks")


_KeySet, _Key = find("torch:DispatchKeySet"), find("torch:DispatchKey")
BARE_AUTOGRAD_KEYS: dict[str, Any] = {
    f"Autograd{device}": _KeySet(getattr(_Key, device)).add(getattr(_Key, f"Autograd{device}"))
    for device in (("CPU", "CUDA") if _KeySet and _Key else ())
}
"""For each autograd key, the dispatch keys of a call that has nothing between that and the operator's own kernel."""


def node_number(node: Any) -> int:
    """For None it is that of no node made so far."""
    return next_node_number() if node is None else node._sequence_nr()


def can_follow_recomputation() -> bool:
    return all(isinstance(own, BuiltinFunctionType) for own in (current_backward_pass, next_node_number, current_node))


def is_in_function_forward() -> bool:
    """Whether this is the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not (_has_forward_grad is None or _has_forward_grad() or torch.is_inference_mode_enabled())


def may_be_checkpointed() -> bool:
    return _has_forward_grad is None or is_in_function_forward() or bool(_saved_tensor_hooks(True))


def after_backward_pass(callback: Callable[[], None]) -> None:
    _require("torch.autograd:Variable._execution_engine", "follow a backward pass").queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def may_have_tangents() -> bool:
    return not _knows_dual_level or forward_ad._current_level >= 0


def has_listener() -> bool:
    """Whether a tool that sets no dispatch key wants to see each operator."""
    return _is_profiling() or _has_function_mode() or not _knows_dual_level or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether anything would miss a call that went round the dispatcher."""
    return bool(has_listener() or _has_dispatch_mode() or is_transforming() or torch.jit.is_tracing())


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are simply what its memory holds."""
    return has_memory(tensor) and not (tensor.is_neg() or tensor.is_conj())


def has_memory(tensor: Tensor) -> bool:
    """Whether its values come from its own storage, perhaps negated or conjugated as they are read."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    return _has_storage(tensor) and not _is_zero_tensor(tensor)


def guard(tensors: Sequence[Tensor], sizes: Sequence[Sizes], strides: Sequence[Sizes]) -> Callable[..., bool]:
    """A test that tensors are like these, and that the thread's dispatch keys are too. It holds no tensor.

    Sizes and strides that are None may differ.
    """
    if len({*map(id, tensors)}) < len(tensors):  # The native test fails any call that has a tensor twice.
        tests = [
            guard([tensor], [size], [stride]) for tensor, size, stride in zip(tensors, sizes, strides, strict=True)
        ]
        return lambda *others: all(map(operator.call, tests, others))
    if _TensorGuards is not None:
        dynamic = {"dynamic_dims_sizes": [*map(list, sizes)], "dynamic_dims_strides": [*map(list, strides)]}
        return _TensorGuards(*tensors, **dynamic).check

    def traits(x: Any, *known: Sizes) -> tuple[Any, ...] | None:
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.ndim != len(known[0]):
            return None
        pairs = zip((*x.shape, *x.stride()), (*known[0], *known[1]), strict=True)
        fixed = [actual for actual, expected in pairs if expected is not None]
        return type(x), x.dtype, x.device, x.requires_grad, is_plain(x), fixed

    def describe(*others: Any) -> tuple[Any, ...]:
        return is_watched(), *map(traits, others, sizes, strides)

    expected = describe(*tensors)
    return lambda *others: describe(*others) == expected


def empty_strided_on(device: torch.device) -> EmptyStrided:
    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type == "cuda" and _empty_strided_cuda is not None:
        index = device.index
        return lambda *layout: (_empty_strided_cuda if current_cuda_device() == index else public)(*layout)
    return _empty_strided_cpu if device.type == "cpu" and _empty_strided_cpu is not None else public


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its handling of torch.func, which costs more than a small kernel."""
    return function.apply if _FunctionBase is None else functools.partial(vars(_FunctionBase)["apply"], function)


def parallel_for_address() -> int:
    """`torch_parallel_for` is in PyTorch's stable ABI. The extension module leads the loader to its library."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0


# What follows serves models rather than calls, and is looked up when it is used.

COMPILED_MODULE = "_orig_mod"
"""The attribute under which torch.compile keeps the module that it wraps."""
WRAPPED_MODULES = (COMPILED_MODULE, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The same for activation checkpointing and FSDP too."""

_PUBLIC_OPERATORS = {"_softmax": "softmax", "_to_copy": "cast", "_unsafe_view": "view"}


def _require(name: str, purpose: str) -> Any:
    """For the few things to which there is no public route."""
    if (found := find(name)) is None:
        missing = name.replace(":", ".")
        raise NotImplementedError(f"moeroute cannot {purpose} on torch {torch.__version__}, which has no {missing}")
    return found


_HOOK_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{kind}", {0: None}) for kind in _HOOK_KINDS)
# Their hooks change nothing, and they are there to measure the model as it runs without them.
_TRACKERS = (
    "torch.utils.module_tracker",
    "torch.distributed._tools.mod_tracker",
    "torch.distributed.tensor.debug._comm_mode",
)


def may_have_hooks(module: Module) -> bool:
    """This is `hooks_of` for where every call asks."""
    forward = getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True)
    backward = getattr(module, "_backward_hooks", True) or getattr(module, "_backward_pre_hooks", True)
    return bool((forward or backward or any(map(len, _GLOBAL_HOOKS))) and hooks_of(module))


def hooks_of(module: Module) -> list[Any]:
    """The hooks that could change a call, its module's and global ones, with None for a kind that cannot be seen."""
    tables = [*_GLOBAL_HOOKS, *(getattr(module, kind, {0: None}) for kind in _HOOK_KINDS)]
    return [hook for table in tables for hook in [*table.values()] if getattr(hook, "__module__", "") not in _TRACKERS]


def parameter_of(module: Module, name: str) -> Any:
    """`getattr`, without the failed look-up that takes most of its time."""
    parameters = getattr(module, "_parameters", {})
    return parameters[name] if name in parameters else getattr(module, name)


def submodule_of(module: Module, name: str) -> Any:
    """The same for a submodule."""
    modules = getattr(module, "_modules", {})
    return modules[name] if name in modules and name not in module.__dict__ else getattr(module, name)


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """A context in which new tensors have no data."""
    return _require("torch._subclasses.fake_tensor:FakeTensorMode", "trace without data")()


def operator_listener(listen: Callable[[str, Any, dict[str, Any], Any], None]) -> AbstractContextManager[Any]:
    """A context in which each ATen operator is followed by `listen(name, args, kwargs, result)`."""
    dispatch_mode: Any = _require("torch.utils._python_dispatch:TorchDispatchMode", "trace operators")

    class Listener(dispatch_mode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            result = func(*args, **kwargs)
            name = func.__name__.partition(".")[0]
            listen(_PUBLIC_OPERATORS.get(name, name), args, kwargs, result)
            return result

    return Listener()


def hide_from_ddp(model: Module, names: set[str]) -> None:
    """Add to the parameters that DistributedDataParallel will neither broadcast nor average."""
    ignore = _require(
        "torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
        "keep sharded experts from DDP",
    )
    ignore(model, sorted(names.union(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))))


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass this is, or None."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)


def parameters_of_ddp(ddp: Any) -> Sequence[Tensor]:
    """Those that it found when it was built, and has waited for since."""
    return getattr(ddp, "_module_parameters", ())


@functools.cache
def composed_modules() -> Collection[Any]:
    """A live view of the modules that `fully_shard` and its kin have wrapped, in that order."""
    found = find("torch.distributed._composable_state:_module_state_mapping")
    return () if found is None else found


def meshes_of_fsdp(state: Any) -> list[Any]:
    """Those over which one wrapped module shards its own parameters."""
    groups = vars(state).get("_fsdp_param_groups") or [vars(state).get("_fsdp_param_group")]
    return [group.mesh_info.mesh for group in groups if group]


def wrap_dtensor_handler(operator: Any, wrapper: Callable[..., Any]) -> None:
    """Have DTensor call `wrapper(handler, operator, args, kwargs)` in place of its own handler, if it has one."""
    handlers = find("torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers") or {}
    if operator in handlers:
        handlers[operator] = functools.partial(wrapper, handlers[operator])


def check_parameters_of(fsdp: Callable[..., None], ddp: Callable[..., None], clipping: Callable[..., None]) -> None:
    """Have each see first what `fully_shard` and DDP are about to take, and the gradients of `clip_grad_norm_`."""
    _check_argument("torch.distributed.fsdp._fully_shard._fsdp_init", "_verify_managed_param", 1, fsdp)
    _check_argument("torch.nn.parallel.distributed", "_verify_param_shape_across_processes", 1, ddp)
    _check_argument("torch.nn.utils.clip_grad", "_get_total_norm", 0, clipping)


def check_lone_saves(check: Callable[[list[Any]], None]) -> None:
    """Have it see first the values that torch.distributed.checkpoint is about to save without the other ranks."""

    def look(*_: Any, state_dict: Any = None, no_dist: bool = False, **others: Any) -> None:
        if no_dist and (leaves := find("torch.utils._pytree:tree_leaves")) is not None:
            check(leaves(state_dict))

    _call_before("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", look)


def _check_argument(module: str, name: str, position: int, check: Callable[..., None]) -> None:
    _call_before(module, name, lambda *given, **_: check(given[position]) if position < len(given) else None)


def _call_before(module: str, name: str, look: Callable[..., None]) -> None:
    if (function := find(f"{module}:{name}")) is None:
        return

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        look(*arguments, **options)
        return function(*arguments, **options)

    setattr(sys.modules[module], name, checked)
