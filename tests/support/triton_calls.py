"""Public calls that between them reach every Triton kernel and each of its options, with hostile indices.

Each entry takes an `Inputs` and returns the call. Run as a module, this makes them all on the GPU.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from torch import bfloat16, float16, float32, int32, int64

import moeroute
from moeroute import Groups, ascend
from moeroute.ops.linear import linear
from support import LAYOUTS, Inputs
from support.experts import Layer
from support.quantized import CHECKPOINT_SCHEMES, checkpoint_codes

DEEPSEEK = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "groups": Groups(8, 4, 2)}


def run_compiled(*arguments, under=()):
    """What Python prints in a process where Triton compiles instead of interpreting. `under` is a tool to run it."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    done = subprocess.run([*under, sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def by_reference(function, *arguments, **options):
    with moeroute.use_backend("reference"):
        return function(*arguments, **options)


def hostile(inputs, end, *shape, dtype=int32):
    extremes = [-1, end, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return inputs.sprinkle(inputs.integers(0, end, *shape, dtype=dtype), extremes)


def with_gradients(function, *leaves):
    def call():
        result = function(*leaves)
        result = result if isinstance(result, torch.Tensor) else result[0]
        return result.detach(), *torch.autograd.grad(result, leaves, result.detach())

    for leaf in leaves:
        leaf.requires_grad_()
    return call


def gating(count, experts, k, dtype, inputs, function=moeroute.gate, extras=(), backward=False, **options):
    tensors = {
        "bias": inputs.normal(experts, spread=0.1),
        "mask": inputs.flags(count),
        "expert_ids": hostile(inputs, experts, count, k, dtype=int64),
    }
    call = partial(function, k=k, **options, **{name: tensors[name] for name in extras})
    logits = inputs.normal(count, experts, dtype=dtype)
    return with_gradients(call, logits) if backward else partial(call, logits)


def cann_gating(count, experts, k, inputs):
    logits = inputs.normal(count, experts, dtype=float16)
    return partial(moeroute.moe_gating_top_k_softmax, logits, inputs.flags(count), k)


def planning(count, experts, dtype, inputs, function=moeroute.make_plan, **options):
    return partial(function, hostile(inputs, experts, count, 3, dtype=dtype), experts, **options)


def ranking_slots(inputs):
    priority = inputs.normal(1200, 3, dtype=bfloat16)
    return planning(1200, 2, int32, inputs, capacity=1100, pad_to_capacity=True, priority=priority)


def reading_map(experts, k, dtype, inputs):
    routing_map = inputs.flags(33, experts, share=k / experts).to(dtype)
    return with_gradients(partial(moeroute.choice_from_map, routing_map, k), inputs.normal(33, experts, dtype=bfloat16))


def moving_rows(k, hidden, dtype, inputs, layout="contiguous", zero_tail=True):
    plan = moeroute.make_plan(hostile(inputs, 8, 33, k), 8, align=4)

    def there_and_back(tokens, weights):
        return moeroute.unpermute(moeroute.permute(tokens, plan, zero_tail=zero_tail), plan, weights)

    return with_gradients(there_and_back, LAYOUTS[layout](inputs.normal(33, hidden, dtype=dtype)), inputs.normal(33, k))


def filling_experts(inputs):
    routing_map = inputs.flags(1100, 3, share=0.3)
    options = {"num_out_tokens": 3 * 1050, "drop_and_pad": True}
    return partial(ascend.npu_moe_token_permute_with_routing_map, inputs.normal(1100, 8), routing_map, **options)


def cann_permuting(count, dtype, inputs):
    tokens, ids = inputs.integers(0, 100, count, 2048, dtype=torch.int8), hostile(inputs, 8, count, 3, dtype=dtype)
    return partial(moeroute.moe_token_permute_with_ep, tokens, ids, (5, 50))


def rounding_rows(hidden, dtype, scale_rows, inputs):
    scale = inputs.normal(scale_rows, hidden) if scale_rows else None
    tokens, ids = inputs.normal(33, hidden, dtype=dtype), hostile(inputs, 4, 33, 2)
    return partial(ascend.npu_moe_init_routing_v2, tokens, ids, scale=scale, expert_num=4, quant_mode=1)


def balancing(dtype, inputs):
    load = inputs.integers(0, 99, 700).to(dtype)

    def call():
        moeroute.update_selection_bias(bias := torch.zeros(700, device=load.device), load, 0.5)
        return bias

    return call


def finalizing(inputs):
    index, ids = hostile(inputs, 66, 66), hostile(inputs, 8, 33, 2)
    leaves = [inputs.normal(rows, 1024, dtype=bfloat16) for rows in (66, 33, 33, 8)]
    return with_gradients(lambda *x: ascend.npu_moe_finalize_routing(*x, index, ids), *leaves, inputs.normal(33, 2))


def losing(function, inputs, **options):
    logits, ids = inputs.normal(3, 19, 60, dtype=bfloat16), hostile(inputs, 60, 3, 19, 4)
    second = inputs.flags(3, 19) if function is moeroute.z_loss else ids
    return with_gradients(lambda x: function(x, second, **options), logits)


def applying_experts(count, hidden, width, dtype, inputs, learners=(), scheme=None, factors=None, **options):
    """`scheme` is a checkpoint's or a format of `quantize`, and `factors` is the type of LoRA's."""
    layer = Layer(inputs, count, 4, hidden, width, dtype, **options)
    layer.ids = hostile(inputs, 4, count, 2)
    if scheme and scheme not in CHECKPOINT_SCHEMES:
        layer.quantize(scheme)
    for name, part in list(layer.parts.items()):
        if scheme in CHECKPOINT_SCHEMES and name in ("up", "down"):
            layer.frozen[name] = checkpoint_codes(inputs, scheme, *layer.parts.pop(name).shape)[0]
        elif factors and name[-2:] in ("_a", "_b"):
            layer.parts[name] = part.to(factors).permute(1, 2, 0).contiguous().permute(2, 0, 1)

    def call(*leaves):
        return layer.ours(*(layer.parts | dict(zip(learners, leaves, strict=True))).values())

    return with_gradients(call, *map(layer.parts.get, learners)) if learners else call


def projecting(count, dtype, inputs, scheme=None):
    weight = checkpoint_codes(inputs, scheme, 3, 144, 288)[0] if scheme else inputs.normal(3, 144, 288, dtype=dtype)
    offsets = inputs.tensor([count // 2, -(2**31), count - 1], int32)
    return with_gradients(lambda x: moeroute.grouped_linear(x, weight, offsets), inputs.normal(count, 288, dtype=dtype))


def quantized_layer(inputs):
    weight = checkpoint_codes(inputs, "int8 by row", 1, 144, 288)[0][0]
    return partial(linear, inputs.normal(20, 288, dtype=float16), weight, inputs.normal(144, dtype=float16))


GPT_OSS = {"activation": moeroute.ClampedSwiGLU(1.25, 1.702, 1.0), "interleaved": True, "bias": True}
CALLS = {
    "gate of few tokens": partial(gating, 33, 128, 8, bfloat16, renormalize=True, backward=True),
    "gate of many tokens": partial(gating, 9001, 128, 8, float32),
    "gate of odd width": partial(gating, 9001, 77, 4, float16, scoring="sqrt_softplus", extras=["mask"], backward=True),
    "grouped gate": partial(gating, 4099, 256, 8, bfloat16, extras=["bias"], backward=True, **DEEPSEEK),
    "gate with padded groups": partial(gating, 33, 60, 4, float32, groups=Groups(3, 2, 1)),
    "replayed gate": partial(gating, 33, 60, 4, float32, extras=["expert_ids"], backward=True),
    "widest tile": partial(gating, 3, 8192, 20, float32),
    "sorting gate": partial(gating, 5, 999, 130, bfloat16, renormalize=True, backward=True),
    "merging gate": partial(gating, 3, 9000, 4, float32, extras=["bias"], groups=Groups(36, 4, 2)),
    "CANN gate": partial(cann_gating, 33, 64, 8),
    "route": partial(gating, 7, 128, 8, bfloat16, function=moeroute.route, capacity=2, align=4),
    "grouped route": partial(gating, 3, 256, 8, float32, function=moeroute.route, extras=["bias", "mask"], **DEEPSEEK),
    "plan in one launch": partial(planning, 33, 60, int32),
    "plan in two launches": partial(planning, 700, 60, int64, local_experts=range(7, 30), capacity=20, align=8),
    "plan in three launches": partial(planning, 3001, 128, int32),
    "plan of many experts": partial(planning, 700, 65_536, int32),
    "plan by priority": ranking_slots,
    "routing map": partial(reading_map, 256, 8, torch.bool),
    "wide routing map": partial(reading_map, 1501, 5, int64),
    "experts filled from a map": filling_experts,
    "load": partial(planning, 700, 60, int32, function=moeroute.expert_load),
    "load of many experts": partial(planning, 700, 2304, int64, function=moeroute.expert_load),
    "rows": partial(moving_rows, 8, 2880, bfloat16),
    "float32 rows": partial(moving_rows, 20, 1024, float32, zero_tail=False),
    "odd rows": partial(moving_rows, 16, 1001, float16),
    "short misaligned rows": partial(moving_rows, 2, 24, bfloat16, layout="odd_offset"),
    "CANN permute": partial(cann_permuting, 33, int64),
    "CANN permute of many tokens": partial(cann_permuting, 3001, int32),
    "repeated rows with addends": finalizing,
    "int8 rows": partial(rounding_rows, 2880, bfloat16, 0),
    "short int8 rows with a scale for each expert": partial(rounding_rows, 21, float32, 4),
    "bias update": partial(balancing, int32),
    "bias update from a floating load": partial(balancing, bfloat16),
    "z-loss": partial(losing, moeroute.z_loss),
    "load-balancing loss": partial(losing, moeroute.load_balancing_loss, scoring="sigmoid"),
    "loss per sequence": partial(losing, moeroute.load_balancing_loss, scoring="sigmoid", per_sequence=True),
    "experts with few rows": partial(applying_experts, 3, 288, 136, bfloat16),
    "experts with more rows": partial(applying_experts, 70, 288, 136, float16, activation="gelu", gated=False),
    "experts that learn": partial(
        applying_experts, 200, 288, 136, bfloat16, learners=["tokens", "weights", "up", "down"]
    ),
    "float32 experts of odd size": partial(applying_experts, 70, 99, 35, float32, learners=["up"], activation="relu2"),
    "gpt-oss with LoRA": partial(
        applying_experts, 3, 288, 288, bfloat16, learners=["up_b"], scheme="mxfp4", rank=8, factors=float32, **GPT_OSS
    ),
    "int4 experts": partial(applying_experts, 3, 288, 288, bfloat16, scheme="int4 by 128 with zeros"),
    "fp8 experts": partial(applying_experts, 70, 288, 288, bfloat16, scheme="fp8 by block", activation="gelu_tanh"),
    "many rows": partial(projecting, 400, bfloat16),
    "float16 rows by int8": partial(projecting, 400, float16, scheme="int8 by 64 with zeros"),
    "quantised dense layer": quantized_layer,
}

if __name__ == "__main__":
    for prepare in CALLS.values():
        prepare(Inputs(torch.device("cuda")))()
    torch.cuda.synchronize()
    print(f"made {len(CALLS)} calls")
