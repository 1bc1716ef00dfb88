"""One expert-parallel MoE block in torch_npu's names, forward and backward, checked against `moeroute.MoE`.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/ascend_block.py
"""

import os
from typing import Annotated

import torch
import typer
from torch import distributed

import moeroute
import moeroute.ascend as torch_npu

HIDDEN, INTERMEDIATE, EXPERTS, K = 32, 16, 8, 2


def local_output(x, router, w13, w2, first):
    """What the experts from `first` on add to each token. `w13` is [experts, H, 2I] and `w2` [experts, I, H]."""
    probs, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(x @ router.T, None, K)
    rows, row_idx, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x,
        ids,
        expert_num=EXPERTS,
        active_expert_range=[first, first + len(w13)],
        expert_tokens_num_flag=True,
        expert_tokens_num_type=1,
    )
    groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    (rows,) = torch_npu.npu_grouped_matmul([rows], [w13], **groups)
    (rows,) = torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(rows)], [w2], **groups)
    # The slots of other ranks' experts have the row -1, which is outside the range.
    return moeroute.moe_token_unpermute_with_ep(rows, row_idx, probs, K, (0, len(rows)))


def check_block(tokens):
    """Every rank has all the tokens and some of the experts. Returns the largest difference from the layer."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    mine = slice(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
    torch.manual_seed(0)
    layer = moeroute.MoE(HIDDEN, INTERMEDIATE, EXPERTS, K, renormalize=False)
    x, incoming = torch.randn(tokens, HIDDEN, requires_grad=True), torch.randn(tokens, HIDDEN)
    leaves = x, layer.router_weight, layer.gate_up_proj, layer.down_proj

    output = local_output(x, layer.router_weight, layer.gate_up_proj[mine].mT, layer.down_proj[mine].mT, mine.start)
    results = output.detach(), *torch.autograd.grad(output, leaves, incoming)
    for result in results:
        distributed.all_reduce(result)

    output = layer(x)
    expected = output.detach(), *torch.autograd.grad(output, leaves, incoming)
    torch.testing.assert_close(results, expected)
    return max((result - wanted).abs().max().item() for result, wanted in zip(results, expected, strict=True))


def main(tokens: Annotated[int, typer.Option(min=1)] = 64):
    if "LOCAL_RANK" not in os.environ:
        raise typer.BadParameter("start this with torchrun")
    distributed.init_process_group("gloo")
    difference = check_block(tokens)
    if distributed.get_rank() == 0:
        print(f"The output and all gradients match MoE's, to {difference:.1e}.")
    distributed.barrier()  # Or one rank could exit while gloo's threads still hold its tensors.
    distributed.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
