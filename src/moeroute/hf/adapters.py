"""Two things that PEFT does to weights, and that it cannot do to packed ones."""

import functools
from typing import Any

from moeroute.hf import private, quantizing
from moeroute.hf.transposed import packed_matrices
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.loading import when_imported


def register() -> None:
    when_imported("peft", _guard)


def _guard(peft: Any) -> None:
    private.before_merging(peft, _refuse_packed)
    wrapper_class = peft.utils.ModulesToSaveWrapper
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
