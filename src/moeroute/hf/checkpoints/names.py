"""Which of a model's tensors each of a checkpoint's belongs to, by transformers' own table of conversions."""

import copy
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import conversion_mapping
from transformers import core_model_loading as conversions

from moeroute.hf.checkpoints.layout import Unfit

# How llm-compressor and Llama 4's own files name the experts of a family that otherwise stores them as one tensor.
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")
_JOINED = {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), "down_proj": ("down_proj", 0, 1)}


class Place(NamedTuple):
    target: str
    """The model's tensor, or the first of several."""
    expert: int | None = None
    """If the stored tensor is one expert's matrix [N, K], or the `part`-th of `parts` equal runs of its rows."""
    part: int = 0
    parts: int = 1
    converter: Any = None
    """If only transformers' code can make the target, with the `pattern` by which it knows this input."""
    pattern: str = ""

    @property
    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [""]
        return [self.target.replace(patterns[0], pattern) for pattern in patterns]


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        self.model, self.state = model, model.state_dict()
        table = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
        self.renamings = [entry for entry in table if isinstance(entry, conversions.WeightRenaming)]
        self.converters = [entry for entry in table if isinstance(entry, conversions.WeightConverter)]

    def is_models(self, key: str) -> bool:
        """Whether the model has this very tensor, perhaps under another name."""
        return key in self.state or self._renamed(key, [])[0] in self.state

    def place(self, key: str) -> Place | None:
        target, pattern = self._renamed(key, self.converters)
        if target not in self.state:
            return Place(key) if key in self.state else self._place_of_one_expert(key)
        if pattern is None:
            return Place(target)
        converter = next(converter for converter in self.converters if pattern in converter.source_patterns)
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        stacking = [(conversions.MergeModulelist, 0), (conversions.Concatenate, 1)]
        if steps in (stacking, stacking[:1]) and not self._flag(target, "is_transposed", False):
            patterns = converter.source_patterns
            return Place(target, _expert_in(key), patterns.index(pattern), len(patterns))
        return Place(target, converter=converter, pattern=pattern)

    def _place_of_one_expert(self, key: str) -> Place | None:
        if (found := _ONE_EXPERT.fullmatch(key)) is None:
            return None
        projection, part, parts = _JOINED[found[2]]
        target, _ = self._renamed(f"{found[1]}.{projection}", [])
        is_joined_so = target in self.state and self._flag(target, "is_concatenated", True)
        return Place(target, _expert_in(key), part, parts) if is_joined_so else None

    def _renamed(self, key: str, converters: list[Any]) -> tuple[str, str | None]:
        return conversions.rename_source_key(key, self.renamings, converters, self.model.base_model_prefix, self.state)

    def _flag(self, target: str, name: str, default: bool) -> bool:
        return getattr(self.model.get_submodule(target.rpartition(".")[0]), name, default)

    def convert(self, inputs: list[tuple[str, Place, Tensor]]) -> dict[str, Tensor]:
        """What a converter makes of the stored tensors, with their names and places."""
        converter, target = copy.deepcopy(inputs[0][1].converter), inputs[0][1].target
        for key, place, tensor in sorted(inputs, key=lambda entry: conversions.dot_natural_key(entry[0])):
            converter.add_tensor(target, key, place.pattern, tensor)
        return converter.convert(target, model=self.model, config=self.model.config)


def _expert_in(key: str) -> int:
    return int(re.findall(r"\.(\d+)(?=\.)", key)[-1])


def stored_matrices(model: Any, parameter: str, shape: torch.Size) -> dict[str, tuple[int | None, slice]]:
    """The name, expert and rows of each matrix that the family's checkpoints have for a parameter [..., N, K].

    It is empty if they store all experts as one tensor. transformers is asked to cut up a tensor of row numbers.
    """
    if len(shape) == 2:
        name = whole_name(model, parameter, shape)
        scales = conversions.revert_weight_conversion(model, {f"{parameter}_scale": _row_numbers(shape)})
        return {name if f"{name}_scale" in scales else parameter: (None, slice(None))}  # Some renamings miss them.
    n, numbers = shape[-2], _row_numbers(shape)
    pieces = conversions.revert_weight_conversion(model, {parameter: numbers})
    block, _, projection = parameter.rpartition(".")
    if become_linear_layers(model.get_submodule(block)):
        pieces = {
            f"{block}.{expert}.{name}.weight": rows.chunk(parts)[part]
            for expert, rows in enumerate(numbers)
            for name, (joined, part, parts) in _JOINED.items()
            if joined == projection
        }
    if any(
        piece.numel() != len(piece) or piece.ndim > 2 or (piece.flatten().diff() != 1).any()
        for piece in pieces.values()
    ):
        return {}
    starts = {name: divmod(int(piece[0]), n) for name, piece in pieces.items()}
    return {name: (expert, slice(row, row + len(pieces[name]))) for name, (expert, row) in starts.items()}


def whole_name(model: Any, parameter: str, shape: torch.Size) -> str:
    """The name of a parameter that the family's checkpoints hold as it is."""
    numbers = _row_numbers(shape)
    (name, piece), *others = conversions.revert_weight_conversion(model, {parameter: numbers}).items()
    if others or piece is not numbers:
        raise Unfit(f"this family's files hold {parameter} in another arrangement")
    return name


def _row_numbers(shape: torch.Size) -> Tensor:
    return torch.arange(shape[:-1].numel()).view(*shape[:-1], 1)


def become_linear_layers(experts: Any) -> bool:
    """Whether transformers reads a module's compressed-tensors weights into a linear layer for each matrix."""
    return type(experts).__name__ == "Llama4TextExperts"


def stored_name(model: Any, tensor: str) -> str:
    """For a message: how the family's checkpoints name one of the model's tensors, or its first piece."""
    return next(iter(conversions.revert_weight_conversion(model, {tensor: model.state_dict()[tensor]})))


def are_final(model: Any, tensors: dict[str, Tensor]) -> bool:
    """Whether `save_pretrained`, which converts what it is given, would leave these as they are."""
    reverted = conversions.revert_weight_conversion(model, tensors)
    return all(reverted.get(name) is tensor for name, tensor in tensors.items())
