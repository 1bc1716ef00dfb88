"""Every private name of transformers, PEFT and accelerate that we use. Where one is missing, their own code runs."""

import functools
import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.integrations import moe

from moeroute.runtime.private import submodule_of

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)

WRAPPED_BY_PEFT = ("base_layer", "original_module", r"modules_to_save\.[^.]+")
"""Patterns of the paths from PEFT's wrappers to what they wrap."""


def exposes_its_steps(experts: Any) -> bool:
    """Whether the gate and the norm that `experts` has can be called on their own."""
    if experts.has_gate and not hasattr(experts, "_apply_gate"):
        return False
    if _DEFAULT_GATE is None and not experts.is_concatenated:  # The default, unrecognised, would split them in halves.
        return False
    return not has_norm(experts) or hasattr(experts, "_apply_post_expert_norm")


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate


def gate_of_class(experts: Any) -> Any:
    """None if the module has a gate of its own."""
    return None if "_apply_gate" in experts.__dict__ else type(experts)._apply_gate


def has_default_gate(experts: Any) -> bool:
    """Whether the gate is known to be `act_fn(gate) * up`."""
    return _DEFAULT_GATE is not None and gate_of_class(experts) is _DEFAULT_GATE


def has_norm(experts: Any) -> bool:
    return experts.__dict__.get("has_post_expert_norm", False)  # Older releases lack it, and a failed getattr is slow.


def norm_of(experts: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """It takes rows, and the expert of each."""
    return experts._apply_post_expert_norm


def experts_implementation(module: Any) -> str | None:
    """What the config of a model, or of an experts module, selects."""
    if (selected := getattr(module.config, "_experts_implementation", ...)) is not ...:
        return selected
    if not isinstance(module, transformers.PreTrainedModel):
        return None
    if not hasattr(module, "get_experts_implementation"):
        raise NotImplementedError(
            f"moeroute cannot switch the experts of a model on transformers {transformers.__version__}: "
            'load it with experts_implementation="moeroute"'
        )
    return module.get_experts_implementation()[""]


def select_experts_implementation(module: Any, implementation: str | None) -> None:
    """The public setter comes second, since it ignores a model whose source it cannot read, and reaches no experts."""
    choice = {"": implementation}  # This config alone, not its sub-configs.
    if hasattr(module.config, "_experts_implementation"):
        module.config._experts_implementation = choice
    elif isinstance(module, transformers.PreTrainedModel):
        module.set_experts_implementation(choice)


def only_records(hook: Any) -> bool:
    """Whether a hook is the one by which transformers collects a module's results."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_searching_beams() -> bool:
    return any(frame.f_code.co_name == "_beam_search" for frame, _ in traceback.walk_stack(None))


def innermost_forward(module: Any) -> str:
    """The attribute whose value a call ends in. accelerate keeps the method that it wraps."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def parameter_wrapper(peft: Any) -> Any:
    """PEFT's class for a LoRA on a parameter, or None."""
    return getattr(getattr(getattr(peft, "tuners", None), "lora", None), "ParamWrapper", None)


def adapts_a_parameter(module: Any) -> bool:
    """Whether a module is such a wrapper. It passes each call on to its `base_layer`."""
    return "parameter_name" in module.__dict__ and "merged_adapters" in module.__dict__


def unadapted(module: Any) -> Any:
    """The module inside any such wrappers: PEFT nests one for each parameter."""
    while adapts_a_parameter(module):
        module = submodule_of(module, "base_layer")
    return module


def versions_of(module: Any) -> list[Any]:
    """A module that PEFT trains whole has its original and a copy for each adapter. One of them runs."""
    copies = getattr(module, "modules_to_save", None)
    return [module.original_module, *copies.values()] if isinstance(copies, nn.ModuleDict) else [module]


def takes_last_axis_for_input(wrapper: Any) -> bool:
    return wrapper._did_swap_in_out_features


def base_layer(module: Any) -> Any:
    """The module inside any of PEFT's wrappers."""
    while isinstance(inner := getattr(module, "base_layer", None), nn.Module):
        module = inner
    return module


def adapted_weight(layer: Any) -> Any:
    """What one of PEFT's layers would merge its adapters into."""
    return layer.get_param() if adapts_a_parameter(layer) else getattr(base_layer(layer), "weight", None)


def before_merging(peft: Any, check: Callable[[Any], Any]) -> None:
    """Have `check` see each tuner before it merges anything. Without this hook the first packed weight raises."""
    tuner = peft.tuners.tuners_utils.BaseTuner
    if (own := getattr(tuner, "_check_merge_allowed", None)) is not None:
        tuner._check_merge_allowed = functools.wraps(own)(lambda self: check(self) or own(self))


def saves_only_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def use_the_familys_names(model: Any) -> None:
    """Make `save_pretrained` forget how the checkpoint that the model came from was laid out."""
    model._weight_conversions = None


def may_be_missing(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def is_loading_option(name: str) -> bool:
    """Whether `from_pretrained` takes it. It lists most only in its body, and would refuse others too late."""
    try:
        source = inspect.getsource(transformers.PreTrainedModel.from_pretrained)
    except OSError:
        return True
    return re.search(rf'"{re.escape(name)}"|^ +{re.escape(name)}:', source, re.MULTILINE) is not None
