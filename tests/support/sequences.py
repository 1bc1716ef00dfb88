"""Long-lived weights, called while modes, thread counts and sizes change, with each backward pass put off a while.

A call must agree with the float64 formula. It must also give the bits that it gives alone, after nothing else.
"""

import contextlib
import itertools

import torch

import moeroute
from moeroute import ClampedSwiGLU
from moeroute.verify import formulas
from support import Inputs, assert_same_bits, guard_outputs, noting
from support.experts import Layer, assert_by_row
from support.quantized import assert_by_token

EXPERTS = 5
GPT_OSS = {"activation": ClampedSwiGLU(7, 1.702, 1), "interleaved": True, "bias": True}
GRAD_MODES = [torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode]
THREADS = [1, 1, 2, 3, 7]


def layers(device):
    """Each shape comes twice, so that a prepared call could be mistaken for another's."""
    kinds = [
        (None, torch.float32, {}),
        (None, torch.bfloat16, GPT_OSS | {"rank": 4}),
        ("int8", torch.float32, {"rank": 16}),
        ("int4", torch.float32, {}),
        ("fp8", torch.bfloat16, {"rank": 4}),
        ("mxfp4", torch.bfloat16, GPT_OSS),
    ]
    for seed, ((format, dtype, options), sizes) in enumerate(itertools.product(kinds, [(160, 72), (521, 136)])):
        layer = Layer(Inputs(device, seed), 0, EXPERTS, *sizes, dtype, **options)
        yield layer.quantize(format) if format else layer


def hostile_offsets(draw, count):
    """Ends of runs, some of which go backwards, lie beyond the rows, or would lie inside if they wrapped."""
    offsets = draw.index(0, count + 1, EXPERTS)
    return offsets.sort().values if draw.pick(True, False) else offsets


class Call:
    """`apply_experts` on a layer, or `grouped_linear` on its first projection."""

    def __init__(self, draw, layer):
        count, like = draw.pick(*[draw.size()] * 30, 4200), layer.parts["tokens"]  # The largest reaches the pool.
        self.layer, self.is_grouped = layer, draw.pick(False, False, True)
        self.grad_mode, self.autocast = draw.pick(*GRAD_MODES), draw.pick(False, False, True)
        self.threads, self.backward_threads = draw.pick(*THREADS), draw.pick(*THREADS)
        k = draw.pick(1, 2, 3)
        self.index = hostile_offsets(draw, count) if self.is_grouped else draw.index(0, EXPERTS, count, k)
        tokens = draw.laid_out(draw.inputs.normal(count, like.shape[1], dtype=like.dtype))
        self.parts = layer.parts | {"tokens": tokens, "weights": draw.inputs.normal(count, k).abs() + 0.1}
        self.learning = [name for name in self.parts if draw.pick(True, True, False)]

    def __repr__(self):
        return f"Call({vars(self) | {'parts': {name: x.shape for name, x in self.parts.items()}}})"

    def _apply(self, source, parts):
        up, down = self.layer.projections(parts)
        if self.is_grouped:
            return source.grouped_linear(parts["tokens"], up, self.index)
        return source.apply_experts(parts["tokens"], self.index, parts["weights"], up, down, **self.layer.options)

    def forward(self):
        """The result, and a function that gives it with its gradients."""
        torch.set_num_threads(self.threads)
        parts = {name: x.detach().requires_grad_(name in self.learning) for name, x in self.parts.items()}
        with self.grad_mode(), torch.autocast(self.index.device.type, torch.bfloat16, self.autocast):
            result = self._apply(moeroute, parts)

        def finish():
            torch.set_num_threads(self.backward_threads)
            if not result.requires_grad:
                return (result,)
            incoming = Inputs(result.device).normal(*result.shape, dtype=result.dtype)
            leaves = [parts[name] for name in self.learning]
            return result, *torch.autograd.grad(result, leaves, incoming, materialize_grads=True)

        return result, finish

    def judge(self, result):
        assert result.dtype == (torch.bfloat16 if self.autocast else self.parts["tokens"].dtype)
        exact = self._apply(formulas, self.parts)
        if self.layer.frozen:
            assert_by_token(result.flatten(), exact.flatten())
            assert_by_token(result, exact, threshold=0.08)  # Among so many, some have a few large activations.
        else:
            assert_by_row(result, exact)


def run_sequence(draw, layers, length, others):
    """`length` calls on the layers, with one of `others` after about every second."""
    waiting, finished = [], []

    def finish(most_waiting):
        while len(waiting) > most_waiting:
            call, backward = waiting.pop(draw.random.randrange(len(waiting)))
            with noting(call):
                finished.append((call, backward()))

    with draw.pick(guard_outputs, contextlib.nullcontext)():  # Guards take the place of the pool.
        for _ in range(length):
            with noting(call := Call(draw, draw.pick(*layers))):
                result, backward = call.forward()
                call.judge(result)
            waiting.append((call, backward))
            finish(draw.pick(0, 5, 5))
            if draw.pick(True, False):
                with noting(other := draw.pick(*others)):
                    other(draw)
        finish(0)
    for call, found in finished:
        with noting(call), guard_outputs():
            assert_same_bits(found, call.forward()[1]())
