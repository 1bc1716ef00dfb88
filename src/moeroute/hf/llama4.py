"""Llama 4's block, which is outside transformers' experts interface.

It gives every expert every token, times a score that is zero unless the router chose that expert. An expert maps zero
to zero, with no gradient, so we run only the rows that were chosen.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moeroute.hf import mixins, private
from moeroute.hf.experts import Adapters, is_experts, projection
from moeroute.hf.gates import activation_name, formula_name
from moeroute.hf.taps import tap_of
from moeroute.hf.tracing import CASES, TOKENS, Term, Unrecognised, trace
from moeroute.ops.experts import apply_experts, run_experts
from moeroute.runtime.private import hooks_of, submodule_of


class SparseExperts(mixins.Mixin):
    def forward(
        self, hidden_states: Tensor, *, expert_ids: Tensor | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        """Rows [R, H] go to `expert_ids` [R]. Without those they come in a run of equal length for each expert."""
        if (tap := tap_of(self)) is not None:
            tap.record(self, hidden_states if expert_ids is None else expert_ids)
        if not reaches_us(self):
            return mixins.own_forward(self, hidden_states)
        up, down = (projection(self, name, True, False, adapters) for name in ("gate_up_proj", "down_proj"))
        experts, _, hidden = up.weight.shape
        rows = hidden_states.reshape(-1, hidden)
        activation = _activation(self)
        if expert_ids is None:
            runs = torch.arange(experts, device=rows.device)[:, None]
            # Through another activation a row of zeros may have a gradient.
            expert_ids = runs.where(rows.unflatten(0, (experts, -1)).any(2) | (activation is None), -1)
        ids = expert_ids.reshape(-1, 1)
        arguments = (rows, ids, torch.ones_like(ids, dtype=torch.float32), up, down)
        if activation is not None:
            return apply_experts(*arguments, activation=activation)

        def own_gate(projected: Tensor) -> Tensor:
            gate, linear = projected.unflatten(0, (experts, -1)).chunk(2, -1)
            return (linear * submodule_of(self, "act_fn")(gate)).flatten(0, 1)

        return run_experts(*arguments, own_gate)


class SparseBlock(mixins.Mixin):
    """Makes k rows a token, not E. Its own forward serves while a hook could tell the difference."""

    def forward(self, hidden_states: Tensor) -> Any:
        router_class, k = mixins.recipe_of(self) or (None, None)
        router, experts = submodule_of(self, "router"), submodule_of(self, "experts")
        scorer = _unhooked(router)
        if type(scorer) is not router_class or scorer.top_k != k or _activation(_unhooked(experts)) is None:
            return mixins.own_forward(self, hidden_states)
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = router(tokens)
        scores, ids = scores.topk(k)
        rows = scores[:, :, None] * tokens[:, None]
        routed = experts(rows.flatten(0, 1), expert_ids=ids.flatten()).view(rows.shape)
        output = submodule_of(self, "shared_expert")(tokens)
        return output + routed.sum(1, dtype=output.dtype), logits


def reaches_us(module: Any) -> bool:
    return isinstance(module, SparseExperts) and mixins.recipe_of(module) is not None


def _activation(experts: Any) -> str | None:
    return activation_name(submodule_of(experts, "act_fn")) if reaches_us(experts) else None


def _unhooked(module: Any) -> Any:
    """The module inside any of PEFT's wrappers, unless something on the way could read or change a call."""
    while mixins.runs_its_class(module) and all(private.only_records(hook) for hook in hooks_of(module)):
        if not private.adapts_a_parameter(module):
            return module
        module = module.base_layer
    return None


def servable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The experts modules that compute what Llama 4's do."""
    module: Any
    for name, module in model.named_modules():
        weights = {weight for weight, _ in module.named_parameters(recurse=False)}
        if weights == {"gate_up_proj", "down_proj"} and not is_experts(module) and _are_batched_experts(module):
            yield name, module


def fuse(experts: nn.Module, block: Any) -> None:
    mixins.mix_in(experts, SparseExperts)
    router = getattr(block, "router", None)
    if isinstance(router, nn.Module) and _is_sparse_block(block, router := private.unadapted(router)):
        mixins.mix_in(block, SparseBlock, (type(router), router.top_k))


def _are_batched_experts(module: Any) -> bool:
    if module.gate_up_proj.dim() != 3 or formula_name(getattr(module, "act_fn", None)) is None:
        return False
    experts, hidden, width = module.gate_up_proj.shape

    def formulas(tokens: int) -> list[list[Term]]:
        projected = ("bmm", ("reshape", TOKENS, (tokens, hidden)), ("state", "gate_up_proj"))
        gate, up = (("item", ("split", projected, width // 2, -1), half) for half in (0, 1))
        products = ("mul", up, ("tanh", gate)), ("mul", ("tanh", gate), up)
        return [[("reshape", ("bmm", product, ("state", "down_proj")), (hidden,))] for product in products]

    return all(
        _terms(module, (experts * tokens, hidden), dtype, training, act_fn=torch.tanh) in formulas(tokens)
        for tokens, dtype, training in CASES
    )


def _is_sparse_block(block: nn.Module, router: Any) -> bool:
    weight, k = getattr(router, "weight", None), getattr(router, "top_k", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        return False
    experts, hidden = weight.shape
    logits = ("mm", TOKENS, ("t", ("state", "weight")))
    best = ("best", logits, k)
    scores = ("sigmoid", ("scatter", ("full", (experts,), -math.inf), best, ("gather", logits, best)))

    # Each layer's stub is an operator that the block has no other use for.
    def route(tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens.cos().repeat(1, experts).narrow(1, 0, experts), tokens.sin()

    def formula(tokens: int) -> list[Term]:
        stubbed_scores = ("slice", ("repeat", ("cos", TOKENS), (1, experts)), 1, 0, experts)
        column = ("reshape", ("transpose", stubbed_scores, 0, 1), (1,))
        routed = ("tanh", ("mul", ("repeat", TOKENS, (experts, 1)), column))
        return [("add", ("exp", TOKENS), ("sum", ("reshape", routed, (tokens, hidden)), (0,))), ("sin", TOKENS)]

    stubs = {"router": route, "experts": torch.tanh, "shared_expert": torch.exp}
    return all(
        _terms(router, (tokens, hidden), dtype, training) == [scores, logits]
        and _terms(block, (1, tokens, hidden), dtype, training, **stubs) == formula(tokens)
        for tokens, dtype, training in CASES
    )


def _terms(module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, training: bool, **stubs: Any) -> list[Term]:
    if not mixins.runs_its_class(module):
        return []
    try:
        return [term for term, _ in trace(module, shape, dtype, training, stubs=stubs | mixins.RESTORED)]
    except Unrecognised:
        return []
