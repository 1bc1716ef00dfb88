"""The gate in one launch, for rows that fit in registers."""

import dataclasses
import functools

import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.layout import dense, dense_index, dense_rows
from moeroute.backends.protocol import GateSpec
from moeroute.backends.triton.floats import load_float, sum_pairwise
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.launch import WARP, Variant, await_inputs, power_of_two, vector_width
from moeroute.backends.triton.routing.choice import pick_scores, store_choice
from moeroute.backends.triton.routing.gate_wide import gate_wide
from moeroute.backends.triton.routing.ranking import EXCLUDED, best_columns, keep_best_groups, to_keys
from moeroute.backends.triton.routing.scores import LOWEST, RENORMALIZE_EPSILON, exp_below, raw_score

MAX_WIDTH = 8192  # A column number must fit in the 13 low bits that float16 leaves unused in a float32.
MAX_GROUPS = 32  # The kept ones are bits of one word.
MAX_CHOICES = 64  # Beyond this, sorting a row is quicker than a pass for each choice.
# Up to this many tokens the GPU is not full, so each gets a warp and finishes soon. Beyond it each thread takes many
# logits of one token, which saves exchanges between threads.
FEW_TOKENS = 1024
_MOST_PER_THREAD = 32


@dataclasses.dataclass(frozen=True)
class GateTile:
    """The gate's options, and the part of the logits that one program holds."""

    experts: int
    k: int
    scoring: tl.constexpr  # Triton passes no bare string from one function to another.
    renormalize: bool
    groups: int
    kept_groups: int
    group_top: int
    group_width: int  # A group's experts, padded to a power of two,
    width: int  # and so are all the groups,
    slots: int  # and k.
    tokens: int
    lanes: int  # The columns that a token's threads cover with one load each.


@triton.jit
def _expert_at(column: tl.tensor, G: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert in each column of the padded tile, and whether there is one."""
    SIZE: tl.constexpr = G.experts // G.groups
    if G.groups == 1 or G.group_width == SIZE:
        expert = column
        real = column < G.experts
    else:
        expert = column // G.group_width * SIZE + column % G.group_width
        real = (column % G.group_width < SIZE) & (column < G.groups * G.group_width)
    return expert, real


@triton.jit
def _load_tile(matrix: tl.tensor, count: tl.tensor, stride: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Load this program's rows in strips of `lanes` columns, one below the other, and then put those side by side.

    Triton deals threads along a row first. This way a row goes to few threads, each with a piece of every strip.
    """
    STRIPS: tl.constexpr = G.width // G.lanes
    line = tl.arange(0, STRIPS * G.tokens)[:, None]
    token = tl.minimum(tl.program_id(0) * G.tokens + line % G.tokens, count - 1)
    expert, real = _expert_at(line // G.tokens * G.lanes + tl.arange(0, G.lanes)[None, :], G)
    strips = tl.reshape(load_float(matrix + token.to(tl.int64) * stride + expert, real), (STRIPS, G.tokens, G.lanes))
    return tl.reshape(tl.permute(strips, (1, 0, 2)), (G.tokens, G.width))


@triton.jit
def _choose(
    x: tl.tensor,
    real: tl.tensor,
    bias: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    NARROW: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    ratings = raw_score(x, peak, G.scoring, False) * (1 / total)
    if bias is not None:
        ratings += _load_tile(bias, 1, 0, G)
    ranked = x if bias is None else ratings
    keys = tl.where(real, to_keys(ranked), EXCLUDED)
    if G.groups > 1:
        keys = keep_best_groups(keys, tl.where(real, to_keys(ratings), EXCLUDED), G)
    return _expert_at(best_columns(keys, G.k, G.slots, NARROW and bias is None), G)[0]


@triton.jit
def gate_tokens(
    logits: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    replay: tl.tensor,
    finished: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    row_idx: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    G: tl.constexpr,
) -> None:
    token, j = block_of(tl.program_id(0), G.tokens)[:, None], tl.arange(0, G.slots)[None, :]
    rows = logits + tl.minimum(token, count - 1) * stride
    _, real = _expert_at(tl.arange(0, G.width)[None, :], G)
    x = tl.where(real, _load_tile(logits, count, stride, G), LOWEST)
    # Renormalising cancels the total when the best logit is among the chosen.
    CANCELS: tl.constexpr = G.renormalize and G.groups == 1 and bias is None and replay is None
    peak, total = 0.0, 1.0
    if G.scoring == "softmax":
        peak = tl.max(x, 1, keep_dims=True)
        if not CANCELS:
            total = sum_pairwise(exp_below(x, peak, False))
    if replay is None:
        chosen, valid = _choose(x, real, bias, peak, total, logits.dtype.element_ty != tl.float32, G), j < G.k
    else:
        chosen, valid = locate(replay + token * G.k + j, (token < count) & (j < G.k), 0, G.experts)
    picked = pick_scores(rows, chosen, valid, peak, G.scoring)
    if G.renormalize:
        total = sum_pairwise(picked) + total * RENORMALIZE_EPSILON
    weight = picked / total * scale
    store_choice(mask, finished, weights, ids, row_idx, count, token, j, weight, chosen, valid, G.experts, G.k)


@triton.jit
def _gate(
    logits: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    replay: tl.tensor,
    finished: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    row_idx: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    scale: tl.float32,
    G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    gate_tokens(logits, bias, mask, replay, finished, weights, ids, row_idx, count, stride, scale, G)


def padded_width(spec: GateSpec, experts: int) -> int | None:
    """The columns of a tile, or None if this gate is not for tiles."""
    width = power_of_two(spec.groups) * power_of_two(experts // spec.groups)
    return width if width <= MAX_WIDTH and spec.k <= MAX_CHOICES and spec.groups <= MAX_GROUPS else None


def gate_tile(spec: GateSpec, experts: int, vector: int, warps: int, per_thread: int) -> GateTile:
    """The tile in which each thread holds `per_thread` logits of one token, `vector` from each load."""
    group_width = power_of_two(experts // spec.groups)
    width = power_of_two(spec.groups) * group_width
    threads = width // per_thread
    return GateTile(
        experts,
        spec.k,
        tl.constexpr(spec.scoring),
        spec.renormalize,
        spec.groups,
        spec.kept_groups,
        spec.group_top,
        group_width,
        width,
        slots=power_of_two(spec.k),
        tokens=warps * WARP // threads,
        lanes=threads * min(vector, per_thread),
    )


def gate_inputs(
    spec: GateSpec, logits: Tensor, bias: Tensor | None, mask: Tensor | None, replay: Tensor | None
) -> tuple[tuple[Tensor, Tensor | None, Tensor | None, Tensor | None], int, int]:
    """The four inputs as kernels take them, the logits' row stride, and how many logits one load can take."""
    logits, stride = dense_rows(logits)
    vector = vector_width(logits.itemsize, stride | logits.shape[1] // spec.groups)
    return (logits, dense(bias), dense(mask), None if replay is None else dense_index(replay)), stride, vector


def gate_multiples(vector: int) -> dict[str, int]:
    return {"logits": vector, "bias": min(vector, 4), "stride": vector, "weights": 4, "ids": 4, "row_idx": 4}


@functools.lru_cache(maxsize=1024)
def _variant(spec: GateSpec, experts: int, vector: int, few: bool, narrow: bool) -> Variant | None:
    width = padded_width(spec, experts)
    if width is None:
        return None
    thinnest = min(width // WARP, _MOST_PER_THREAD)
    if few and thinnest:
        per_thread = thinnest
    elif narrow and width >= 128:
        per_thread = _MOST_PER_THREAD
    else:  # Keys that are not narrow take more registers, and the GPU may have to wait while one warp settles a tie.
        per_thread = max(thinnest, min(width, _MOST_PER_THREAD // 2))
    # One warp needs no barriers. But programs start at about one a nanosecond, so of many tokens each takes several.
    threads = width // per_thread
    warps = 2 if threads == WARP and not few else max(threads // WARP, 1)
    return Variant(_gate, warps, gate_multiples(vector), G=gate_tile(spec, experts, vector, warps, per_thread))


def gate(
    spec: GateSpec,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    replay: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    finished: Tensor | None = None,
    row_idx: Tensor | None = None,
) -> None:
    count, experts = logits.shape
    if count == 0:
        return
    inputs, stride, vector = gate_inputs(spec, logits, bias, mask, replay)
    tensors = (*inputs, dense(finished), weights, ids, row_idx)
    variant = _variant(spec, experts, vector, count <= FEW_TOKENS, bias is None and logits.itemsize == 2)
    if variant is None:
        gate_wide(spec, vector, *tensors)
    else:
        variant.launch(-(-count // variant.constants["G"].tokens), tensors, count, stride, spec.scale)
