"""The gate in one launch, for rows that fit in registers."""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from moeroute.backends.protocol import GateInputs, GateLaunch, GateSpec
from moeroute.backends.triton.floats import load_float, sum_pairwise
from moeroute.backends.triton.indexing import block_of, locate
from moeroute.backends.triton.kernel import Kernel
from moeroute.backends.triton.launch import Launch
from moeroute.backends.triton.overlap import await_inputs
from moeroute.backends.triton.routing.choice import output_dtypes, pick_scores, store_choice
from moeroute.backends.triton.routing.gate_wide import gate_wide
from moeroute.backends.triton.routing.ranking import EXCLUDED, best_columns, keep_best_groups, to_sort_keys
from moeroute.backends.triton.routing.scores import LOWEST, RENORMALIZE_EPSILON, exp_in_sum, raw_score
from moeroute.backends.triton.target import WARP, power_of_two, vector_width
from moeroute.runtime.metadata import Rows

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
    row_max: tl.tensor,
    row_sum: tl.tensor,
    NARROW: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    ratings = raw_score(x, row_max, G.scoring, False) * (1 / row_sum)
    if bias is not None:
        ratings += _load_tile(bias, 1, 0, G)
    ranked = x if bias is None else ratings
    keys = tl.where(real, to_sort_keys(ranked), EXCLUDED)
    if G.groups > 1:
        keys = keep_best_groups(keys, tl.where(real, to_sort_keys(ratings), EXCLUDED), G)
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
    # Renormalising cancels the row's sum when the best logit is among the chosen.
    CANCELS: tl.constexpr = G.renormalize and G.groups == 1 and bias is None and replay is None
    row_max, row_sum = 0.0, 1.0
    if G.scoring == "softmax":
        row_max = tl.max(x, 1, keep_dims=True)
        if not CANCELS:
            row_sum = sum_pairwise(exp_in_sum(x, row_max))
    if replay is None:
        chosen, valid = _choose(x, real, bias, row_max, row_sum, logits.dtype.element_ty != tl.float32, G), j < G.k
    else:
        chosen, valid = locate(replay + token * G.k + j, (token < count) & (j < G.k), 0, G.experts)
    picked = pick_scores(rows, chosen, valid, row_max, G.scoring)
    if G.renormalize:
        row_sum = sum_pairwise(picked) + row_sum * RENORMALIZE_EPSILON
    weight = picked / row_sum * scale
    store_choice(mask, finished, weights, ids, row_idx, count, token, j, weight, chosen, valid, G.experts, G.k)


@Kernel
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


def logits_per_load(spec: GateSpec, logits: Rows) -> int:
    return vector_width(logits.itemsize, logits.row_stride, logits.shape[-1] // spec.groups)


def gate_multiples(vector: int) -> dict[str, int]:
    return {"logits": vector, "bias": min(vector, 4), "stride": vector, "weights": 4, "ids": 4}


def _bind(spec: GateSpec, inputs: GateInputs, width: int, few: bool) -> tuple[Launch, int]:
    """The kernel for one size class, and the tokens that each of its programs takes."""
    logits, vector = inputs.logits, logits_per_load(spec, inputs.logits)
    thinnest = min(width // WARP, _MOST_PER_THREAD)
    if few and thinnest:
        per_thread = thinnest
    elif inputs.bias is None and logits.itemsize == 2 and width >= 128:
        per_thread = _MOST_PER_THREAD
    else:  # Keys that are not narrow take more registers, and the GPU may have to wait while one warp settles a tie.
        per_thread = max(thinnest, min(width, _MOST_PER_THREAD // 2))
    # One warp needs no barriers. But programs start at about one a nanosecond, so of many tokens each takes several.
    threads = width // per_thread
    warps = 2 if threads == WARP and not few else max(threads // WARP, 1)
    tile = gate_tile(spec, logits.shape[-1], vector, warps, per_thread)
    run = _gate.variant(warps, gate_multiples(vector) | {"row_idx": 4}, G=tile).bind(
        logits.device,
        "count logits bias mask replay finished weights ids row_idx",
        logits=logits,
        bias=inputs.bias,
        mask=inputs.mask,
        replay=inputs.replay,
        finished=inputs.finished,
        **output_dtypes(spec, inputs),
        stride=logits.row_stride,
        scale=spec.scale,
    )
    return run, tile.tokens


def gate(spec: GateSpec, inputs: GateInputs) -> GateLaunch:
    width = padded_width(spec, inputs.logits.shape[-1])
    if width is None:
        return gate_wide(spec, inputs, logits_per_load(spec, inputs.logits))
    few, many = _bind(spec, inputs, width, True), _bind(spec, inputs, width, False)

    def launch(
        tokens: int,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        replay: Tensor | None,
        finished: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        row_idx: Tensor | None,
    ) -> None:
        run, tile_tokens = few if tokens <= FEW_TOKENS else many
        run(-(-tokens // tile_tokens), tokens, logits, bias, mask, replay, finished, weights, ids, row_idx)

    return launch
