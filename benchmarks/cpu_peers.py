"""Other libraries' experts on the CPU. Each is a peer if it is installed."""

import importlib.util
from functools import partial

import torch

from moeroute.bench import Peer


def transformers_experts(batch, implementation="grouped_mm"):
    """Qwen3-MoE's experts module. By default it runs `grouped_mm_experts_forward`, as transformers does on a CPU."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    model = batch.model
    config = Qwen3MoeConfig(
        num_experts=model.experts, hidden_size=model.hidden, moe_intermediate_size=model.intermediate
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    return partial(
        _forward, module, batch.tokens, batch.ids.long(), batch.weights.to(batch.case.dtype), *batch.projections
    )


def _forward(module, tokens, ids, weights, gate_up_proj, down_proj):
    vars(module).update(gate_up_proj=gate_up_proj, down_proj=down_proj)
    return module(tokens, ids, weights)


def _zentorch_moe(tokens, gate_up_proj, down_proj, weights, ids):
    out = torch.zeros_like(tokens)
    torch.ops.zentorch.zentorch_fused_moe(out, tokens, gate_up_proj, down_proj, None, None, weights, ids, False, "silu")
    return out


def zentorch_experts(batch):
    if batch.case.backward:
        return None
    import zentorch  # noqa: F401

    return partial(_zentorch_moe, batch.tokens, *batch.projections, batch.weights, batch.ids)


PEERS = [Peer("transformers", ["experts"], transformers_experts), Peer("zentorch", ["experts"], zentorch_experts)]
INSTALLED = [peer for peer in PEERS if importlib.util.find_spec(peer.name)]
