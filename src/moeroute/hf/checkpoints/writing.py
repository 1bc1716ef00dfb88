"""`save_pretrained` for a quantised model, in a layout that transformers itself reads if there is one."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moeroute.hf import private
from moeroute.hf.checkpoints import compressed, fp8, mxfp4, names, own
from moeroute.hf.checkpoints.layout import Entry, Unfit, Written
from moeroute.hf.experts import NAME, is_experts
from moeroute.hf.transposed import packed_matrices
from moeroute.runtime.errors import ArgumentError


class Quantizer(HfQuantizer):
    """A model's `hf_quantizer`, which transformers asks for the tensors to save. It is registered nowhere."""

    is_trainable = is_compileable = is_qat_trainable = True  # What is not packed trains as ever.

    def __init__(self, other: Any) -> None:
        super().__init__(QuantizationConfigMixin(NAME))
        self.other = other
        """The quantiser of another library, some of whose layers are still in the model."""

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if private.saves_only_adapters(model):
            return None, {}
        state = model.state_dict()
        try:
            if self.other is not None:
                raise Unfit(f"some of its layers are quantised by {self.other.quantization_config.quant_method}")
            config, tensors = _written(model, state)
        except Unfit as reason:
            raise ArgumentError(
                f"no layout holds this {type(model).__name__}: {reason}. "
                "Keep the checkpoint that it came from, and let moeroute.hf.load quantise that"
            ) from None
        model.config.quantization_config = config
        return {name: tensor for name, tensor in state.items() if packed_matrices(tensor) is None} | tensors, {}


def _written(model: Any, state: dict[str, Tensor]) -> Written:
    if any(".base_layer." in name for name in state):
        raise Unfit("it has PEFT's adapters, which the PEFT model saves on their own")
    private.use_the_familys_names(model)
    entries = [_entry(model, name, weight) for name, weight in state.items() if packed_matrices(weight) is not None]
    try:
        return _unrenamed(model, _public(model, entries))
    except Unfit as reason:
        written = _unrenamed(model, own.write([_with_its_name(model, entry) for entry in entries]))
        warnings.warn(f"only moeroute.hf.load will read this checkpoint, since {reason}", stacklevel=4)
        return written


def _public(model: Any, entries: list[Entry]) -> Written:
    holders = {entry.parameter.rpartition(".")[0] for entry in entries}
    floating = {name: module for name, module in model.named_modules() if name not in holders}
    experts = [name for name, module in floating.items() if is_experts(module) or names.become_linear_layers(module)]
    write = _writer(model, entries)
    for name in experts if write is compressed.write else ():
        if names.stored_matrices(model, f"{name}.down_proj", floating[name].down_proj.shape):
            raise Unfit(f"transformers reads compressed-tensors only if {name} is quantised too")
    return write(entries, experts + [name for name, module in floating.items() if isinstance(module, nn.Linear)])


def _with_its_name(model: Any, entry: Entry) -> Entry:
    """Without a quantiser transformers looks for Llama 4's experts whole, and must find them in order to refuse."""
    if entry.is_stacked and entry.matrices:
        return entry
    name = names.whole_name(model, entry.parameter, entry.weight.shape)
    return entry._replace(matrices={name: (None, slice(None))})


def _unrenamed(model: Any, written: Written) -> Written:
    if not names.are_final(model, written.tensors):
        raise Unfit("transformers would rename its quantised tensors")
    return written


def _entry(model: Any, name: str, parameter: Tensor) -> Entry:
    weight: Any = packed_matrices(parameter)
    is_stacked = weight.ndim == 3 and not names.become_linear_layers(model.get_submodule(name.rpartition(".")[0]))
    return Entry(name, weight, names.stored_matrices(model, name, weight.shape), is_stacked)


def _writer(model: Any, entries: list[Entry]) -> Callable[[list[Entry], list[str]], Written]:
    if any(not entry.matrices for entry in entries):
        if model.config.model_type != "gpt_oss":
            raise Unfit("this family stores all experts as one tensor, which transformers reads only if it is floating")
        return mxfp4.write
    if any(entry.weight.format != "fp8" or entry.is_experts != entry.is_stacked for entry in entries):
        return compressed.write
    has_blocks = any(entry.weight.packing.groups > 1 or entry.weight.packing.shares_scales for entry in entries)
    return fp8.write if has_blocks else compressed.write
