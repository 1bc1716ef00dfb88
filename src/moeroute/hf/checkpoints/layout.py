"""What every layout of quantised weights can do."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moeroute.backends.formats import PANEL_N, Codes
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Shape
from moeroute.ops.quantized import QuantizedWeight


class Reader(Protocol):
    """Made from a config's `quantization_config`, which it refuses if the whole checkpoint is beyond it."""

    def owner(self, key: str) -> tuple[str, str]:
        """The name that a stored tensor's parameter has in a floating checkpoint, and the suffix of this part."""

    def describe(self, name: str, parts: Parts, shape: Shape, parameter: str) -> Encoded:
        """Check the parts' headers against `shape` [..., N, K]. `parameter` is the model's own name for them."""


class Entry(NamedTuple):
    """A quantised parameter that is to be saved."""

    parameter: str
    weight: QuantizedWeight
    matrices: dict[str, tuple[int | None, slice]]
    """By its name in a checkpoint, the expert and the rows of each. Empty for experts that are stored as one tensor."""
    is_stacked: bool = False
    """Whether transformers stacks these experts as it reads them, with code that knows fewer schemes."""

    @property
    def is_experts(self) -> bool:
        return self.weight.ndim == 3

    def codes(self) -> Iterator[tuple[str, Codes]]:
        """Each of `matrices`, with scales for every row. One that names no expert is the whole weight."""
        weight = self.weight
        for name, (expert, rows) in self.matrices.items():
            values, scales, zeros = (weight if expert is None else weight.like(weight.packed[expert])).codes()
            if weight.packing.shares_scales:
                scales = scales.repeat_interleave(PANEL_N, -2)[..., : values.shape[-2], :]
            yield name, Codes(values[rows].clone(), scales[rows].clone(), None if zeros is None else zeros[rows])


class Written(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Unfit(Exception):
    """Why a layout cannot hold a model."""
