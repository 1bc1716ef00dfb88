"""`gate` against transformers' routers, and which routers `patch` may replace."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from moeroute import Groups, gate, hf
from support.hf import tiny_model
from support.layers import assert_matches, batch, each_device

WIDE = {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3, "num_hidden_layers": 1}


def by_expert(weights, ids, experts):
    """Routers list a token's experts in different orders."""
    return weights.new_zeros(len(ids), experts).scatter(1, ids.long(), weights)


@each_device
@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("mixtral", {}, {"renormalize": True}),
        ("qwen3_moe", {"norm_topk_prob": True}, {"renormalize": True}),
        ("qwen3_moe", {"norm_topk_prob": False}, {}),
        ("gpt_oss", {}, {"renormalize": True}),
        ("deepseek_v2", {"topk_method": "greedy"}, {"scale": 16.0}),
        ("deepseek_v2", WIDE, {"scale": 16.0, "groups": Groups(8, 3, 1)}),
        ("deepseek_v3", WIDE, {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "groups": Groups(8, 3, 2)}),
    ],
)
def test_gate_matches_the_router_module(device, family, config, options):
    block = tiny_model(family, device, **config).model.layers[0].mlp
    router = block.router if family == "gpt_oss" else block.gate
    logits, weights, ids = router(batch(500, 32, device=device)[0])
    choice = gate(logits, router.top_k, bias=getattr(router, "e_score_correction_bias", None), **options)
    assert torch.equal(choice.expert_ids.sort().values.long(), ids.sort().values)
    ours, theirs = by_expert(*choice, logits.shape[1]), by_expert(weights, ids, logits.shape[1])
    assert_matches(ours, theirs)
    grad = torch.randn_like(ours)
    assert_matches(*(torch.autograd.grad(mixture, logits, grad)[0] for mixture in (ours, theirs)))


def linear(router, x):
    return x @ router.weight.T


def softmax(router, logits):
    return logits.softmax(-1)


def top(router, scores):
    return scores.topk(router.top_k)


class MixtralTopKRouter(nn.Module):
    """A name that proves nothing, on a router made of three replaceable steps."""

    def __init__(self, project=linear, score=softmax, choose=top):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.top_k = nn.Parameter(torch.randn(8, 32) / 4), 2
        self.register_buffer("bias", torch.randn(8))
        self.project, self.score, self.choose, self.history = project, score, choose, []

    def forward(self, x):
        logits = self.project(self, x)
        return logits, *self.choose(self, self.score(self, logits))


def patch_with(router):
    """The reason why `patch` skipped the router, or None."""
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.model.layers[0].mlp.gate = router
    return hf.patch(model).skipped.get("model.layers.0.mlp.gate")


def choose_by(rating):
    def choose(router, scores):
        ids = rating(router, scores).topk(2).indices
        return scores.gather(1, ids), ids

    return choose


def reweigh(change):
    def choose(router, scores):
        weights, ids = top(router, scores)
        return change(weights), ids

    return choose


def keep_groups(scores, filler, rate=lambda grouped: grouped.max(-1).values):
    ratings = rate(scores.view(-1, 4, 2))
    kept = torch.zeros_like(ratings).scatter_(1, ratings.topk(2).indices, 1)
    return scores.masked_fill(~kept.unsqueeze(-1).expand(-1, 4, 2).reshape(-1, 8).bool(), filler)


def edit_through_a_view(router, logits):
    scores = logits.softmax(-1).clone()
    scores[:, 0].zero_()
    return scores


def edit_through_out(router, logits):
    scores = logits.softmax(-1).clone()
    torch.neg(logits[:, 0], out=scores[:, 0])
    return scores


def count_in_a_buffer(router, logits):
    router.bias += 1
    return logits.softmax(-1)


def remember(router, logits):
    router.last = logits
    return logits.softmax(-1)


SAME = {
    "plain": {},
    "logit bias": {"project": lambda r, x: functional.linear(x.float(), r.weight.float(), r.bias.float())},
    "selection bias": {"score": lambda r, z: z.sigmoid(), "choose": choose_by(lambda r, s: s + r.bias)},
    "groups": {"choose": choose_by(lambda r, s: keep_groups(s + r.bias, -torch.inf))},
    "divided": {"choose": reweigh(lambda w: w / w.sum(1, keepdim=True) / 4)},
}
DIFFERENT = {
    "soft-capped": ({"project": lambda r, x: 30 * (linear(r, x) / 30).tanh()}, "not a linear map"),
    "normalised tokens": ({"project": lambda r, x: linear(r, functional.normalize(x))}, "not a linear map"),
    "detached tokens": ({"project": lambda r, x: linear(r, x.detach())}, "not a linear map"),
    "temperature": ({"score": lambda r, z: (z / 1.001).softmax(-1)}, "softmax, sigmoid"),
    "softmax over tokens": ({"score": lambda r, z: z.softmax(0)}, "softmax, sigmoid"),
    "no gradient": ({"score": torch.no_grad()(softmax)}, "softmax, sigmoid"),
    "edited through a view": ({"score": edit_through_a_view}, "softmax, sigmoid"),
    "edited through out=": ({"score": edit_through_out}, "softmax, sigmoid"),
    "bias in the weights": ({"score": lambda r, z: z.sigmoid() + r.bias}, "softmax, sigmoid"),
    "noise in training": ({"score": lambda r, z: functional.dropout(z, 0.1, r.training).softmax(-1)}, "in training"),
    "by batch size": ({"score": lambda r, z: z.sigmoid() if len(z) > 999 else z.softmax(-1)}, "formula changes"),
    "by the data": ({"score": lambda r, z: z.sigmoid() if z.max() > 99 else z.softmax(-1)}, "without data"),
    "counts": ({"score": count_in_a_buffer}, "its own state"),
    "remembers": ({"score": remember}, "its own state"),
    "logs": ({"score": lambda r, z: r.history.append(z) or z.softmax(-1)}, "its own state"),
    "worst experts": ({"choose": lambda r, s: s.topk(2, largest=False)}, "not a top-k"),
    "doubled bias": ({"choose": choose_by(lambda r, s: s.add(r.bias, alpha=2))}, "softmax, sigmoid"),
    "groups dropped to 0": ({"choose": choose_by(lambda r, s: keep_groups(s + r.bias, 0.0))}, "can still win"),
    "groups by mean": ({"choose": choose_by(lambda r, s: keep_groups(s, 0.0, lambda g: g.mean(-1)))}, "best groups"),
    "large epsilon": ({"choose": reweigh(lambda w: w / (w.sum(-1, keepdim=True) + 1e-9))}, "epsilon"),
    "detached sum": ({"choose": reweigh(lambda w: w / w.sum(-1, keepdim=True).detach())}, "chosen experts' scores"),
    "softmax twice": ({"choose": reweigh(lambda w: w.softmax(-1))}, "chosen experts' scores"),
}


@pytest.mark.parametrize("steps", SAME.values(), ids=SAME)
def test_any_class_with_one_of_the_formulas_is_replaced(steps):
    router, x = MixtralTopKRouter(**steps), batch(50, 32)[0]
    expected = router(x)
    assert patch_with(router) is None
    assert isinstance(router, MixtralTopKRouter)
    router.score = None  # Its own forward would now fail.
    logits, weights, ids = router(x)
    assert_matches(logits, expected[0])
    assert_matches(by_expert(weights, ids, 8), by_expert(*expected[1:], 8))


@pytest.mark.parametrize(("steps", "reason"), DIFFERENT.values(), ids=DIFFERENT)
def test_a_near_miss_is_left_untouched(steps, reason):
    router = MixtralTopKRouter(**steps)
    attributes, bias = set(vars(router)), router.bias.clone()
    assert reason in patch_with(router)
    assert (type(router), set(vars(router)), router.history) == (MixtralTopKRouter, attributes, [])
    assert torch.equal(router.bias, bias)


def test_a_forward_that_another_library_wrapped_is_left_alone():
    router = MixtralTopKRouter()
    router.forward = torch.no_grad()(router.forward)
    assert "wrapped" in patch_with(router)


def test_later_changes_to_a_replaced_router_take_effect():
    router, x = MixtralTopKRouter(), torch.randn(5, 32)
    assert patch_with(router) is None
    router.weight = nn.Parameter(torch.randn(8, 32))
    assert_matches(router(x)[0], x @ router.weight.T)
    assert router(x.view(1, 5, 32))[2].shape == (1, 5, 2)
    router.top_k = 3
    assert router(x)[2].shape == (5, 3)


def test_a_replaced_router_still_refuses_what_its_own_code_refuses():
    router = MixtralTopKRouter()
    assert patch_with(router) is None
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        router(torch.randn(5, 64))
    with pytest.raises(RuntimeError, match="dtype"):
        router(torch.ones(5, 32, dtype=torch.int8))
