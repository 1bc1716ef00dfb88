"""What a GEMM does to its accumulators before it stores them."""

import triton
import triton.language as tl

from moeroute.backends.triton.floats import load_float


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        share = tl.where(x < 0, 0.0, 1.0)
    return x * share


@triton.jit
def epilogue(
    acc: tl.tensor,
    acc_up: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """With an ACTIVATION, `acc` gates `acc_up`. `bias` is [E, N]."""
    if ACTIVATION is not None:
        acc = _activate(acc, ACTIVATION) * acc_up
    if bias is not None:
        acc += load_float(bias + expert.to(tl.int64) * N + n, n < N)[None, :]
    return acc
