"""The GPU benchmark's further work on experts: with quantised weights, and in a block of a transformers model."""

import functools
import importlib.util
from functools import partial

import torch

import moeroute
from expert_peers import as_parameter
from moeroute.bench import WORKLOADS, Peer, Workload
from moeroute.bench.workloads import sample
from moeroute.ops.quantization import FORMATS
from moeroute.verify import accuracy, formulas

QUANTIZED = {f"experts_{format}": format for format in FORMATS}
_JUDGED_TOKENS = 2


@functools.lru_cache(maxsize=8)  # Both projections of each layer that a case takes in turn.
def _quantized(weight, format):
    return moeroute.quantize(weight, format)


@functools.lru_cache(maxsize=2)
def _dequantized(weight, format):
    return _quantized(weight, format).dequantize(weight.dtype)


def _with_frozen(convert, batch):
    """By keyword, so that the weights get no gradient."""
    gate_up_proj, down_proj = (convert(weight, QUANTIZED[batch.case.work]) for weight in batch.projections)
    frozen = {"gate_up_proj": gate_up_proj, "down_proj": down_proj}
    return partial(moeroute.apply_experts, batch.tokens, batch.ids, batch.weights, **frozen)


def _judge_quantized(batch, result):
    call = _with_frozen(_dequantized, batch)
    exact = formulas.apply_experts(*(sample(x, _JUDGED_TOKENS) for x in call.args), *call.keywords.values())
    return accuracy.judge_quantized(sample(result, _JUDGED_TOKENS), exact)


def _weights_as_rows(batch):
    """The weights of the experts in use, which are nearly all that few tokens move, in rows of the same bytes."""
    format, model = QUANTIZED.get(batch.case.work), batch.model
    size = sum((_quantized(weight, format) if format else weight).nbytes for weight in batch.projections)
    return size * batch.ids.unique().numel() // (model.experts * model.hidden * batch.case.dtype.itemsize)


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


_EXPERTS = WORKLOADS["experts"]
_QUANTIZED = _EXPERTS._replace(
    prepare=partial(_with_frozen, _quantized), judge=_judge_quantized, moved_rows=_weights_as_rows
)
EXPERT_WORKLOADS = dict.fromkeys(QUANTIZED, _QUANTIZED) | {
    "experts_floating": _EXPERTS._replace(moved_rows=_weights_as_rows),
    "block": Workload(partial(_block, is_patched=True), _judge_block, calls_per_pass=4),
}
EXPERT_PEERS = [
    Peer("dequantised", QUANTIZED, partial(_with_frozen, _dequantized)),
    Peer("transformers", ["block"], partial(_block, is_patched=False)),
]
HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
