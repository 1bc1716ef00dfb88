"""Small layers, and what they give in float64."""

from typing import NamedTuple

import pytest
import torch

import moeroute
from moeroute.verify import formulas
from support.experts import assert_by_row, term_sizes, with_gradients

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
each_device = pytest.mark.parametrize("device", DEVICES)
_AGREEMENT = {torch.float32: 2e-5, torch.bfloat16: 4e-2}


def make_layer(experts=8, k=2, hidden=16, width=8, device="cpu", **options):
    """The same layer for the same arguments, in any process."""
    torch.manual_seed(0)
    layer = moeroute.MoE(hidden, width, experts, k, **{"renormalize": True} | options)
    if layer.selection_bias is not None:
        layer.selection_bias.uniform_(-0.2, 0.2)
    return layer.to(device)


class Exact(NamedTuple):
    """A float64 result, and the size of the terms that can cancel in each of its values."""

    value: torch.Tensor
    terms: torch.Tensor

    def part(self, index):
        return Exact(self.value[index], self.terms[index])


def exact_moe(layer, x, grad, expert_ids=None, kept=None):
    """The output for `x` [T, H], and the gradients of (output * grad).sum(). `kept` marks the slots within capacity."""
    names, parameters = zip(*layer.named_parameters(), strict=True)
    *tensors, grad = (tensor.detach().cpu().double() for tensor in (x, *parameters, grad))
    x, router_weight, *projections = tensors
    options = {"activation": layer.activation, "gated": layer.gated}
    everyone = torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1).double()  # The shared expert's choices.
    router = {name: getattr(layer, name) for name in ("scoring", "renormalize", "scale", "groups")}
    for name, tensor in ("bias", layer.selection_bias), ("expert_ids", expert_ids):
        router[name] = None if tensor is None else tensor.cpu()

    def choices(x, router_weight):
        weights, ids = formulas.gate(x @ router_weight.T, layer.k, **router)
        return ids if kept is None else ids.where(kept, -1), weights

    def moe(x, router_weight, *projections):
        routed = formulas.apply_experts(x, *choices(x, router_weight), *projections[:2], **options)
        shared = [weight[None] for weight in projections[2:]]
        return routed + formulas.apply_experts(x, *everyone, *shared, **options) if shared else routed

    def sizes(ids, weights, up, down):
        output, x_terms, weights_terms, up_terms, down_terms = term_sizes(
            (x, ids, weights, up if layer.gated else up.repeat(1, 2, 1), down), grad
        )
        return output, x_terms, weights_terms, up_terms[:, : up.shape[1]], down_terms

    ids, weights = choices(x, router_weight)
    output_terms, x_terms, weights_terms, *projections_terms = sizes(ids, weights, *projections[:2])
    if layer.shared_intermediate_size:
        more_output, more_x, _, up_terms, down_terms = sizes(*everyone, *(weight[None] for weight in projections[2:]))
        output_terms, x_terms = output_terms.hypot(more_output), x_terms.hypot(more_x)
        projections_terms += [up_terms[0], down_terms[0]]
    logits_terms = (weights * weights_terms).norm(dim=1, keepdim=True)
    router_terms = (logits_terms * x).norm(dim=0).expand_as(router_weight)
    terms = output_terms, x_terms, router_terms, *projections_terms
    return dict(zip(("output", "x", *names), map(Exact, with_gradients(moe, tensors, grad), terms), strict=True))


def assert_accurate(actual, exact, dtype=None):
    """Hold a dict of results to the accuracy standard. `dtype` is that of the products, where a result is wider."""
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert_by_row(result.cpu(), *exact[name], dtype, name)


def run_layer(layer, x, grad, *args, **kwargs):
    """What `exact_moe` gives, from the layer."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    output = layer(x, *args, **kwargs)
    output.backward(grad)
    gradients = {name.rpartition(".")[2]: value.grad for name, value in layer.named_parameters()}
    return {"output": output.detach(), "x": x.grad, **gradients}


def assert_matches(actual, expected, dtype=torch.float32, name=""):
    """For two rounded computations of one thing, such as two whole models, as tensors or dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_matches(actual[key], value, dtype, key)
        return
    bound = _AGREEMENT[dtype] * expected.abs().max().item() if expected.numel() else 0
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")


def batch(tokens, hidden=16, seed=1, device="cpu", dtype=torch.float32):
    """Tokens, and a gradient for the output."""
    return torch.randn(2, tokens, hidden, generator=torch.Generator().manual_seed(seed)).to(device, dtype).unbind()
