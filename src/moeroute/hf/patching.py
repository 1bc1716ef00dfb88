"""Switching a whole model to moeroute and back."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from moeroute.hf import dense, llama4, mixins, private, quantizing, routers
from moeroute.hf.checkpoints import torchao
from moeroute.hf.experts import NAME, is_experts, projection_names
from moeroute.hf.layers import block_of, check_model, routers_in
from moeroute.hf.tracing import Unrecognised
from moeroute.hf.transposed import packed_matrices
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError

_PREVIOUS = "_experts_implementation_before_moeroute"  # On modules, since a config's attributes are saved.


@dataclass
class Report:
    """What `patch` did, by module name."""

    experts: list[str] = field(default_factory=list)
    """The experts modules that now run on moeroute."""
    patched: list[str] = field(default_factory=list)
    """The routers that were replaced."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The routers that keep their own code, and why."""
    dense: list[str] = field(default_factory=list)
    """The linear layers that now run on moeroute."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"dense": []} | state)  # A stored report may lack it.

    def __str__(self) -> str:
        routers = f"{len(self.patched)} of {len(self.patched) + len(self.skipped)} routers"
        lines = [f"moeroute runs {len(self.experts)} experts modules, {len(self.dense)} dense layers and {routers}."]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, (first, *others) in by_reason.items():
            lines.append(f"Skipped {first}{f' and {len(others)} more' if others else ''}: {reason}.")
        return "\n".join(lines)


def patch(model: nn.Module, *, quantize: str | None = None, quantize_dense: str | None = None) -> Report:
    """Run a transformers model's experts on moeroute, each router that computes one of `gate`'s formulas, and on the
    CPU its plain linear layers.

    This works in place and copies no weight. If it raises, it has changed nothing.

    Args:
        quantize: "int8", "int4", "fp8" or "mxfp4", to replace the routed experts' weights with rounded, frozen ones.
        quantize_dense: the same for the other linear layers, routers excepted.
    """
    quantizing.check_formats(quantize, quantize_dense)
    selectable, batched = _experts_of(model)
    packs = quantize or quantize_dense or any(map(torchao.is_convertible, model.parameters()))
    steps = quantizing.plan(_slots(model, selectable | batched), quantize, quantize_dense) if packs else []
    if steps:
        _copy_configs(model)
    if selectable:
        _select_moeroute(model)
    for module in model.modules():
        mixins.restore(module)  # It may have changed since an earlier call.

    report = Report([name for name, module in selectable.items() if private.exposes_its_steps(module)] + [*batched])
    for block_name in _block_names(selectable | batched):
        found = list(routers_in(model.get_submodule(block_name), block_name))
        if not found:
            report.skipped[block_name] = "it has no router module"
        for name, router in found:
            try:
                routers.fuse(router)
                report.patched.append(name)
            except Unrecognised as reason:
                report.skipped[name] = str(reason)
    for name, module in batched.items():
        llama4.fuse(module, model.get_submodule(block_of(name)))
    quantizing.carry_out(model, steps)
    for name, module in dense.servable(model):
        mixins.mix_in(module, dense.Dense)
        report.dense.append(name)
    return report


def unpatch(model: nn.Module) -> None:
    """Give every module its own code back, and the experts the implementation that they had before `patch`.

    Quantised weights become floating ones of the same values.
    """
    check_model(model)
    quantizing.undo(model)
    previous = {module: vars(module).pop(_PREVIOUS) for module in model.modules() if _PREVIOUS in vars(module)}
    # A choice made since `patch` stands.
    _select(model, {m: choice for m, choice in previous.items() if private.experts_implementation(m) == NAME})
    for module in model.modules():
        mixins.restore(module)


def slots(model: nn.Module) -> list[quantizing.Slot]:
    """The weights that `quantize` and `quantize_dense` apply to. It raises where `patch` would."""
    selectable, batched = _experts_of(model)
    return _slots(model, selectable | batched)


def _slots(model: nn.Module, experts: dict[str, nn.Module]) -> list[quantizing.Slot]:
    found = [router for name in _block_names(experts) for _, router in routers_in(model.get_submodule(name), name)]
    return quantizing.slots(model, experts, found)


def _experts_of(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Those that use transformers' interface, and those like Llama 4's."""
    check_model(model)
    selectable = {name: module for name, module in model.named_modules() if is_experts(module)}
    batched = dict(llama4.servable(model))
    _check_experts(model, selectable | batched)
    return selectable, batched


def _check_experts(model: nn.Module, experts: dict[str, nn.Module]) -> None:
    refusal = f"moeroute cannot serve this {type(model).__name__}"
    if not experts:
        others = sorted({kind for module in model.modules() if "Expert" in (kind := type(module).__name__)})
        if others:
            raise ArgumentError(
                f"{refusal}: {', '.join(others)} does not use transformers' experts interface, "
                "and does not compute what Llama 4's experts do with an activation that moeroute has"
            )
        raise ArgumentError(f"{refusal}: it has no experts that use transformers' experts interface")
    for name, module in experts.items():
        for projection in projection_names(module):
            if (stored_as := _unserved_type(getattr(module, projection, None))) is not None:
                raise ArgumentError(
                    f"{refusal}: {name}.{projection} is quantised ({stored_as}); "
                    "read its checkpoint with moeroute.hf.load, or load it dequantised"
                )


def _unserved_type(weight: Any) -> str | None:
    """Many quantised tensors report a floating dtype, and keep their values in other tensors."""
    if packed_matrices(weight) is not None or torchao.is_convertible(weight):
        return None
    if (dtype := getattr(weight, "dtype", None)) not in FLOATING.members:
        return str(dtype)
    is_wrapper = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return type(weight).__name__ if is_wrapper and not hasattr(weight, "device_mesh") else None  # FSDP gathers its own.


def _select_moeroute(model: nn.Module) -> None:
    readers = [module for module in model.modules() if isinstance(module, PreTrainedModel) or is_experts(module)]
    previous = {module: choice for module in readers if (choice := private.experts_implementation(module)) != NAME}
    _select(model, dict.fromkeys(previous, NAME))
    for module, choice in previous.items():
        vars(module)[_PREVIOUS] = choice


def _select(model: nn.Module, choices: Mapping[nn.Module, str | None]) -> None:
    if choices:
        _copy_configs(model)
    for module, choice in choices.items():
        private.select_experts_implementation(module, choice)


def _copy_configs(model: nn.Module) -> None:
    """Before one is changed, because another model may have been built from the same object."""
    copies: dict[int, Any] = {}  # Modules that shared a config, or a part of one, share its copy.
    for module in model.modules():
        configs = {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, copies) for name, config in configs.items()})


def _block_names(experts: Iterable[str]) -> Iterable[str]:
    return dict.fromkeys(block_of(name) for name in experts if name)
