"""Each operator's definition in float64, written for clarity and differentiable by autograd.

Nothing here is shared with a back end, so that the reference back end can be judged too.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moeroute.ops.activation import ClampedSwiGLU
from moeroute.ops.gate import Choice, Groups
from moeroute.ops.plan import Plan
from moeroute.ops.projection import Projection
from moeroute.ops.quantized import QuantizedWeight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (-x / math.sqrt(2)).erfc() / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
}


def scores(logits: Tensor, scoring: str) -> Tensor:
    x = logits.double()
    if scoring == "softmax":
        return x.softmax(-1)
    if scoring == "sigmoid":
        return torch.nn.functional.logsigmoid(x).exp()  # Autograd's slope of sigmoid cancels for large x.
    tail = x < -20
    return torch.where(tail, (x.where(tail, 0) / 2).exp(), x.where(~tail, 0).logaddexp(x.new_zeros(())).sqrt())


def ranked(keys: Tensor) -> Tensor:
    """Positions from best to worst. Sorted on the CPU, where all NaNs tie and so do both zeros."""
    return keys.cpu().argsort(dim=-1, descending=True, stable=True).to(keys.device)


def group_ratings(ratings: Tensor, groups: Groups) -> Tensor:
    return ratings.unflatten(-1, (groups.count, -1)).topk(groups.top).values.sum(-1)


def choose(logits: Tensor, k: int, scoring: str, bias: Tensor | None, groups: Groups | None) -> Tensor:
    ratings = scores(logits, scoring) + (0 if bias is None else bias.double())
    order = ranked(logits.double() if bias is None else ratings)
    if groups is not None:
        size = logits.shape[-1] // groups.count
        kept = ranked(group_ratings(ratings, groups)).argsort(-1) < groups.keep
        order = order[kept.gather(-1, order // size)].view(*logits.shape[:-1], groups.keep * size)
    return order[..., :k]


def gate(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    mask: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> Choice:
    ids = choose(logits.detach(), k, scoring, bias, groups) if expert_ids is None else expert_ids.long()
    valid = (ids >= 0) & (ids < logits.shape[-1])
    if mask is not None:
        valid = valid & mask[..., None]
    real = logits.double().where(valid.any(-1, keepdim=True), 0)
    weights = scores(real, scoring).gather(-1, ids.where(valid, 0)).where(valid, 0)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Choice((weights * scale).where(valid, 0), ids.where(valid, -1).int())


def choice_from_map(routing_map: Tensor, k: int, probs: Tensor | None = None) -> Choice:
    chosen = [[expert for expert, is_set in enumerate(row) if is_set] + [-1] * k for row in routing_map.tolist()]
    ids = torch.tensor([row[:k] for row in chosen], dtype=torch.int64, device=routing_map.device).view(-1, k)
    weights = torch.ones_like(ids) if probs is None else probs.gather(1, ids.clamp(min=0))
    return Choice(weights.double().where(ids >= 0, 0), ids.int())


def make_plan(
    expert_ids: Tensor,
    num_experts: int,
    *,
    local_experts: range | None = None,
    capacity: int | None = None,
    align: int = 1,
    pad_to_capacity: bool = False,
    priority: Tensor | None = None,
) -> Plan:
    """The trimmed plan."""
    queues: dict[int, list[int]] = {e: [] for e in (range(num_experts) if local_experts is None else local_experts)}
    slots = list(enumerate(expert_ids.flatten().tolist()))
    for slot, expert in slots if priority is None else map(slots.__getitem__, ranked(priority.flatten()).tolist()):
        if expert in queues and len(queues[expert]) != capacity:
            queues[expert].append(slot)
    slot_to_row, offsets = [-1] * expert_ids.numel(), []
    row_to_slot: list[int] = []
    for queue in queues.values():
        queue.sort()
        for row, slot in enumerate(queue, len(row_to_slot)):
            slot_to_row[slot] = row
        row_to_slot += queue + [-1] * ((capacity or 0) - len(queue) if pad_to_capacity else -len(queue) % align)
        offsets.append(len(row_to_slot))
    fields = (slot_to_row, row_to_slot, [len(queue) for queue in queues.values()], offsets)
    first, *rest = (expert_ids.new_tensor(field, dtype=torch.int32) for field in fields)
    return Plan(first.view(expert_ids.shape), *rest)


def permute(tokens: Tensor, row_to_slot: Tensor, k: int) -> Tensor:
    padded = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])
    return padded[row_to_slot.long().div(k, rounding_mode="floor")]


def unpermute(rows: Tensor, index: Tensor, weights: Tensor | None, bounds: Sequence[int] | None = None) -> Tensor:
    """`index` [T, k] names row i - start for start <= i < end; by default `bounds` takes in all the rows."""
    start, end = (0, rows.shape[0]) if bounds is None else bounds
    named = (index.long() >= start) & (index.long() < end)
    factors = (named.double() if weights is None else weights.double().where(named, 0))[..., None]
    terms = factors.new_zeros(*index.shape, rows.shape[1])
    # Widening first makes autograd sum a repeated row's gradient in float64, but copies all the rows.
    terms[named] = (rows.double() if rows.requires_grad else rows)[index.long()[named] - start].double()
    # A finite row of weight 0 stays, so that the weight has its derivative.
    return (terms.where((factors != 0) | terms.isfinite(), 0) * factors).sum(1)


def mix_experts(
    tokens: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, run: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Each token's weighted sum of its experts, of any kind. `run(expert, rows)` applies one to float64 rows."""
    tokens, weights = tokens.double(), weights.double()  # First, so that autograd sums their gradients in float64.
    total = tokens.where(tokens.new_zeros((), dtype=torch.bool), 0)  # Zeros, but in autograd if no expert is chosen.
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < num_experts:
            token, choice = (expert_ids == expert).nonzero(as_tuple=True)
            total = total.index_add(0, token, run(expert, tokens[token]) * weights[token, choice, None])
    return total


def project(rows: Tensor, projection: Projection | Tensor, expert: int) -> Tensor:
    weight, bias, lora = projection if isinstance(projection, Projection) else Projection(projection)
    matrix = weight[expert]
    matrix = (matrix.dequantize() if isinstance(matrix, QuantizedWeight) else matrix).double()
    if lora is not None:
        matrix = matrix + lora.scale * lora.b[expert].double() @ lora.a[expert].double()
    return rows.double() @ matrix.T + (0 if bias is None else bias[expert].double())


def grouped_linear(rows: Tensor, projection: Projection | Tensor, offsets: Tensor) -> Tensor:
    start, runs = 0, []
    for expert, end in enumerate(offsets.tolist()):
        runs.append(project(rows[start : max(start, end)], projection, expert))
        start += len(runs[-1])
    return torch.nn.functional.pad(torch.cat(runs), (0, 0, 0, len(rows) - start))


def activate(gates: Tensor, values: Tensor | None, activation: str | ClampedSwiGLU) -> Tensor:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](gates) * (1 if values is None else values)
    limit, alpha, shift = activation
    gates = gates.clamp(max=limit)
    return gates * (alpha * gates).sigmoid() * (1 if values is None else values.clamp(-limit, limit) + shift)


def apply_experts(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_proj: Projection | Tensor,
    down_proj: Projection | Tensor,
    *,
    activation: str | ClampedSwiGLU = "silu",
    gated: bool = True,
    interleaved: bool = False,
) -> Tensor:
    def run(expert: int, rows: Tensor) -> Tensor:
        rows = project(rows, gate_up_proj, expert)
        gates, values = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.tensor_split(2, -1)
        return project(
            activate(gates, values, activation) if gated else activate(rows, None, activation), down_proj, expert
        )

    experts = len(down_proj.weight if isinstance(down_proj, Projection) else down_proj)
    return mix_experts(tokens, expert_ids, weights, experts, run)


def load_balancing_terms(logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax") -> Tensor:
    """What each token adds to the loss. One whose ids are all -1 is padding; other ids out of range are no load."""
    experts, ids = logits.shape[-1], expert_ids.long()
    real = (ids != -1).any(-1)
    load = ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts).double()
    ratings = scores(logits.where(real[..., None], 0), scoring)
    shares = ratings / (ratings.sum(-1, keepdim=True) + 1e-20)
    return experts * (shares @ load).where(real, 0) / (load.sum() * real.sum()).clamp(min=1)


def load_balancing_loss(
    logits: Tensor, expert_ids: Tensor, *, scoring: str = "softmax", per_sequence: bool = False
) -> Tensor:
    if per_sequence:
        sequences = zip(logits[None].flatten(0, -3), expert_ids[None].flatten(0, -3), strict=True)
        losses = [load_balancing_loss(x, ids, scoring=scoring) for x, ids in sequences if (ids != -1).any()]
        return sum(losses, logits.new_zeros((), dtype=torch.float64)) / max(len(losses), 1)
    return load_balancing_terms(logits, expert_ids, scoring=scoring).sum()


def z_loss(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    squares = (logits if mask is None else logits[mask]).double().logsumexp(-1).square()
    return squares.sum() / max(squares.numel(), 1)
