"""Packing the weights of a model in place, and unpacking them."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from moeroute.backends.formats import PANEL_N
from moeroute.hf import dense, mixins, private
from moeroute.hf.checkpoints import encoded, torchao
from moeroute.hf.checkpoints.writing import Quantizer
from moeroute.hf.experts import is_experts, projection_names
from moeroute.hf.transposed import TransposedWeight, packed_matrices
from moeroute.ops.quantization import FORMATS, quantize
from moeroute.runtime.checks import FLOATING, check_choice
from moeroute.runtime.errors import ArgumentError, invalid

_UNTIED = "_head_was_untied_by_moeroute"
_METADATA = ("dtype", "device", "shape", "size")


class Slot(NamedTuple):
    """Where a weight that can be packed is held."""

    name: str
    module: nn.Module
    attribute: str
    is_transposed: bool = False

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def is_experts(self) -> bool:
        return self.attribute != "weight"


Step = tuple[Slot, Callable[[Slot], Any]]


def check_formats(quantize: str | None, quantize_dense: str | None) -> None:
    for name, format in ("quantize", quantize), ("quantize_dense", quantize_dense):
        if format is not None:
            check_choice(name, format, FORMATS)


def slots(model: nn.Module, experts: dict[str, Any], routers: Iterable[nn.Module]) -> list[Slot]:
    """The experts' projections, and the linear layers that would gain by it and that nothing else depends on."""
    found = [
        Slot(f"{name}.{projection}", module, projection, module.is_transposed if is_experts(module) else True)
        for name, module in experts.items()
        for projection in projection_names(module)
    ]
    kept = {layer for router in routers for layer in router.modules()} | _read_directly(model)
    kept |= {module for name, module in model.named_modules() if ".original_module" in name}  # PEFT trains a copy.
    holders = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    heads = {private.base_layer(owner.get_output_embeddings()) for owner in _with_only_a_tied_head(model)}
    for name, layer in dense.plain_layers(model):
        if layer not in kept and layer.out_features >= PANEL_N and (holders[id(layer.weight)] == 1 or layer in heads):
            found.append(Slot(f"{name}.weight", layer, "weight"))
    return found


def _read_directly(model: nn.Module) -> set[nn.Module]:
    """The layers whose parent computes with their `weight` itself, as Mamba's mixer does."""
    return {
        private.base_layer(child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in _children_with_weights_in_use(type(parent))  # type: ignore[arg-type]
    }


@functools.cache
def _children_with_weights_in_use(kind: Any) -> set[str]:
    found = set()
    for base in kind.__mro__:
        is_the_familys = base is not PreTrainedModel and issubclass(base, nn.Module) and base is not nn.Module
        for name, method in vars(base).items() if is_the_familys and not hasattr(base, "adapter_layer_names") else ():
            if inspect.isfunction(method) and "init" not in name:
                steps = dis.get_instructions(inspect.unwrap(method))
                reads = [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]
                chains = zip(reads, reads[1:], reads[2:], strict=False)
                found |= {child for child, held, then in chains if child and held == "weight" and then not in _METADATA}
    return found


def _with_only_a_tied_head(model: nn.Module) -> list[Any]:
    """One flag in the config makes all of a model's ties, so the head can be untied only if it is alone."""
    return [
        owner
        for owner in _pretrained_models(model)
        if len(getattr(owner, "all_tied_weights_keys", ())) == 1 and owner.get_output_embeddings() is not None
    ]


def _pretrained_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def plan(slots: list[Slot], for_experts: str | None, for_dense: str | None) -> list[Step]:
    """How to pack each weight that is to be. Whatever could fail later fails here."""
    steps: list[Step] = []
    for slot in slots:
        format, weight = for_experts if slot.is_experts else for_dense, slot.weight
        if torchao.is_convertible(weight):
            try:
                held_as = _from_torchao(slot).format
            except ArgumentError:
                if slot.is_experts or format is not None:
                    raise
                continue
            steps.append((slot, _from_torchao))
        elif packed_matrices(weight) is not None:
            held_as = weight.format
        else:
            held_as = format
            if format is not None:
                _check_floating(slot)
                steps.append((slot, functools.partial(_from_floating, format)))
        if format not in (None, held_as):
            raise ArgumentError(f"{slot.name} is {held_as} already, and rounding it again to {format} would add error")
    return steps


def _check_floating(slot: Slot) -> None:
    weight = slot.weight
    if type(weight) is not nn.Parameter or weight.dtype not in FLOATING.members:
        raise invalid(
            slot.name, "a plain floating parameter to be quantised", f"{type(weight).__name__} {weight.dtype}"
        )
    if weight.is_meta:
        raise ArgumentError(f"{slot.name} has no data to quantise, or is offloaded: use moeroute.hf.load")
    if is_experts(slot.module) and not private.exposes_its_steps(slot.module):
        raise ArgumentError(f"{slot.name} cannot be quantised, because its module has to run its own code")
    if weight.numel() and not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        raise invalid(slot.name, "finite", "NaN or infinite")


def _from_floating(format: str, slot: Slot) -> Any:
    return quantize(slot.weight.mT if slot.is_transposed else slot.weight, format)


def _from_torchao(slot: Slot) -> Any:
    described, dtype = torchao.describe(slot.name, slot.weight), slot.weight.dtype
    described = described.transposed() if slot.is_transposed else described
    encoded.check_servable([described])
    if not slot.is_experts:
        return encoded.pack([described], None, dtype)
    return encoded.stacked(slot.name, described.shape[0], lambda expert: encoded.pack([described], expert, dtype))


def carry_out(model: nn.Module, steps: list[Step]) -> None:
    """One weight at a time, each replacing the last reference that the model has to the old one."""
    try:
        for slot, pack in steps:
            weight = TransposedWeight(pack(slot)) if slot.is_transposed else pack(slot)
            setattr(slot.module, slot.attribute, nn.Parameter(weight, requires_grad=False))
            if not slot.is_experts:
                mixins.mix_in(slot.module, dense.Dense)
    finally:  # Even if it is interrupted, the model runs and saves as what it now is.
        if is_quantised(model):
            _take_charge(model)


def is_quantised(model: nn.Module) -> bool:
    return any(packed_matrices(weight) is not None for weight in model.parameters())


def _take_charge(model: nn.Module) -> None:
    for owner in _with_only_a_tied_head(model):
        if packed_matrices(owner.get_output_embeddings().weight) is not None:
            _tie_head(owner, False)
    for owner in filter(is_quantised, _pretrained_models(model)):
        other: Any = getattr(owner, "hf_quantizer", None)
        if isinstance(other, Quantizer):
            continue
        is_torchaos = other is not None and other.quantization_config.quant_method == "torchao"
        if is_torchaos and not any(type(weight).__module__.startswith("torchao.") for weight in owner.parameters()):
            other.remove_quantization_config(owner)
            other = None
        owner.hf_quantizer = Quantizer(other)


def _tie_head(owner: Any, is_tied: bool) -> None:
    """A packed head is a copy, as the embedding stays floating. Unless the config says so, it is tied again."""
    owner.config.tie_word_embeddings = is_tied
    owner.all_tied_weights_keys = owner.get_expanded_tied_weights_keys(all_submodels=True)
    vars(owner)[_UNTIED] = not is_tied
    if is_tied:
        private.base_layer(owner.get_output_embeddings()).weight = owner.get_input_embeddings().weight


def undo(model: nn.Module) -> None:
    """Give each packed weight its values as a floating one, which trains if the other weights do."""
    if not is_quantised(model):
        return
    owners = _pretrained_models(model)
    trains = not any(hasattr(module, "peft_config") for module in model.modules()) and any(
        weight.requires_grad for weight in model.parameters()
    )
    for owner in owners:
        if vars(owner).get(_UNTIED) and isinstance(private.base_layer(owner.get_output_embeddings()), nn.Linear):
            _tie_head(owner, True)
    unpack(model, trains)
    for owner in owners:
        if isinstance(quantizer := getattr(owner, "hf_quantizer", None), Quantizer):
            if quantizer.other is None:
                quantizer.remove_quantization_config(owner)
            else:
                owner.hf_quantizer = quantizer.other


def unpack(model: nn.Module, requires_grad: bool) -> None:
    for module in model.modules():
        for name, weight in dict[str, Any](module.named_parameters(recurse=False)).items():
            if packed_matrices(weight) is not None:
                setattr(module, name, nn.Parameter(weight.dequantize(weight.dtype).contiguous(), requires_grad))
