"""The same bits at any thread count, and for a token in any batch."""

import pytest
import torch

import moeroute
from moeroute import Groups
from moeroute.backends.protocol import SCORINGS
from support import Inputs, assert_same_bits, each_dtype

ROUTERS = {
    "softmax": {"k": 8, "renormalize": True},
    "large_k": {"k": 40},
    "grouped": {"k": 8, "scoring": "sigmoid", "groups": Groups(4, 2, 2)},
}


def forward(logits, tokens, router):
    bias = torch.linspace(0, 0.1, logits.shape[1], device=logits.device) if "groups" in router else None
    weights, ids, plan = moeroute.route(logits, **router, bias=bias)
    return weights, ids, moeroute.unpermute(moeroute.permute(tokens, plan), plan, weights), plan


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_does_not_depend_on_its_batch(inputs, backend, interpreted, router, dtype):
    if backend == "reference":
        pytest.skip("PyTorch's own kernels make no such promise")
    count = 10 if interpreted else 4100
    logits, tokens = inputs.normal(count, 100, dtype=dtype), inputs.normal(count, 300, dtype=dtype)
    whole = forward(logits, tokens, router)[:3]
    for part in (slice(5, 6), slice(-3, None), *(() if interpreted else (slice(1, 18), slice(7, 607)))):
        assert_same_bits(forward(logits[part], tokens[part], router)[:3], [result[part] for result in whole])


@each_dtype
@pytest.mark.parametrize(("count", "hidden"), [(2, 40_000), (1500, 130)])
def test_thread_count_changes_no_bit(inputs, interpreted, set_threads, dtype, count, hidden):
    if interpreted:
        count, hidden = min(count, 9), min(hidden, 1100)
    logits, tokens = (inputs.normal(count, width, dtype=dtype).requires_grad_() for width in (100, hidden))
    repeated = inputs.integers(0, count // 2, count * 8)

    def step(threads):
        set_threads(threads)
        weights, ids, mixed, plan = forward(logits, tokens, ROUTERS["softmax"])
        result = moeroute.moe_token_unpermute_with_ep(mixed, repeated, weights, 8, (0, count))
        return weights, ids, plan, result, torch.autograd.grad(result, (logits, tokens), tokens.detach())

    first = step(1)
    for threads in (2,) if interpreted else (2, 5):
        assert_same_bits(step(threads), first)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_thread_count_changes_no_bit_of_the_losses(set_threads, scoring):
    inputs = Inputs("cpu")
    logits, ids = inputs.normal(1500, 100).requires_grad_(), inputs.integers(0, 100, 1500, 8)

    def losses(threads):
        set_threads(threads)
        both = moeroute.load_balancing_loss(logits, ids, scoring=scoring), moeroute.z_loss(logits)
        return both, torch.autograd.grad(both, logits)

    for threads in (2, 5):
        assert_same_bits(losses(threads), losses(1))
