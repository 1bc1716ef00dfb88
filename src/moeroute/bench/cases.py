"""What to time: model shapes, cases, and each case's inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from moeroute import Choice, Groups, Plan, QuantizedWeight, gate, make_plan, quantize

Made = TypeVar("Made")


class Model(NamedTuple):
    name: str
    experts: int
    k: int
    hidden: int = 0
    intermediate: int = 0
    renormalize: bool = True
    groups: Groups | None = None
    """With groups the router is DeepSeek-V3's: sigmoid scores, a selection bias and a scale."""

    @classmethod
    def unnamed(cls, *sizes: int, **router: Any) -> "Model":
        """From E, k and, as far as the work needs them, H and I."""
        name = " ".join(f"{letter}={size}" for letter, size in zip("EkHI", sizes, strict=False))
        return cls(name, *sizes, **router)  # type: ignore[arg-type]


MODELS = {
    model.name: model
    for model in (
        Model("mixtral", 8, 2, 4096, 14336),
        Model("granite", 32, 8, 1024, 512),
        Model("qwen1.5", 60, 4, 2048, 1408, renormalize=False),
        Model("qwen3", 128, 8, 2048, 768),
        Model("gpt-oss", 128, 4, 2880, 2880),
        Model("deepseek-v3", 256, 8, 7168, 2048, groups=Groups(8, 4, 2)),
        Model("qwen3-next", 512, 10, 2048, 512),
    )
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Case(NamedTuple):
    work: str
    model: Model
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False
    """Time forward and backward together."""
    compiled: bool = False
    """Call moeroute through torch.compile."""
    strided: bool = False
    skew: float = 0.25
    """The spread of the experts' mean logits. At 0.25 the busiest of 128 gets about 2.6 times the mean load."""
    format: str | None = None
    """The experts' weights are quantised to this."""

    def __str__(self) -> str:
        flags = [flag for flag in ("backward", "compiled", "strided") if getattr(self, flag)]
        types = filter(None, [dtype_name(self.dtype), self.format])
        return " ".join([self.work, self.model.name, f"T={self.tokens}", *types, *flags])

    @property
    def row_bytes(self) -> int:
        """The size of the buffer that is sorted by expert."""
        return self.tokens * self.model.k * self.model.hidden * self.dtype.itemsize

    @property
    def expert_bytes(self) -> int:
        return 3 * self.model.experts * self.model.hidden * self.model.intermediate * self.dtype.itemsize


_PATTERN_LENGTH = 1_000_003  # A prime, so that rows do not repeat.
_EXPERT_BYTES = 400_000_000  # Smaller layers are rotated, as in a model, so that no cache holds their weights.
_QUANTIZED_EXPERTS = 7  # Others repeat these, which spares rounding billions of weights.


@functools.cache
def _pattern() -> Tensor:
    return torch.randn(_PATTERN_LENGTH, generator=torch.Generator().manual_seed(0))


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int, spread: float = 1.0) -> Tensor:
    """Normal values at the speed of a copy, by repeating one long pattern."""
    values = torch.empty(math.prod(shape), dtype=dtype, device=device)
    pattern = (_pattern().roll(7919 * seed)[: values.numel()] * spread).to(device, dtype)
    repeats, rest = divmod(values.numel(), _PATTERN_LENGTH)
    if repeats:
        values[: values.numel() - rest].view(repeats, -1).copy_(pattern)
    values[values.numel() - rest :] = pattern[:rest]
    return values.view(tuple(shape))


@functools.lru_cache(maxsize=1)
def _layers(model: Model, dtype: torch.dtype, format: str | None, device: torch.device) -> dict[Any, Any]:
    """Weights outlive a case, since the next one usually has the same model."""
    return {}


class Batch:
    """One set of a case's inputs, each made on first use. Routing differs from seed to seed."""

    def __init__(self, case: Case, device: torch.device, seed: int, activations: dict[Any, Tensor]) -> None:
        self.case, self.model, self.device, self.seed = case, case.model, device, seed
        self._activations = activations

    def activation(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """The same normal values for each role and shape. Batches can share these."""
        key = (role, shape, dtype or self.case.dtype)
        if key not in self._activations:
            self._activations[key] = noise(shape, key[2], self.device, sum(role.encode()))
        return self._activations[key]

    def _input(self, role: str, rows: int) -> Tensor:
        hidden = self.model.hidden
        return self.activation(role, rows, hidden + 3 * self.case.strided)[:, -hidden:]

    @cached_property
    def logits(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        width = self.model.experts + 3 * self.case.strided
        values = torch.randn(self.case.tokens, width, generator=generator)
        values += self.case.skew * torch.randn(width, generator=generator)
        return values.to(self.device, self.case.dtype)[:, -self.model.experts :]

    @cached_property
    def options(self) -> dict[str, Any]:
        """The router, as keyword arguments of `gate`."""
        if self.model.groups is None:
            return {"renormalize": self.model.renormalize}
        bias = noise([self.model.experts], torch.float32, self.device, 0, spread=0.02)
        return {"scoring": "sigmoid", "renormalize": True, "scale": 2.5, "bias": bias, "groups": self.model.groups}

    @cached_property
    def finished(self) -> Tensor:
        return self.logits[:, 0] > 1

    @cached_property
    def _choice(self) -> Choice:
        return gate(self.logits, self.model.k, **self.options)

    @property
    def weights(self) -> Tensor:
        """float32 [T, k]."""
        return self._choice.weights

    @property
    def ids(self) -> Tensor:
        """int32 [T, k]."""
        return self._choice.expert_ids

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.ids, self.model.experts)

    @property
    def tokens(self) -> Tensor:
        return self._input("tokens", self.case.tokens)

    @property
    def rows(self) -> Tensor:
        """What the experts return, [T*k, H]."""
        return self._input("rows", self.case.tokens * self.model.k)

    @property
    def eighth(self) -> tuple[int, int]:
        """The range of rows that one of eight ranks holds."""
        slots = self.case.tokens * self.model.k
        return 3 * slots // 8, 3 * slots // 8 + math.ceil(slots / 8)

    def out(self, rows: int) -> Tensor:
        return self.activation("out", rows, self.model.hidden)

    @property
    def projections(self) -> tuple[Tensor, Tensor]:
        """`gate_up_proj` and `down_proj`, quantised if the case has a format."""
        return self.of_layer("projections", lambda: (self._weights(1), self._weights(2)))

    @property
    def floating_projections(self) -> tuple[Tensor, Tensor]:
        """The same weights, for a peer that has to expand them."""
        up, down = self.projections
        return (
            self.of_layer("floating", lambda: (self._expanded(up), self._expanded(down)))
            if self.case.format
            else (up, down)
        )

    def of_layer(self, role: str, make: Callable[[], Made]) -> Made:
        """What `make` gives for this batch's layer of weights, kept for as long as those are."""
        layers = _layers(self.model, self.case.dtype, self.case.format, self.device)
        key = role, self.seed % math.ceil(_EXPERT_BYTES / self.case.expert_bytes)
        if key not in layers:
            layers[key] = make()
        return layers[key]

    def _weights(self, which: int) -> Tensor:
        (_, experts, _, hidden, width, *_), format = self.model, self.case.format
        n, k = (2 * width, hidden) if which == 1 else (hidden, width)
        drawn = noise((_QUANTIZED_EXPERTS if format else experts, n, k), self.case.dtype, self.device, which, k**-0.5)
        if format is None:
            return drawn
        few = quantize(drawn, format)
        return few.like(self._repeated(few.packed))

    def _expanded(self, weight: Tensor) -> Tensor:
        return self._repeated(cast(QuantizedWeight, weight[:_QUANTIZED_EXPERTS]).dequantize(self.case.dtype))

    def _repeated(self, few: Tensor) -> Tensor:
        return few[torch.arange(self.model.experts, device=self.device) % _QUANTIZED_EXPERTS]
