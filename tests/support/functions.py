"""Comparing a differentiable function with its float64 formula."""

import torch


def assert_close(actual, expected):
    """To one rounding, judged against the largest magnitude."""
    largest = expected.abs().max().item() if expected.numel() else 0
    tolerance = max(torch.finfo(actual.dtype).eps, 2e-6) * largest
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def leaves(*tensors):
    return [x.requires_grad_() for x in tensors], [x.detach().double().requires_grad_() for x in tensors]


def assert_same_function(result, tensors, expected, wide_tensors):
    assert_close(result, expected)
    incoming = torch.linspace(-1, 2, result.numel(), device=result.device).view_as(result).to(result.dtype)
    grads = (
        torch.autograd.grad(result, tensors, incoming, retain_graph=True),
        torch.autograd.grad(expected, wide_tensors, incoming.double(), retain_graph=True),
    )
    for pair in zip(*grads, strict=True):
        assert_close(*pair)
