"""What PEFT does to a model's own weights, and cannot do to packed ones: merge into, train and save them."""

import functools
from collections.abc import Callable
from typing import Any

from moeroute.hf import private, quantizing
from moeroute.hf.transposed import packed_matrices
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.loading import when_imported


def register() -> None:
    when_imported("peft", _guard)


def _guard(peft: Any) -> None:
    private.before_merging(peft, _refuse_packed)
    _train_floating_copies(peft.utils.ModulesToSaveWrapper)
    for namespace in peft, peft.peft_model:  # transformers calls the first's, and PEFT itself the second's.
        namespace.get_peft_model_state_dict = _without_packed(namespace.get_peft_model_state_dict)


def _without_packed(get_state: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """PEFT saves an adapted head beside its adapter, in case it was resized. A packed one cannot have been."""

    @functools.wraps(get_state)
    def get_floating_state(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: value for name, value in get_state(*args, **kwargs).items() if packed_matrices(value) is None}

    return get_floating_state


def _train_floating_copies(wrapper_class: Any) -> None:
    own_update = wrapper_class.update

    @functools.wraps(own_update)
    def update(self: Any, *args: Any, **kwargs: Any) -> None:
        """The copy that `modules_to_save` makes is there to be trained, so it has to be floating."""
        own_update(self, *args, **kwargs)
        for trained in self.modules_to_save.values():
            quantizing.unpack(trained, any(weight.requires_grad for weight in trained.parameters()))

    wrapper_class.update = update


def _refuse_packed(tuner: Any) -> None:
    """PEFT merges layer by layer, and would stop with the floating ones done."""
    for name, layer in tuner.model.named_modules():
        if hasattr(type(layer), "merge") and packed_matrices(weight := private.adapted_weight(layer)) is not None:
            raise ArgumentError(
                f"cannot merge an adapter into {name}, which is {weight.format}: "
                "run it unmerged, or first make the weights floating with moeroute.hf.unpatch"
            )
