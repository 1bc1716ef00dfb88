"""What multiplies: projections, experts, the layer and patched models, each beside PyTorch or transformers."""

import copy
import functools
from functools import partial

import torch
from torch.nn import functional

import moeroute
import moeroute.hf
from entry_points import porting_peers
from entry_points.registry import PEERS, WORKLOADS, add, add_like
from expert_peers import as_parameter, transformers_experts
from moeroute.bench import Batch, Case, Model, Peer, Workload, formulations, workloads
from moeroute.verify import accuracy, formulas

_RANK = 8


def grouped_linear_arguments(batch):
    return batch.rows, batch.projections[0], batch.plan.offsets


def looped_linear(rows, weight, offsets):
    sizes = offsets.diff(prepend=offsets.new_zeros(1))
    return porting_peers.grouped_matmul(rows, weight.mT, sizes)


def grouped_mm(rows, weight, offsets):
    return functional.grouped_mm(rows, weight.mT, offs=offsets)


def lora_arguments(batch):
    """The weights are frozen, so they are no arguments of their own."""
    experts, n, k = batch.projections[0].shape
    a, b = batch.activation("a", experts, _RANK, k) * k**-0.5, batch.activation("b", experts, n, _RANK) / _RANK
    return batch.tokens, batch.ids, batch.weights, a, b, batch.projections


def our_lora(tokens, ids, weights, a, b, projections):
    adapted = moeroute.Projection(projections[0], lora=moeroute.LoRA(a, b))
    return moeroute.apply_experts(tokens, ids, weights, adapted, projections[1])


def lora(tokens, ids, weights, a, b, projections):
    """As PEFT does it, with a delta for every expert."""
    return formulations.looped_experts(tokens, ids, weights, projections[0].baddbmm(b, a), projections[1])


def call(tokens, module):
    return module(tokens)


def layer_arguments(batch):
    _, experts, k, hidden, width, renormalize, _ = batch.model
    layer = moeroute.MoE(hidden, width, experts, k, renormalize=renormalize, device="meta")
    weights = (batch.activation("router", experts, hidden) * hidden**-0.5, *batch.projections)
    layer.router_weight, layer.gate_up_proj, layer.down_proj = (as_parameter(x, batch) for x in weights)
    return batch.tokens, layer


def layer(experts, tokens, layer):
    logits = torch.nn.functional.linear(tokens.float(), layer.router_weight.float())
    weights, ids = formulations.topk_softmax(logits, layer.k, layer.renormalize)
    return experts(tokens, ids, weights, layer.gate_up_proj, layer.down_proj)


def judge_layer(batch, result):
    tokens, layer = layer_arguments(batch)
    tokens = workloads.sample(tokens, 2)
    weights, ids = formulas.gate(tokens.double() @ layer.router_weight.double().T, layer.k, **batch.options)
    exact = formulas.apply_experts(tokens, ids, weights, *batch.projections)
    return accuracy.judge_by_row(workloads.sample(result, 2), exact)


def models(batch):
    """One layer of Qwen3-MoE, as it is and patched. They share their weights."""
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    _, experts, k, hidden, width, renormalize, _ = batch.model
    mixture = {"num_experts": experts, "num_experts_per_tok": k, "moe_intermediate_size": width}
    attention = {"num_attention_heads": -(-hidden // 256) * 2, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3MoeConfig(
        vocab_size=8, hidden_size=hidden, num_hidden_layers=1, norm_topk_prob=renormalize, **mixture, **attention
    )
    torch.manual_seed(0)
    model = Qwen3MoeModel(config).to(batch.case.dtype).requires_grad_(batch.case.backward)
    model.embed_tokens.requires_grad_(False)
    patched = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    moeroute.hf.patch(patched)
    return model, patched


def run_model(tokens, model):
    """In sequences short enough that attention does not hide the rest."""
    length = next(length for length in range(128, 0, -1) if len(tokens) % length == 0)
    return model(inputs_embeds=tokens.unflatten(0, (-1, length)), use_cache=False).last_hidden_state.flatten(0, 1)


def model_call(is_patched, batch):
    return partial(run_model, batch.tokens, batch.of_layer("models", lambda: models(batch))[is_patched])


def judge_model(batch, result):
    """As a whole, since a near tie may send a token another way."""
    return accuracy.judge_quantized(result.flatten(), model_call(False, batch)().flatten().double(), 0.05)


def dense_layers(batch):
    """A layer of `patch`'s making, given other weights, and a plain one."""
    weight = as_parameter(batch.projections[0].flatten(0, 1), batch)
    plain, patched = torch.nn.Linear(1, 1, bias=False), copy.deepcopy(_patched_layer())
    plain.weight = patched.weight = weight
    return plain, patched


@functools.cache
def _patched_layer():
    batch = Batch(Case("model", Model.unnamed(2, 1, 8, 8), 1), torch.device("cpu"), 0, {})
    return models(batch)[1].layers[0].self_attn.q_proj


def dense_call(is_patched, batch):
    return partial(call, batch.tokens, batch.of_layer("dense", lambda: dense_layers(batch))[is_patched])


def judge_dense(batch, result):
    exact = workloads.sample(batch.tokens, 2).double() @ batch.projections[0].flatten(0, 1).double().T
    return accuracy.judge_by_row(workloads.sample(result, 2), exact)


add("grouped_linear", moeroute.grouped_linear, looped_linear, grouped_linear_arguments)
PEERS.append(Peer("grouped_mm", ["grouped_linear"], lambda b: partial(grouped_mm, *grouped_linear_arguments(b))))
add("lora", our_lora, lora, lora_arguments)
PEERS.append(Peer("transformers", ["experts"], transformers_experts))
add_like("quantized", "experts", WORKLOADS["experts"].prepare)
add_like("hf", "experts", partial(transformers_experts, implementation="moeroute"))
WORKLOADS["layer"] = WORKLOADS["experts"]._replace(
    prepare=lambda b: partial(call, *layer_arguments(b)), judge=judge_layer
)
PEERS += [
    Peer("grouped_mm", ["layer"], lambda b: partial(layer, formulations.grouped_experts, *layer_arguments(b))),
    Peer("expert loop", ["layer"], lambda b: partial(layer, formulations.looped_experts, *layer_arguments(b))),
]


for name, prepare, judge in ("dense", dense_call, judge_dense), ("model", model_call, judge_model):
    WORKLOADS[name] = Workload(partial(prepare, True), judge, calls_per_pass=2)
    PEERS.append(Peer("unpatched", [name], partial(prepare, False)))
