"""The GPU benchmark's work on a whole MoE block of a transformers model, patched and not."""

from functools import partial

import torch

from expert_peers import as_parameter
from moeroute.bench import Peer, Workload
from moeroute.bench.workloads import sample
from moeroute.verify import accuracy, formulas

_JUDGED_TOKENS = 2


def _block_tokens(batch):
    """The first E columns are the logits, exact and without ties, so that every contender chooses the same experts."""
    tokens = batch.tokens.clone()
    tokens[:, : batch.model.experts] = batch.logits.argsort().argsort() * (4 / batch.model.experts) - 2
    return tokens


def _block(batch, is_patched):
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    import moeroute.hf

    _, experts, k, hidden, width, renormalize, _ = batch.model
    sizes = {"num_experts": experts, "num_experts_per_tok": k, "hidden_size": hidden, "moe_intermediate_size": width}
    with torch.device("meta"):
        model = Qwen3MoeModel(Qwen3MoeConfig(**sizes, norm_topk_prob=renormalize, num_hidden_layers=1))
    block = model.layers[0].mlp
    block.gate.weight = as_parameter(torch.eye(experts, hidden, dtype=batch.case.dtype, device=batch.device), batch)
    block.experts.gate_up_proj, block.experts.down_proj = (as_parameter(x, batch) for x in batch.projections)
    if is_patched:
        moeroute.hf.patch(model)
    return partial(_through, _block_tokens(batch), block)


def _through(tokens, block):
    return block(tokens[None])[0]


def _judge_block(batch, result):
    tokens = sample(_block_tokens(batch), _JUDGED_TOKENS)
    weights, ids = formulas.gate(tokens[:, : batch.model.experts], batch.model.k, **batch.options)
    exact = formulas.apply_experts(tokens, ids, weights, *batch.projections)
    return accuracy.judge_by_row(sample(result, _JUDGED_TOKENS), exact)


PATCHED_BLOCK = Workload(partial(_block, is_patched=True), _judge_block, calls_per_pass=4)
UNPATCHED_BLOCK = Peer("transformers", ["block"], partial(_block, is_patched=False))
