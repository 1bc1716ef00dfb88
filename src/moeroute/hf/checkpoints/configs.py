"""A checkpoint's config.json and generation_config.json."""

import copy
import dataclasses
import math
import re
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, find_adapter_config_file
from transformers.utils.hub import cached_files

from moeroute.hf.checkpoints.damage import reported_as
from moeroute.runtime.checks import MAX_EXPERTS
from moeroute.runtime.errors import ArgumentError, invalid

_SAME_FAMILIES = {"kimi_k2": "deepseek_v3"}  # Its repositories bring code of their own, which patch cannot serve.
# transformers makes an object for each of these before any can be compared with the weights.
_MOST = {r"(num|n)_(hidden_)?layers?": 1024, r"(moe_)?(num|n)_(local_|routed_)?experts": MAX_EXPERTS}
_BOUND = re.compile(r"(^|_)(limits?|clip|clipping|clamp|max|min|bound|floor|thresh|threshold|capacity)(_|$)")
_POSITIVE = re.compile(r"(?!layer_)(\w+_)?rope_theta|logits_scaling|attention_multiplier")
_NOT_NEGATIVE = re.compile(r"layer_rope_theta|(\w+_)?eps(ilon)?")  # A layer with a theta of 0 has no rotation.


def model_config(name: str, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the options that are its own, and the other options."""
    given = options.pop("config", None)
    with reported_as(f"cannot read the config.json of {given or name}"):
        if find_adapter_config_file(name, **hub) is not None:
            raise ArgumentError(f"{name} holds an adapter: load its base, and give that to PeftModel.from_pretrained")
        if isinstance(given, PreTrainedConfig):
            return copy.deepcopy(given), options
        stored, _ = PreTrainedConfig.get_config_dict(given or name, **hub)
        _check_counts(stored)
        if stored.get("model_type") in _SAME_FAMILIES:
            family = _SAME_FAMILIES[stored["model_type"]]
            stored = {key: value for key, value in stored.items() if key not in ("model_type", "auto_map")}
            config, unused = CONFIG_MAPPING[family].from_dict(stored, return_unused_kwargs=True, **options)
        else:
            config, unused = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **hub, **options)
    return config, {option: value for option, value in options.items() if option in (*unused, "trust_remote_code")}


def _check_counts(stored: dict[str, Any]) -> None:
    for key, value in stored.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in _MOST.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, key):
                raise invalid(f"{key} in config.json", f"at most {most}", value)


def check_numbers(value: Any, path: str = "") -> None:
    """Refuse a config, or a part of one, that would make the model give NaN. Keys that its class lacks are unused."""
    if isinstance(value, PreTrainedConfig):
        declared = {field.name for field in dataclasses.fields(value)}
        value = {key: part for key, part in vars(value).items() if key in declared}
    if isinstance(value, dict):
        for key, part in value.items():
            check_numbers(part, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for part in value:
            check_numbers(part, path)
    elif isinstance(value, int | float) and (requirement := _unmet(path.rpartition(".")[2], value)):
        raise invalid(f"the config's {path}", requirement, value)


def _unmet(name: str, number: float) -> str | None:
    if isinstance(number, float) and not math.isfinite(number):
        if not _BOUND.search(name):
            return "finite"
        return "a number" if math.isnan(number) else None
    if number <= 0 and _POSITIVE.fullmatch(name):
        return "positive"
    return "at least 0" if number < 0 and _NOT_NEGATIVE.fullmatch(name) else None


def check_rotations(model: Any) -> None:
    """Each kind of scaling has its own settings, and its own values for which it divides by zero."""
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and not buffer.is_meta and not buffer.isfinite().all():
            settings = getattr(model.config, "rope_parameters", None)
            raise invalid("the config's rope_parameters", "such that the frequencies are finite", settings)


def check_choices(config: Any, experts: int) -> None:
    """No weight's shape depends on the number of experts that a token takes."""
    k = getattr(config, "num_experts_per_tok", None)
    if isinstance(k, int) and not 1 <= k <= experts:
        raise invalid("the config's num_experts_per_tok", f"from 1 to {experts}", k)


def take_quantization_config(config: Any) -> Any:
    """transformers must not see it, or it would set up its own quantiser."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(holder).pop(key, None) for key in ("quantization_config", "compression_config") for holder in holders]
    return next(filter(None, found), None)


def generation_config(name: str, hub: dict[str, Any]) -> GenerationConfig | None:
    """None if there is no such file. transformers would pass over a damaged one too, and lose its stop tokens."""
    try:
        (path,) = cached_files(name, [GENERATION_CONFIG_NAME], **hub)
    except OSError:
        return None
    with reported_as(f"{path} is cut short or damaged"):
        return GenerationConfig.from_pretrained(name, **hub)
