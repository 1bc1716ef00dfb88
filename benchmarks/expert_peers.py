"""Other libraries' experts. Each is a peer if it is installed."""

import functools
import importlib.util
from functools import partial

import torch

from moeroute.bench import Peer


def as_parameter(weights, batch):
    return torch.nn.Parameter(weights, requires_grad=batch.case.backward and not batch.case.format)


def transformers_experts(batch, implementation="grouped_mm"):
    """Qwen3-MoE's experts module. By default it runs `grouped_mm_experts_forward`, as transformers does on a CPU."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    _, experts, _, hidden, width, *_ = batch.model
    config = Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=width)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (as_parameter(weights, batch) for weights in batch.floating_projections)
    return partial(_forward, batch.tokens, batch.ids.long(), batch.weights.to(batch.case.dtype), module)


def _forward(tokens, ids, weights, module):
    return module(tokens, ids, weights)


@functools.lru_cache(maxsize=1)
def _zentorch_weights(case):
    """zentorch repacks weights in place and remembers them by address, so each case gives it fresh copies."""
    import zentorch

    torch.ops.zentorch.zentorch_flush_moe_weight_cache()
    zentorch._C.clear_weight_cache()
    return functools.cache(torch.clone)


def _zentorch_moe(tokens, gate_up_proj, down_proj, weights, ids):
    out = torch.zeros_like(tokens)
    torch.ops.zentorch.zentorch_fused_moe(out, tokens, gate_up_proj, down_proj, None, None, weights, ids, False, "silu")
    return out


def zentorch_experts(batch):
    if batch.case.backward or batch.case.format:
        return None
    projections = map(_zentorch_weights(batch.case), batch.projections)
    return partial(_zentorch_moe, batch.tokens, *projections, batch.weights, batch.ids)


PEERS = [Peer("transformers", ["experts"], transformers_experts), Peer("zentorch", ["experts"], zentorch_experts)]
INSTALLED = [peer for peer in PEERS if importlib.util.find_spec(peer.name)]
