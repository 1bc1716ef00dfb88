"""Random calls, each held to the float64 formulas. The property tests and the stress run both draw from here."""

import itertools
import math

import torch

import moeroute
from moeroute import Groups
from moeroute.backends.protocol import SCORINGS
from moeroute.verify import accuracy, formulas
from support import LAYOUTS, Inputs, assert_same_bits
from support.experts import assert_experts_and_gradients

DTYPES = list(accuracy.DTYPES.values())
NON_FINITE = [math.nan, -math.nan, math.inf, -math.inf]
SELECTIONS = ["plain", "bias", "groups", "bias_and_groups", "replay"]

# The types, the scoring, the selection and k's power of two pick a kernel, which takes a second to compile.
EVERY_GATE = list(itertools.product(DTYPES, SCORINGS, SELECTIONS, [1, 2, 4, 8, 16, 64]))
FEW_GATES = [
    (torch.float32, "softmax", "plain", 2),
    (torch.float16, "softmax", "plain", 8),
    (torch.bfloat16, "softmax", "plain", 64),
    (torch.float32, "sigmoid", "bias_and_groups", 8),
    (torch.bfloat16, "sigmoid", "bias_and_groups", 8),
    (torch.float32, "softmax", "groups", 4),
    (torch.float16, "softmax", "bias", 4),
    (torch.bfloat16, "sqrt_softplus", "bias", 8),
    (torch.float32, "sqrt_softplus", "replay", 4),
    (torch.float32, "softmax", "replay", 4),
]
# Each type and each activation, but not each pair: the experts' kernel takes several seconds to compile.
EXPERTS = [
    (torch.bfloat16, "silu"),
    (torch.float32, "silu"),
    (torch.float16, "gelu"),
    (torch.float32, "gelu_tanh"),
    (torch.bfloat16, "relu"),
]
MOST_PRODUCTS = 2**24


class Draw:
    """The choices of one call. `largest` bounds its sizes, and `gates` are the kernels that it may ask for.

    Another `variation` gives other values in tensors of the same shapes and layouts.
    """

    def __init__(self, random, device, largest, gates=FEW_GATES, variation=0):
        self.random, self.largest, self.gates = random, largest, gates
        self.inputs = Inputs(device, random.randint(0, 2**31) + variation)

    def pick(self, *options):
        return self.random.choice(options)

    def size(self, least=0):
        return least + self.random.randint(0, min(self.pick(40, 4, 150, self.largest), self.largest))

    def batch(self):
        """One or two leading axes."""
        return self.pick((self.size(),), (self.random.randint(0, 3), self.size()))

    def laid_out(self, tensor):
        return self.pick(*LAYOUTS.values())(tensor) if self.pick(False, True) else tensor

    def floats(self, *shape, dtype, finite):
        values = self.inputs.normal(*shape, dtype=dtype, spread=self.pick(1, 4))
        values = self.pick(lambda x: x, torch.round, lambda x: self.inputs.sprinkle(x, [0.0, -0.0]))(values)
        if not finite:
            values = self.inputs.sprinkle(values, self.pick(NON_FINITE, [-math.inf]), self.pick(0.01, 0.5))
        return self.laid_out(values)

    def padded_logits(self, real, experts, dtype):
        logits = self.floats(*real.shape, experts, dtype=dtype, finite=True)
        return self.spoil_rows(logits, ~real).requires_grad_()

    def spoil_rows(self, values, unread):
        """`values` in any layout, with no numbers in the `unread` rows unless that layout shares them with others."""
        values, spoiled = self.laid_out(values), self.pick(*NON_FINITE)
        return values if 0 in values.stride() else values.masked_fill_(unread[..., None], spoiled)

    def index(self, low, high, *shape):
        """Values from `low` to `high`, and often some that lie outside, or would lie inside if they wrapped."""
        dtype = self.pick(torch.int32, torch.int64)
        values = self.inputs.integers(0, max(self.pick(high - low, min(high - low, 2)), 1), *shape, dtype=torch.int64)
        limits = torch.iinfo(dtype)
        hostile = [-1, -2, low - 1, high, high + 1, limits.min, limits.max]
        hostile += [2**32 + low, low - 2**32, 2**31] if dtype is torch.int64 else []
        return self.laid_out(self.inputs.sprinkle((values + low).to(dtype), hostile, self.pick(0.2, 0)))

    def plan_options(self, experts):
        first = self.random.randint(0, experts)
        return {
            "local_experts": self.pick(None, range(first, self.random.randint(first, experts))),
            "capacity": self.pick(None, self.size()),
            "align": self.pick(1, 1, 3, 16),
        }

    def bounds(self, limit):
        start = self.pick(0, self.random.randint(0, limit))
        return start, self.pick(limit, self.random.randint(start, limit))


def assert_gradient(draw, actual, exact, leaf, terms):
    """`terms(incoming)` is the size of what can cancel in the gradient."""
    incoming = draw.floats(*actual.shape, dtype=actual.dtype, finite=True)
    (found,) = torch.autograd.grad(actual, leaf, incoming, retain_graph=True)
    (wanted,) = torch.autograd.grad(exact, leaf, incoming.double(), retain_graph=True)
    verdict = accuracy.judge_by_row(found, wanted.double(), terms(incoming.double().abs()))
    assert verdict.passed, verdict


def assert_sum(draw, call, rows, index, weights, bounds, finite):
    """`call(rows, weights, out=None)` must give the weighted sum and, on finite numbers, its gradients."""
    result = call(rows, weights)
    verdict = accuracy.judge_unpermute(result, rows, index, weights, bounds)
    assert verdict.passed, verdict
    out = LAYOUTS["odd_offset"](torch.full_like(result, math.nan))
    assert accuracy.judge_equal((call(rows, weights, out=out), result), (out, result)).passed
    if finite:
        leaves = [None if x is None else x.detach().requires_grad_() for x in (rows, weights)]
        sizes = [None if x is None else x.detach().double().abs().requires_grad_() for x in (rows, weights)]
        actual = call(*leaves)
        exact, magnitude = (formulas.unpermute(x, index, w, bounds) for x, w in (leaves, sizes))
        for leaf, size in zip(leaves, sizes, strict=True):
            if leaf is not None:
                assert_gradient(draw, actual, exact, leaf, _gradient_of(magnitude, size))


def _gradient_of(result, leaf):
    return lambda incoming: torch.autograd.grad(result, leaf, incoming, retain_graph=True)[0]


def gate(draw):
    dtype, scoring, selection, most = draw.pick(*draw.gates)
    tokens, k, finite = draw.size(), draw.random.randint(most // 2 + 1, most), draw.pick(True, True, False)
    experts = draw.size(k)
    options = {"scoring": scoring, "renormalize": draw.pick(False, True), "scale": draw.pick(1.0, 2.5)}
    if "groups" in selection:
        count = draw.pick(8, 2, 3, 5)
        keep = draw.random.randint(1, count - 1)
        experts = count * max(math.ceil(k / keep), experts // count, 2)
        options["groups"] = Groups(count, keep, draw.pick(1, 2))
    if "bias" in selection:
        options["bias"] = draw.floats(experts, dtype=torch.float32, finite=finite or draw.pick(True, False))
    if selection == "replay":
        options["expert_ids"] = draw.index(0, experts, tokens, k)
    if draw.pick(False, True):
        options["mask"] = draw.laid_out(draw.inputs.flags(tokens, share=0.8))
    logits = draw.floats(tokens, experts, dtype=dtype, finite=finite).requires_grad_(finite)

    weights, ids = choice = moeroute.gate(logits, k, **options)
    verdict = accuracy.judge_gate(choice, logits, k, **options)
    assert verdict.passed, verdict
    planning = draw.plan_options(experts)
    routed = moeroute.route(logits, k, **options, **planning)
    assert accuracy.judge_equal((routed.weights, weights), (routed.expert_ids, ids)).passed
    assert accuracy.judge_plan(routed.plan, ids, experts, **planning).passed
    if finite:
        exact = formulas.gate(logits, k, **options | {"expert_ids": ids}).weights
        actual = draw.pick(weights, routed.weights)
        assert_gradient(draw, actual, exact, logits, lambda incoming: (incoming * exact).sum(-1, keepdim=True))


def cann_gate(draw):
    dtype, _, _, most = draw.pick(*[gate for gate in draw.gates if gate[1:3] == ("softmax", "plain")])
    k = draw.random.randint(most // 2 + 1, most)
    batch, experts = draw.batch(), draw.size(k)
    x = draw.floats(*batch, experts, dtype=dtype, finite=draw.pick(True, False))
    finished = draw.pick(None, draw.laid_out(draw.inputs.flags(*batch)))

    y, ids, row_idx = moeroute.moe_gating_top_k_softmax(x, finished, k)
    exact, exact_ids = formulas.gate(x, k)
    verdict = accuracy.judge(y, exact)
    assert verdict.passed and y.dtype == dtype, verdict
    assert_same_bits(ids, exact_ids if finished is None else exact_ids.masked_fill(finished[..., None], experts))
    numbers = torch.arange(y.numel(), dtype=torch.int32, device=x.device)
    assert_same_bits(row_idx, numbers.view(k, math.prod(batch)).T.reshape(y.shape))


def plan_and_rows(draw):
    count, k, experts, hidden = draw.size(), draw.pick(2, 1, 3, 8, 11), draw.size(1), draw.size()
    dtype, finite, options = draw.pick(*DTYPES), draw.pick(True, False), draw.plan_options(experts)
    ids = draw.index(0, experts, count, k)
    plan = moeroute.make_plan(ids, experts, **options)
    assert accuracy.judge_plan(plan, ids, experts, **options).passed
    assert_same_bits(moeroute.expert_load(ids, experts), formulas.make_plan(ids, experts).counts)
    plan = draw.pick(plan, plan.trim())

    tokens = draw.floats(count, hidden, dtype=dtype, finite=finite).requires_grad_(finite)
    rows = moeroute.permute(tokens, plan)
    assert_same_bits(rows, formulas.permute(tokens, plan.row_to_slot, k))
    if finite:
        incoming = draw.floats(*rows.shape, dtype=dtype, finite=True)
        (gradient,) = torch.autograd.grad(rows, tokens, incoming)
        assert accuracy.judge_unpermute(gradient, incoming, plan.slot_to_row, None).passed

    rows = draw.floats(*rows.shape, dtype=dtype, finite=finite)
    weights = draw.pick(draw.floats(count, k, dtype=draw.pick(torch.float32, dtype), finite=finite), None)

    def call(rows, weights, out=None):
        return moeroute.unpermute(rows, plan, weights, out=out)

    assert_sum(draw, call, rows, plan.slot_to_row, weights, None, finite)


def cann_permute(draw):
    count, k, hidden = draw.size(), draw.pick(2, 1, 3, 8), draw.size()
    tokens = draw.floats(count, hidden, dtype=draw.pick(*DTYPES), finite=False)
    ids = draw.index(0, draw.pick(draw.size(1), 100_000), count, k)
    start, end = draw.bounds(count * k)

    rows, positions = moeroute.moe_token_permute_with_ep(tokens, ids, (start, end))
    values = [math.inf if value < 0 else value for value in ids.flatten().tolist()]
    order = draw.inputs.tensor(sorted(range(count * k), key=values.__getitem__), torch.int64)
    assert_same_bits(positions, order.argsort().int())
    assert_same_bits(rows, tokens[order[start:end] // k])


def cann_unpermute(draw):
    count, k, hidden = draw.size(), draw.pick(2, 1, 3, 8, 11), draw.size()
    dtype, finite = draw.pick(*DTYPES), draw.pick(True, False)
    start, end = bounds = draw.bounds(count * k + 3)
    rows = draw.floats(end - start + draw.pick(0, 5), hidden, dtype=dtype, finite=finite)
    index = draw.index(*draw.pick(bounds, (0, count * k)), count * k)
    probs = draw.pick(draw.floats(count, k, dtype=draw.pick(*DTYPES), finite=finite), None)

    def call(rows, probs, out=None):
        if out is None:
            return moeroute.moe_token_unpermute_with_ep(rows, index, probs, k, bounds)
        return moeroute.prepare_unpermute_with_ep(rows, index, probs, k, bounds, out=out).run()

    assert_sum(draw, call, rows, index.reshape(count, k), probs, bounds, finite)


def forged_plan(draw):
    """A plan of arbitrary numbers has no defined permutation, but its sum is defined, and nothing may stray."""
    count, k, size, hidden = draw.size(), draw.pick(2, 1, 8), draw.size(), draw.size(1)
    shapes = [(size, (count, k)), (count * k, (size,)), (size, (3,)), (size, (3,))]
    plan = moeroute.Plan(*(draw.index(0, high, *shape).int() for high, shape in shapes))
    dtype = draw.pick(*DTYPES)
    tokens, rows = (draw.floats(n, hidden, dtype=dtype, finite=True).requires_grad_() for n in (count, size))
    weights = draw.floats(count, k, dtype=torch.float32, finite=True).requires_grad_()

    permuted = moeroute.permute(tokens, plan, zero_tail=draw.pick(True, False))
    result = moeroute.unpermute(rows, plan, weights)
    (permuted.sum() + result.sum()).backward()
    verdict = accuracy.judge_unpermute(result, rows, plan.slot_to_row, weights)
    assert verdict.passed, verdict


def apply_experts(draw):
    dtype, activation = draw.pick(*EXPERTS)
    count, k, experts, hidden = draw.size(), draw.pick(2, 1, 3, 8), draw.pick(3, 1, 2, 5), draw.size(1)
    width = min(draw.size(1), MOST_PRODUCTS // ((count * k + experts) * hidden) + 1)

    def values(*shape, dtype=dtype, spread=1.0):
        drawn = draw.inputs.normal(*shape, dtype=dtype, spread=spread)
        drawn += drawn.sign() * spread / 4  # Or a short product can underflow float16 on its way between the matrices.
        # ReLU's slope jumps at 0. Sums of these are exact in float32, so rounding cannot carry one across.
        return (drawn * 64).round() / 64 if activation == "relu" else drawn

    ids = draw.index(0, experts, count, k)
    tokens = draw.spoil_rows(values(count, hidden), ((ids < 0) | (ids >= experts)).all(1))
    weights = values(count, k, dtype=draw.pick(torch.float32, dtype))
    gate_up = values(experts, 2 * width, hidden, spread=hidden**-0.5)
    down = values(experts, hidden, width, spread=width**-0.5)
    if draw.pick(False, True):  # As some models store them.
        gate_up, down = (draw.laid_out(matrices.mT.contiguous()).mT for matrices in (gate_up, down))
    else:
        gate_up, down = draw.laid_out(gate_up), draw.laid_out(down)
    tensors = tokens, ids, draw.laid_out(weights), gate_up, down

    incoming = draw.laid_out(values(count, hidden))
    terms_are_few, terms_repeat = min(count * k, hidden, width) < 8, any(0 in x.stride() for x in (*tensors, incoming))
    assert_experts_and_gradients(tensors, incoming, activation, norm=1 if terms_are_few or terms_repeat else 2)


def assert_loss(draw, actual, exact, logits, magnitude, terms):
    """`magnitude` is the size of what can cancel in the loss, and `terms` that in each token's gradient."""
    verdict = accuracy.judge(actual, exact, magnitude)
    assert verdict.passed and actual.dtype == torch.float32, verdict
    assert_gradient(draw, actual.view(1), exact.view(1), logits, lambda incoming: incoming * terms[..., None])


def load_balancing_loss(draw):
    dtype, scoring, *_ = draw.pick(*draw.gates)
    batch, experts = draw.batch(), draw.size(1)
    padding = draw.inputs.flags(*batch, 1, share=draw.pick(0, 0.3, 1))
    ids = draw.laid_out(draw.index(0, experts, *batch, draw.pick(2, 1, 8)).masked_fill(padding, -1))
    logits = draw.padded_logits((ids != -1).any(-1), experts, dtype)

    actual = moeroute.load_balancing_loss(logits, ids, scoring=scoring)
    terms = formulas.load_balancing_terms(logits, ids, scoring=scoring)
    assert_loss(draw, actual, terms.sum(), logits, None, terms)


def z_loss(draw):
    batch, masked = draw.batch(), draw.pick(True, False)
    real = draw.laid_out(draw.inputs.flags(*batch, share=draw.pick(0.7, 0) if masked else 1))
    logits = draw.padded_logits(real, draw.size(1), draw.pick(*DTYPES))

    actual = moeroute.z_loss(logits, real if masked else None)
    sizes = logits.detach().double().abs().requires_grad_()  # A logsumexp near 0 has cancelled.
    magnitude = formulas.z_loss(sizes, real)
    (terms,) = torch.autograd.grad(magnitude, sizes)
    assert_loss(draw, actual, formulas.z_loss(logits, real), logits, magnitude, terms.sum(-1))


CALLS = [
    gate,
    cann_gate,
    plan_and_rows,
    cann_permute,
    cann_unpermute,
    forged_plan,
    apply_experts,
    load_balancing_loss,
    z_loss,
]
