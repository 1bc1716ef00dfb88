"""What becomes of a GEMM's sums [N, M]."""

import triton
import triton.language as tl

from moeroute.backends.triton.floats import store_float
from moeroute.backends.triton.gemm.activations import as_kept, gate_value, up_value
from moeroute.backends.triton.gemm.weights import tile_rows


@triton.jit
def epilogue(
    acc: tl.tensor,
    pre_activations: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    W: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Activate and store. With a gate, the tile has strips of the gate's columns and of up's by turns."""
    N: tl.constexpr = acc.shape[0]
    M: tl.constexpr = acc.shape[1]
    PARTS: tl.constexpr = 1 if A.gate == "none" else 2
    STRIP: tl.constexpr = W.strip if A.gate == "halves" else 1
    if pre_activations is not None:
        n, is_up = tile_rows(block, N, W)[:, None], tl.arange(0, N)[:, None] // STRIP % PARTS == 1
        is_inside = n < (tl.where(is_up, W.n, W.n // 2) if A.gate == "halves" else W.n)
        store_float(pre_activations + row * W.n + n, as_kept(acc, is_up, A), exists & is_inside)
    if PARTS == 2:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (N // 2 // STRIP, 2, STRIP, M)), (0, 2, 3, 1)))
        acc = tl.reshape(gate_value(gate, A) * up_value(up, A), (N // 2, M))
    elif A.name != "":
        acc = gate_value(acc, A)
    column = block * (N // PARTS) + tl.arange(0, N // PARTS)[:, None]
    store_float(out + row * (W.n // PARTS) + column, acc, exists & (column < W.n // PARTS))
