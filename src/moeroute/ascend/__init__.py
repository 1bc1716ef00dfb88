"""torch_npu's MoE functions, for code written for Ascend: `import moeroute.ascend as torch_npu`."""

from moeroute.ascend.gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax, npu_moe_gating_top_k_softmax_v2
from moeroute.ascend.grouped_matmul import npu_grouped_matmul
from moeroute.ascend.init_routing import npu_moe_init_routing_v2
from moeroute.ascend.permutation import (
    npu_moe_compute_expert_tokens,
    npu_moe_finalize_routing,
    npu_moe_init_routing,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)
from moeroute.ascend.routing_map import npu_moe_token_permute_with_routing_map, npu_moe_token_unpermute_with_routing_map
from moeroute.ascend.swiglu import npu_clipped_swiglu, npu_swiglu

__all__ = [
    "npu_clipped_swiglu",
    "npu_grouped_matmul",
    "npu_moe_compute_expert_tokens",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_gating_top_k_softmax_v2",
    "npu_moe_init_routing",
    "npu_moe_init_routing_v2",
    "npu_moe_token_permute",
    "npu_moe_token_permute_with_routing_map",
    "npu_moe_token_unpermute",
    "npu_moe_token_unpermute_with_routing_map",
    "npu_swiglu",
]
