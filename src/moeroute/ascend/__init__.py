"""torch_npu's MoE routing functions, for code written for Ascend: `import moeroute.ascend as torch_npu`."""

from moeroute.ascend.torch_npu import (
    npu_moe_compute_expert_tokens,
    npu_moe_finalize_routing,
    npu_moe_gating_top_k,
    npu_moe_gating_top_k_softmax,
    npu_moe_init_routing,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)

__all__ = [
    "npu_moe_compute_expert_tokens",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
]
