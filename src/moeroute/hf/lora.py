"""PEFT's LoRA on the experts' parameters, as factors for our product.

PEFT adds each delta to the whole weight on every call. Where the wrapped experts run on moeroute, its wrapper passes
the factors down as an argument instead. Wrappers may be made after `patch`, so the change is to their class.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moeroute.hf import experts, llama4, mixins, private
from moeroute.hf.tracing import found_once
from moeroute.ops.projection import LoRA
from moeroute.runtime.loading import when_imported
from moeroute.runtime.private import parameter_of, submodule_of

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def register() -> None:
    when_imported("peft", _take_over)


def _take_over(peft: Any) -> None:
    wrapper_class = private.parameter_wrapper(peft)
    if wrapper_class is None:
        return
    own_forward = wrapper_class.forward

    @found_once
    def is_understood() -> bool:
        try:
            _check_against_peft(peft, wrapper_class, own_forward)
        except Exception as error:  # Another release may differ in any way.
            warnings.warn(f"moeroute leaves LoRA on experts to peft {peft.__version__}: {error!r}", stacklevel=1)
            return False
        return True

    @functools.wraps(own_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(self) is wrapper_class and "adapter_names" not in kwargs and _wraps_ours(self) and is_understood():
            name, adapters = self.parameter_name, kwargs.get("adapters", {})
            if name in _PROJECTIONS and name not in adapters and (lora := _low_rank(self)) is not None:
                kwargs["adapters"] = {name: lora, **adapters}
                return submodule_of(self, "base_layer")(x, *args, **kwargs)
        return own_forward(self, x, *args, **kwargs)

    wrapper_class.forward = forward


def _wraps_ours(wrapper: Any) -> bool:
    module = private.unadapted(wrapper)
    return (experts.reaches_us(module) or llama4.reaches_us(module)) and mixins.runs_its_class(module)


def _low_rank(wrapper: Any) -> LoRA | None:
    """What the active adapters add to the parameter. None where they add nothing, or more than `scale * b @ a`."""
    if wrapper.disable_adapters or wrapper.merged or wrapper.lora_variant:
        return None
    firsts, seconds, loras = submodule_of(wrapper, "lora_A"), submodule_of(wrapper, "lora_B"), []
    for name in wrapper.active_adapters:
        if name not in firsts:
            continue
        if wrapper.lora_bias[name] or type(submodule_of(wrapper, "lora_dropout")[name]) is not nn.Identity:
            return None
        first, second = parameter_of(firsts[name], "weight"), parameter_of(seconds[name], "weight")
        # The first has the experts outermost along its ranks, and the second has them innermost.
        a = first.reshape(wrapper.num_experts, -1, first.shape[1])
        b = second.reshape(second.shape[0], -1, wrapper.num_experts).permute(2, 0, 1)
        if not private.takes_last_axis_for_input(wrapper):
            a, b = b.mT, a.mT
        loras.append(LoRA(a, b, wrapper.scaling[name]))
    if len(loras) < 2:
        return loras[0] if loras else None
    return LoRA(torch.cat([lora.a for lora in loras], 1), torch.cat([lora.b * lora.scale for lora in loras], 2), 1.0)


class _Probe(nn.Module):
    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.down_proj, self.is_transposed = nn.Parameter(torch.zeros(3, 4, 5)), is_transposed

    def forward(self, x: Tensor, *, adapters: Tensor) -> Tensor:
        return self.down_proj + adapters


def _check_against_peft(peft: Any, wrapper_class: Any, own_forward: Callable[..., Tensor]) -> None:
    """Raises unless PEFT's wrapper adds what `_low_rank` says, and passes our argument on."""
    config, one = peft.LoraConfig(target_parameters=["down_proj"], init_lora_weights=False), torch.ones(())
    for is_transposed in (False, True):
        with torch.random.fork_rng(devices=[]):  # Recomputation must draw the numbers that its forward pass drew.
            wrapper = wrapper_class(_Probe(is_transposed), "one", "down_proj", config=config, r=2, lora_alpha=3)
            wrapper.update_layer("two", r=6, lora_alpha=1, config=config)
        wrapper.double()
        for active in (["one"], ["one", "two"]):
            wrapper.set_adapter(active)
            lora: Any = _low_rank(wrapper)
            torch.testing.assert_close(own_forward(wrapper, one, adapters=one), lora.scale * lora.b @ lora.a + one)
