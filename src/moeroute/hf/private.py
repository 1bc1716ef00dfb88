"""Every private name of transformers that moeroute uses. Where one is missing, the model's own code takes its place."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from transformers.integrations import moe

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)


def exposes_its_steps(experts: Any) -> bool:
    """Whether the gate and the norm that `experts` has can be called on their own."""
    if experts.has_gate and not hasattr(experts, "_apply_gate"):
        return False
    if _DEFAULT_GATE is None and not experts.is_concatenated:  # The default, unrecognised, would split them in halves.
        return False
    return not has_norm(experts) or hasattr(experts, "_apply_post_expert_norm")


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate


def has_default_gate(experts: Any) -> bool:
    """Whether the gate is known to be `act_fn(gate) * up`."""
    return "_apply_gate" not in experts.__dict__ and type(experts)._apply_gate is _DEFAULT_GATE


def has_norm(experts: Any) -> bool:
    return experts.__dict__.get("has_post_expert_norm", False)  # Older releases lack it, and a failed getattr is slow.


def norm_of(experts: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """It takes rows, and the expert of each."""
    return experts._apply_post_expert_norm


def experts_implementation(module: Any) -> str | None:
    """What the config of a model, or of an experts module, selects."""
    if hasattr(module.config, "_experts_implementation"):
        return module.config._experts_implementation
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
