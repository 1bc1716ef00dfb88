"""Lets `nn.init` draw sharded experts on the CPU, where DTensor gives ranks that are seeded alike the same numbers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from moeroute.nn.guards import is_a_part


@functools.cache
def install() -> None:
    for name in ("uniform_", "normal_"):  # Every random initialiser of a stack of matrices ends in one of these.
        setattr(DTensor, name, _by_share(getattr(DTensor, name)))


def _by_share(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw(self: DTensor, *args: Any, generator: torch.Generator | None = None, **options: Any) -> Tensor:
        if not (self.is_cpu and is_a_part(self)):
            return fill(self, *args, generator=generator, **options)
        mesh = self.device_mesh
        seed = int(torch.randint(2**31, (), generator=generator, device="cpu")) + mesh.get_local_rank(mesh.ndim - 1)
        fill(self.to_local(), *args, generator=torch.Generator().manual_seed(seed), **options)
        increment_version(self)
        return self

    return draw
