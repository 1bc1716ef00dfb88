"""A dense float64 MoE to test the layers against."""

import pytest
import torch
from torch.nn import functional

import moeroute

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
each_device = pytest.mark.parametrize("device", DEVICES)
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}

_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}
_ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": lambda x: x.clamp(min=0),
}


def make_layer(experts=8, k=2, hidden=16, width=8, device="cpu", **options):
    """The same layer for the same arguments, in any process."""
    torch.manual_seed(0)
    layer = moeroute.MoE(hidden, width, experts, k, **{"renormalize": True} | options)
    if layer.selection_bias is not None:
        layer.selection_bias.uniform_(-0.2, 0.2)
    return layer.to(device)


def dense_choice(layer, scores):
    rating = scores if layer.selection_bias is None else scores + layer.selection_bias.cpu()
    if layer.groups is not None:
        count, keep, top = layer.groups
        grouped = rating.unflatten(1, (count, -1))
        rank = grouped.topk(top).values.sum(-1).argsort(descending=True).argsort()
        rating = grouped.masked_fill((rank >= keep).unsqueeze(-1), -torch.inf).flatten(1)
    return rating.argsort(descending=True, stable=True)[:, : layer.k]


def dense_moe(layer, x, grad, expert_ids=None, kept=None):
    """Every expert on every token of `x` [T, H]. Gives the output, and the gradients of (output * grad).sum()."""
    leaves = {name: value.detach().cpu().double().requires_grad_() for name, value in layer.named_parameters()}
    leaves["x"] = x = x.detach().cpu().double().requires_grad_()
    scores = _SCORES[layer.scoring](x @ leaves["router_weight"].T)
    expert_ids = dense_choice(layer, scores) if expert_ids is None else expert_ids.cpu().long()
    weights = scores.gather(1, expert_ids)
    weights = layer.scale * (weights / weights.sum(1, keepdim=True) if layer.renormalize else weights)
    mixture = torch.zeros_like(scores).scatter_add(1, expert_ids, weights if kept is None else weights * kept)
    gate, up = torch.einsum("th,eih->tei", x, leaves["gate_up_proj"]).chunk(2, -1)
    output = torch.einsum("te,tei,ehi->th", mixture, _ACTIVATIONS[layer.activation](gate) * up, leaves["down_proj"])
    gradients = torch.autograd.grad(output, list(leaves.values()), grad.cpu().double())
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def run_layer(layer, x, grad, *args, **kwargs):
    """What `dense_moe` gives, from the layer."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    output = layer(x, *args, **kwargs)
    output.backward(grad)
    gradients = {name.rpartition(".")[2]: value.grad for name, value in layer.named_parameters()}
    return {"output": output.detach(), "x": x.grad, **gradients}


def assert_matches(actual, expected, dtype=torch.float32, name=""):
    """For tensors or dicts of them, judged against the largest magnitude in each."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_matches(actual[key], value, dtype, key)
        return
    bound = TOLERANCE[dtype] * expected.abs().max().item() if expected.numel() else 0
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")


def batch(tokens, hidden=16, seed=1, device="cpu", dtype=torch.float32):
    """Tokens, and a gradient for the output."""
    return torch.randn(2, tokens, hidden, generator=torch.Generator().manual_seed(seed)).to(device, dtype).unbind()
