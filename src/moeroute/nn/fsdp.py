"""Finds the ranks of the FSDP round a layer, which leaves no mark on one whose parameters it ignores."""

from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard

from moeroute.nn.dispatcher import ranks_of
from moeroute.runtime import private


class FsdpWatch:
    """Of one layer. `ranks` is None while no FSDP is known to enclose it."""

    def __init__(self) -> None:
        self.ranks: frozenset[int] | None = None
        self._searched = 0

    def search(self, experts: Tensor) -> None:
        """It looks again only when more has been wrapped. Inner modules were wrapped first, and so come first."""
        if self.ranks is not None or len(composed := private.composed_modules()) == self._searched:
            return
        self._searched = len(composed)
        wrapped: list[Any] = [module for module in composed if isinstance(module, FSDPModule)]
        enclosing = (module for module in wrapped if any(held is experts for held in module.parameters()))
        # One with no parameters of its own leaves the averaging to those inside it.
        inner = (module for outer in enclosing for module in outer.modules() if isinstance(module, FSDPModule))
        states = map(fully_shard.state, inner)  # type: ignore[attr-defined]
        if (mesh := next((mesh for state in states for mesh in private.meshes_of_fsdp(state)), None)) is not None:
            self.ranks = ranks_of(mesh)
