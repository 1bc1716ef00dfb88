"""Refusals that name the right way, where PyTorch would lose sharded experts or fail on them from deep inside."""

import copyreg
import functools
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor

from moeroute.nn.dispatcher import ranks_of
from moeroute.runtime import private
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.loading import when_imported

WAYS_TO_SAVE = "save with torch.distributed.checkpoint, or gather with get_model_state_dict and full_state_dict=True"
_kinds: set[tuple[Any, ...]] = set()


def guard(experts: DTensor) -> None:
    """This goes by kind, so that it holds for their copies, casts, gradients and optimiser state too."""
    _kinds.add(_kind(experts))
    _install()


def guard_entry(entry: Any) -> None:
    """safetensors, and so Accelerate, asks for the `storage` of an entry in a state that has no address."""
    if is_a_part(entry):  # Any other can be pickled, and would take this along.
        entry.storage = refuse_to_save


def refuse_to_save() -> NoReturn:
    raise ArgumentError(f"one rank cannot save or load sharded experts, as it has only its share: {WAYS_TO_SAVE}")


def _kind(tensor: DTensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.placements, ranks_of(tensor.device_mesh)


def _is_guarded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and _kind(tensor) in _kinds


def is_a_part(tensor: DTensor) -> bool:
    return _is_guarded(tensor) and tensor.device_mesh.size(-1) > 1


@functools.cache
def _install() -> None:
    copyreg.pickle(DTensor, lambda tensor: refuse_to_save() if is_a_part(tensor) else _reduce(tensor))
    ForkingPickler.register(DTensor, _reduce)  # An asynchronous checkpoint hands each share to a process of its own.
    private.check_parameters_of(fsdp=_check_fsdp, ddp=_check_ddp, clipping=_check_clipping)
    when_imported("torch.distributed.checkpoint", lambda _: private.check_lone_saves(_check_whole))


def _reduce(tensor: DTensor) -> Any:
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _check_whole(values: list[Any]) -> None:
    if any(map(is_a_part, values)):
        refuse_to_save()


def _check_fsdp(parameter: Tensor) -> None:
    if _is_guarded(parameter):
        raise ArgumentError(
            "fully_shard cannot take sharded experts: give every call ignored_params=moeroute.expert_parameters(model)"
        )


def _check_ddp(parameters: list[Tensor]) -> None:
    if any(map(_is_guarded, parameters)):
        raise ArgumentError("DDP cannot take sharded experts: call moeroute.exclude_experts_from_ddp(model) first")


def _check_clipping(grads: Any) -> None:
    is_mixed = isinstance(grads, list) and len({getattr(grad, "device_mesh", None) for grad in grads}) > 1
    if is_mixed and any(map(_is_guarded, grads)):
        raise ArgumentError("PyTorch cannot clip sharded experts along with the rest: use moeroute.clip_grad_norm_")
