"""Other libraries' routing kernels as peers. Each is optional, and only its kernels are loaded."""

import importlib
import importlib.metadata
import importlib.util
import sys
from functools import partial
from pathlib import Path

import torch
import triton

from moeroute.bench import Peer


def _spec(package):
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return spec


def _tune_briefly(*modules):
    """At Triton's default of 125 ms for each configuration, tuning would take longer than the whole benchmark."""
    for module in modules:
        for kernel in vars(module).values():
            if isinstance(kernel, triton.runtime.Autotuner):
                kernel.do_bench = partial(triton.testing.do_bench, warmup=1, rep=5)


def _integers(like, *shape):
    return torch.empty(shape, dtype=torch.int32, device=like.device)


def _forward_only(prepare):
    return lambda batch: None if batch.case.backward else prepare(batch)


def _vllm_gate(logits, k, renormalize, bias=None, groups=None, scale=1.0, **_):
    if groups is not None:
        return torch.ops._moe_C.grouped_topk(logits, groups.count, groups.keep, k, renormalize, scale, bias, 1)
    weights = torch.empty(logits.shape[0], k, device=logits.device)
    ids, sources = _integers(logits, *weights.shape), _integers(logits, *weights.shape)
    torch.ops._moe_C.topk_softmax(weights, ids, sources, logits, renormalize, None, None)
    return weights, ids


def _vllm_scratch(batch):
    """The buffers that vLLM keeps from call to call."""
    (count, k), experts = batch.ids.shape, batch.model.experts
    sort_bytes = torch.ops._moe_C.moe_permute_sort_workspace_size(count * k, experts)
    return (
        torch.arange(count * k, dtype=torch.int32, device=batch.device).view(count, k),
        torch.empty(experts + 1, dtype=torch.int64, device=batch.device),
        _integers(batch.ids, count, k),
        _integers(batch.ids, count * k),
        torch.empty(sort_bytes, dtype=torch.int8, device=batch.device),
        *_integers(batch.ids, 3, count, k),
    )


def _vllm_permute(tokens, ids, scratch):
    slots, offsets, slot_to_row, *rest = scratch
    experts, rows = offsets.shape[0] - 1, tokens.new_empty(ids.numel(), tokens.shape[1])
    torch.ops._moe_C.moe_permute_with_scratch(
        tokens, ids, slots, None, experts, experts, ids.shape[1], rows, offsets, slot_to_row, *rest
    )
    return rows, slot_to_row


def _vllm_unpermute(rows, slot_to_row, weights):
    out = rows.new_empty(weights.shape[0], rows.shape[1])
    torch.ops._moe_C.moe_unpermute(rows, weights, slot_to_row, None, weights.shape[1], out)
    return out


def _vllm_path(logits, tokens, k, options, scratch):
    weights, ids = _vllm_gate(logits, k, **options)
    return _vllm_unpermute(*_vllm_permute(tokens, ids, scratch), weights)


def vllm():
    torch.ops.load_library(Path(_spec("vllm").submodule_search_locations[0], "_moe_C_stable_libtorch.abi3.so"))
    works = {
        "gate": lambda b: partial(_vllm_gate, b.logits, b.model.k, **b.options),
        "permute": lambda b: partial(_vllm_permute, b.tokens, b.ids, _vllm_scratch(b)),
        "unpermute": lambda b: partial(_vllm_unpermute, b.rows, b.plan.slot_to_row, b.weights),
        "path": lambda b: partial(_vllm_path, b.logits, b.tokens, b.model.k, b.options, _vllm_scratch(b)),
    }
    return [Peer("vLLM", [work], _forward_only(prepare)) for work, prepare in works.items()]


def sglang():
    sys.modules.setdefault("sglang", importlib.util.module_from_spec(_spec("sglang")))  # Not run: it loads the server.
    fused_gate = importlib.import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate

    def prepare(batch):
        groups, options = batch.model.groups, batch.options
        if groups is None:
            return partial(fused_gate, batch.logits, None, batch.model.k, "softmax", renormalize=options["renormalize"])
        return partial(
            fused_gate,
            *(batch.logits, options["bias"], batch.model.k, "sigmoid"),
            routed_scaling_factor=options["scale"],
            apply_routed_scaling_factor_on_output=True,
            num_expert_group=groups.count,
            topk_group=groups.keep,
        )

    return [Peer("SGLang", ["gate"], _forward_only(prepare))]


def liger():
    kernels = importlib.import_module("liger_kernel.ops.fused_moe")
    _tune_briefly(kernels)

    def permute(tokens, ids, experts):
        return tokens.index_select(0, kernels.compute_routing_metadata(ids, experts)[2])

    def unpermute(batch):
        weights, index = batch.weights.flatten(), batch.plan.slot_to_row.flatten()
        return partial(kernels._token_aggregation, batch.rows, weights, index, *batch.ids.shape, batch.model.hidden)

    return [
        Peer("Liger", ["permute"], _forward_only(lambda b: partial(permute, b.tokens, b.ids, b.model.experts))),
        Peer("Liger", ["unpermute"], _forward_only(unpermute)),
    ]


def moe_ops():
    ops = importlib.import_module("moe_ops")
    _tune_briefly(ops.fused_topk_softmax_ops, ops.permute_ops, ops.unpermute_ops)

    def path(logits, tokens, k):
        weights, ids = ops.fused_topk_softmax(logits, k)
        rows, slot_to_row, *_ = ops.permute(tokens, ids, E=logits.shape[1])
        return ops.unpermute(rows, slot_to_row, weights, *ids.shape)

    def unpermute(batch):
        slot_to_row = ops.permute(batch.tokens, batch.ids, E=batch.model.experts)[1]
        return partial(ops.unpermute, batch.rows, slot_to_row, batch.weights, *batch.ids.shape)

    def renormalized_softmax_only(prepare):
        return lambda batch: prepare(batch) if batch.options == {"renormalize": True} else None

    works = {
        "gate": renormalized_softmax_only(lambda b: partial(ops.fused_topk_softmax, b.logits, b.model.k)),
        "permute": lambda b: partial(ops.permute, b.tokens, b.ids, E=b.model.experts),
        "unpermute": unpermute,
        "path": renormalized_softmax_only(lambda b: partial(path, b.logits, b.tokens, b.model.k)),
    }
    return [Peer("moe-ops", [work], prepare) for work, prepare in works.items()]


def installed_peers():
    """The peers that load, and for each library its version or why it is missing."""
    peers, versions = [], {}
    for name, load in {"vllm": vllm, "sglang": sglang, "liger-kernel": liger, "moe-ops": moe_ops}.items():
        try:
            versions[name] = importlib.metadata.version(name)
            peers += load()
        except (ImportError, OSError) as error:
            versions[name] = f"missing ({error})"
    return peers, versions
