"""Finds the ranks of the FSDP round a layer, which leaves no mark on one whose parameters it ignores."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard

from moeroute.nn.dispatcher import ranks_of
from moeroute.runtime import private

_WRAPPED = private.find("torch.distributed._composable_state:_module_state_mapping")


class FsdpWatch:
    """Of one layer. `ranks` is None while no FSDP is known to enclose it."""

    def __init__(self) -> None:
        self.ranks: frozenset[int] | None = None
        self._searched = 0

    def search(self, experts: Tensor) -> None:
        """It looks again only when more has been wrapped. Inner modules were wrapped first, and so come first."""
        if self.ranks is not None or not _WRAPPED or len(_WRAPPED) == self._searched:
            return
        self._searched = len(_WRAPPED)
        wrapped: list[Any] = [module for module in _WRAPPED if isinstance(module, FSDPModule)]
        enclosing = (module for module in wrapped if any(held is experts for held in module.parameters()))
        # One with no parameters of its own leaves the averaging to those inside it.
        groups = (group for outer in enclosing for module in outer.modules() for group in _parameter_groups(module))
        if (group := next(groups, None)) is not None:
            self.ranks = ranks_of(group.mesh_info.mesh)


def _parameter_groups(module: Any) -> list[Any]:
    if not isinstance(module, FSDPModule):
        return []
    state = vars(fully_shard.state(module))  # type: ignore[attr-defined]
    return [*filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")])]
