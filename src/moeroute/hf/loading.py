"""A causal language model from a checkpoint, without its experts ever being floating all at once."""

import copy
import itertools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from moeroute.hf import patching, private, quantizing
from moeroute.hf.checkpoints import configs, files
from moeroute.hf.checkpoints.damage import reported_as
from moeroute.hf.checkpoints.files import Stored
from moeroute.hf.checkpoints.names import Names
from moeroute.hf.checkpoints.reading import Reading, Target, lacking, reader_for
from moeroute.hf.transposed import packed_matrices
from moeroute.runtime.errors import ArgumentError, invalid

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED_OPTIONS = ("quantization_config", "gguf_file", "state_dict", "ignore_mismatched_sizes", "adapter_kwargs")
_SPREADING_OPTIONS = ("distributed_config", "tp_plan", "tp_size", "device_mesh", "max_memory")
_MODEL_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@torch.inference_mode(False)  # transformers finishes the work on other threads, where it would be off.
def load(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    quantize_dense: str | None = None,
    **from_pretrained_options: Any,
) -> Any:
    """The patched causal language model of a repository on the hub, or of a folder.

    What the checkpoint has quantised stays so, value for value. It loads whole, or raises `ArgumentError`.

    Args:
        quantize: the format for routed experts that are stored floating: "int8", "int4", "fp8" or "mxfp4".
        quantize_dense: the same for the other linear layers, routers excepted.
    """
    quantizing.check_formats(quantize, quantize_dense)
    if not isinstance(name_or_path, str | os.PathLike):
        raise invalid("name_or_path", "a repository's name or a folder", type(name_or_path).__name__)
    name, options = os.fspath(name_or_path), dict(from_pretrained_options)
    for option in filter(options.get, _REFUSED_OPTIONS):
        raise ArgumentError(f"load does not take {option}: give it to from_pretrained, and patch the result")
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    dtype, legacy_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    wants_info = options.pop("output_loading_info", False)
    config, options = configs.model_config(name, hub, options)
    for option in itertools.filterfalse(private.is_loading_option, options):
        raise ArgumentError(f"{option} is not an option of load, of from_pretrained or of {type(config).__name__}")
    reader = reader_for(configs.take_quantization_config(config))
    configs.check_numbers(config.get_text_config())
    with files.opened(name, hub, options.pop("variant", None), options.pop("use_safetensors", None)) as tensors:
        dtype = _dtype(dtype or legacy_dtype, config, tensors)
        skeleton = _skeleton(config, dtype, options.get("trust_remote_code"))
        targets = {
            slot.name: Target(quantize if slot.is_experts else quantize_dense, slot.is_transposed)
            for slot in patching.slots(skeleton)
        }
        reading = Reading(tensors, reader, Names(skeleton, options.get("key_mapping")), targets)
        if counts := [len(slot.weight) for slot in patching.slots(skeleton) if slot.is_experts]:
            configs.check_choices(skeleton.config, max(counts))
        _warn_of_other_formats(reading.quantised, targets)
        device = _one_device(options) if reading.quantised or quantize or quantize_dense else None
        if type(skeleton.config) is not type(config):  # The language model of one that also sees or hears.
            config = config.get_text_config()
        if any(head in targets and head in reading.quantised for head in skeleton.all_tied_weights_keys):
            config.tie_word_embeddings = False
        if options.get("generation_config") is None:
            options["generation_config"] = configs.generation_config(name, hub)
        options.setdefault("use_kernels", False)  # Those from the hub would take the place of whole blocks.
        model, info = _filled(type(skeleton), reading, config=config, dtype=dtype, **options)
    configs.check_rotations(model)
    model.name_or_path = model.config.name_or_path = name
    private.use_the_familys_names(model)
    floating = [slot for slot in patching.slots(model) if packed_matrices(slot.weight) is None]
    quantizing.carry_out(model, quantizing.plan(floating, None, quantize_dense))
    patching.patch(model if device is None else model.to(device))
    return (model, info) if wants_info else model


def _dtype(given: Any, config: Any, tensors: Mapping[str, Stored]) -> torch.dtype:
    if given in (None, "auto"):
        floating = [stored for name, stored in tensors.items() if stored.dtype in _MODEL_TYPES and "scale" not in name]
        largest = max(floating, key=lambda stored: stored.nbytes, default=None)
        return config.dtype if config.dtype in _MODEL_TYPES else largest.dtype if largest else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in _MODEL_TYPES:
        raise invalid("dtype", '"auto", bfloat16, float16, float32 or float64', given)
    return dtype


def _skeleton(config: Any, dtype: torch.dtype, trust_remote_code: bool | None) -> Any:
    with (
        reported_as(f"cannot make a causal language model from the config of {config.model_type}"),
        torch.device("meta"),
    ):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)


def _warn_of_other_formats(stored: Mapping[str, str], targets: Mapping[str, Target]) -> None:
    for name, target in targets.items():
        if name in stored and target.format not in (None, stored[name]):
            warnings.warn(f"{name} and its like stay {stored[name]}, as stored, not {target.format}", stacklevel=4)
            return


def _one_device(options: dict[str, Any]) -> torch.device | None:
    """accelerate would place packed weights by their floating size, and cannot offload them."""
    device_map = options.pop("device_map", None)
    for option in filter(options.get, _SPREADING_OPTIONS):
        raise ArgumentError(f"a quantised model is loaded on one device, so load cannot take {option}")
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda") if torch.cuda.is_available() else None
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(places) != 1 or "disk" in places:
        raise invalid("device_map", "one device for a quantised model", device_map)
    return None if device_map is None else torch.device(places.pop())


def _filled(kind: Any, reading: Reading, **options: Any) -> tuple[Any, dict[str, Any]]:
    try:
        model, info = kind.from_pretrained(None, state_dict=reading.state_dict(), output_loading_info=True, **options)
    except RuntimeError as error:
        if "report" not in str(error):
            raise
        raise ArgumentError(f"the checkpoint does not fit {kind.__name__}. {error}") from error
    if info["missing_keys"]:
        raise lacking(model, sorted(info["missing_keys"]))
    state = model.state_dict()
    for key in sorted(info["unexpected_keys"]):
        if key.endswith(".bias") and f"{key.removesuffix('.bias')}.weight" in state:
            raise ArgumentError(f"the checkpoint has {key}, but the config gives that layer no bias")
    for weight in model.parameters():
        if packed_matrices(weight) is not None:
            weight.requires_grad_(False)
    return model, info
