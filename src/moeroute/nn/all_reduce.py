"""Every rank has the same tokens: each applies its own experts, and the partial outputs are added."""

import functools
from typing import Any

import torch
from torch import Tensor, distributed

from moeroute.nn.agreement import Pass, Stage, as_bits, check_same, checksum
from moeroute.nn.dispatcher import Dispatcher, OwnExperts, with_backward
from moeroute.runtime.checks import needs_gradient
from moeroute.runtime.private import is_plain


class AllReduce(Dispatcher):
    mode = "all_reduce"

    def run(self, call: Pass, own: OwnExperts, tokens: Tensor, ids: Tensor, weights: Tensor, learns: bool) -> Tensor:
        needs = needs_gradient(tokens), needs_gradient(weights)
        fields = {"token_count": len(tokens), "same_needs": as_bits(*needs, learns), "tokens": checksum(tokens)}
        fields["routing"] = checksum(torch.cat([ids.view(torch.int16), weights.detach().view(torch.int16)], 1))
        add_up = functools.partial(_sums, call, Stage.BACKWARD_TO_THE_TOKENS)
        tokens, weights = with_backward(add_up, [tokens, weights], [tokens, weights])
        partial = own(tokens, ids, weights)

        def pass_on(grads: list[Tensor]) -> list[Tensor]:
            """There is one loss, of which every rank has a copy, so its gradient needs no sum."""
            call.meet(Stage.BACKWARD_TO_THE_EXPERTS, gradient=checksum(grads[0]))
            return grads

        return with_backward(pass_on, [partial], _sums(call, call.forward, [partial.detach()], **fields))[0]

    def count_losses(self) -> int:
        return self.mesh.size() // self.mesh.size(-1)

    def averages_like(self, ranks: frozenset[int]) -> bool:
        """One rank of each copy will do, since the others have the same loss."""
        copies = self.mesh.mesh[..., self.mesh.get_local_rank(self.mesh.ndim - 1)]
        return super().averages_like(ranks) or ranks == set(copies.flatten().tolist())

    def check_replicated(self, tensors: dict[str, Tensor]) -> None:
        """A pass would find this out too, but not before the data are loaded."""
        sums = {name: int(checksum(x)) if is_plain(x) and not x.is_meta else ... for name, x in tensors.items()}
        advice = f' as a checksum: for mode="{self.mode}" seed the ranks alike, or load the layer first'
        check_same(sums, self.mesh.get_all_groups(), advice)


def _sums(call: Pass, stage: Stage, tensors: list[Tensor], **fields: Any) -> list[Tensor]:
    """Of each tensor over the ranks. A single small one travels with the stamp."""
    first, *others = tensors
    is_small = not others and 0 < first.nbytes <= call.least_room
    parcels = call.meet(stage, first if is_small else None, **fields)
    if is_small and parcels is not None:
        return [parcels.view(first.dtype)[:, : first.numel()].sum(0, dtype=first.dtype).view(first.shape)]
    totals = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    for work in [distributed.all_reduce(total, group=call.group, async_op=True) for total in totals]:
        work.wait()
    return totals
