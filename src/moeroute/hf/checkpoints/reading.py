"""From a checkpoint's tensors to a state dict for transformers.

Every header is checked before a weight is read. Experts are then read one at a time, into their final memory.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from moeroute.hf import private
from moeroute.hf.checkpoints import encoded, fp8, own
from moeroute.hf.checkpoints.compressed import CompressedTensors
from moeroute.hf.checkpoints.damage import reported_as
from moeroute.hf.checkpoints.encoded import Encoded, Parts, Shape
from moeroute.hf.checkpoints.files import Stored, in_memory
from moeroute.hf.checkpoints.layout import Reader
from moeroute.hf.checkpoints.mxfp4 import Mxfp4
from moeroute.hf.checkpoints.names import Names, Place, stored_name
from moeroute.hf.checkpoints.torchao import Torchao
from moeroute.hf.transposed import TransposedWeight
from moeroute.ops.quantization import quantize
from moeroute.ops.quantized import QuantizedWeight
from moeroute.runtime.checks import FLOATING
from moeroute.runtime.errors import ArgumentError, invalid

_READERS: dict[str, Callable[[dict[str, Any]], Reader]] = {
    "fp8": fp8.Fp8,
    "fbgemm-fp8": fp8.Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "torchao": Torchao,
    own.METHOD: own.Own,
}
# A checkpoint may say how to round activations and the attention's cache. Our products make their own choice.
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|q|k|v|kv)_(global_)?(scale|zero_point|scale_ub)")


class Target(NamedTuple):
    """A parameter that can be packed."""

    format: str | None
    """What it becomes if it is stored floating."""
    is_transposed: bool = False


class Deferred:
    """transformers takes `[...]` of each value in a state dict when it comes to load it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read

    def __getitem__(self, everything: Any) -> Tensor:
        return self.read()


class _Source(NamedTuple):
    name: str
    parts: Parts
    place: Place

    @property
    def is_floating(self) -> bool:
        return self.parts.keys() == {""} and self.parts[""].dtype in FLOATING.members


class _Job(NamedTuple):
    sources: list[_Source]
    run: Callable[[], dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for source in self.sources for part in source.parts.values())


def reader_for(config: Any) -> Reader | None:
    """`config` is a `quantization_config`, or None."""
    if not config:
        return None
    if not isinstance(config, dict):
        config = config.to_dict() if hasattr(config, "to_dict") else {"quant_method": config}
    method = config.get("quant_method") or ("compressed-tensors" if "config_groups" in config else None)
    reader = _READERS.get(str(getattr(method, "value", method)).lower().replace("_", "-"))
    if reader is None:
        raise invalid("quantization_config.quant_method", f"one of {', '.join(_READERS)}", repr(method))
    with reported_as(f"quantization_config is not that of {method}"):
        return reader(config)


class Reading:
    """Making one checks the checkpoint against `names.model`, which needs no data."""

    def __init__(
        self, tensors: Mapping[str, Stored], reader: Reader | None, names: Names, targets: Mapping[str, Target]
    ) -> None:
        self.reader, self.names, self.targets = reader, names, targets
        self.deferred: dict[str, Deferred] = {}
        self.quantised: dict[str, str] = {}
        """The format of each of the model's tensors that is stored quantised."""
        self.jobs: list[_Job] = []
        by_target = defaultdict(list)
        for name, parts in self._by_owner(tensors).items():
            if (place := names.place(name)) is None:  # transformers knows which of these deserve a warning.
                self.deferred |= {part.name: Deferred(part.read) for part in parts.values()}
            else:
                by_target[place.target].append(_Source(name, parts, place))
        self._check_complete({target for sources in by_target.values() for target in sources[0].place.targets})
        for target, sources in by_target.items():
            self._plan(target, sources)

    def state_dict(self) -> dict[str, Deferred]:
        """What needs no conversion of ours is read later, by transformers."""
        state, total = dict(self.deferred), sum(job.nbytes for job in self.jobs)
        with tqdm(total=total, desc="Reading experts", unit="B", unit_scale=True) as progress:
            for job in self.jobs:
                state |= {name: Deferred(tensor.detach) for name, tensor in job.run().items()}
                progress.update(job.nbytes)
        return state

    def _by_owner(self, tensors: Mapping[str, Stored]) -> dict[str, Parts]:
        owners: dict[str, Parts] = defaultdict(dict)
        for key, stored in tensors.items():
            if self.reader is None or self.names.is_models(key):
                owners[key][""] = stored
            elif not _OF_ACTIVATIONS.fullmatch(key):
                name, suffix = self.reader.owner(key)
                if (other := owners[name].setdefault(suffix, stored)) is not stored:
                    raise ArgumentError(f"the checkpoint has both {other.name} and {key}")
        return owners

    def _check_complete(self, found: set[str]) -> None:
        model = self.names.model
        ties = model.all_tied_weights_keys
        tied = {name for pair in ties.items() if found.intersection(pair) for name in pair}
        tied |= {name for name, source in ties.items() if source in tied}
        missing = self.names.state.keys() - found - tied
        if missing := [
            name for name in self.names.state if name in missing and not private.may_be_missing(model, name)
        ]:
            raise lacking(model, missing)

    def _plan(self, target: str, sources: list[_Source]) -> None:
        wanted, first = self.names.state[target], sources[0]
        is_experts = target in self.targets and wanted.ndim == 3
        if any(source.place.expert is not None for source in sources):
            self.jobs.append(_Job(sources, self._plan_by_expert(target, sources)))
        elif first.place.converter is not None and is_experts:
            self.jobs.append(_Job(sources, self._plan_conversion(target, sources)))
        elif first.place.converter is not None:
            self.deferred |= {source.name: self._as_floating(source, None) for source in sources}
        elif len(sources) > 1:
            raise ArgumentError(f"the checkpoint has both {first.name} and {sources[1].name} for {target}")
        elif is_experts:
            self.jobs.append(_Job(sources, self._plan_experts(target, first)))
        elif target in self.targets and (matrix := self._plan_matrix(target, first)):
            self.jobs.append(_Job(sources, lambda: {first.name: matrix()}))
        else:
            self.deferred[first.name] = self._as_floating(first, tuple(wanted.shape))

    def _plan_by_expert(self, target: str, sources: list[_Source]) -> Callable[[], dict[str, Tensor]]:
        experts, n, k = self._matrices_shape(target)
        example = next(source for source in sources if source.place.expert is not None)
        parts, grid = example.place.parts, dict[tuple[int | None, int], _Source]()
        for source in sources:
            expert = source.place.expert
            if (
                expert is None
                or expert >= experts
                or grid.setdefault((expert, source.place.part), source) is not source
            ):
                raise ArgumentError(f"{source.name} is one too many for the {experts} experts of {target}")
        for expert, part in itertools.product(range(experts), range(parts)):
            if (expert, part) not in grid:
                sibling = next((source for source in sources if source.place.part == part), None)
                name = re.sub(r"(.*)\.\d+\.", rf"\1.{expert}.", sibling.name) if sibling else "a projection"
                raise ArgumentError(f"the checkpoint lacks {name}, for expert {expert} of {target}")
        ordered = [[grid[expert, part] for part in range(parts)] for expert in range(experts)]
        shape, dtype = (n // parts, k), self.names.state[target].dtype
        if all(source.is_floating for source in sources):
            stored = [[encoded.checked(source.parts[""], shape) for source in row] for row in ordered]
            return self._stacking(target, lambda e: self._rounded(target, [part.read() for part in stored[e]], e))
        described = [[self._describe(source, shape) for source in row] for row in ordered]
        encoded.check_servable([part for row in described for part in row])
        return self._stacking(target, lambda expert: encoded.pack(described[expert], None, dtype))

    def _plan_experts(self, target: str, source: _Source) -> Callable[[], dict[str, Tensor]]:
        """All are in one tensor, of the parameter's own shape unless it is in gpt-oss's layout or in ours."""
        wanted, is_transposed = self.names.state[target], self.targets[target].is_transposed
        if source.is_floating:
            stored = encoded.checked(source.parts[""], tuple(wanted.shape))
            read = (lambda expert: stored.read(expert).T) if is_transposed else stored.read
            return self._stacking(target, lambda expert: self._rounded(target, [read(expert)], expert))
        if is_transposed and not isinstance(self.reader, Mxfp4 | own.Own):
            described = self._describe(source, tuple(wanted.shape)).transposed()
        else:
            described = self._describe(source, self._matrices_shape(target))
        encoded.check_servable([described])
        return self._stacking(target, lambda expert: encoded.pack([described], expert, wanted.dtype))

    def _plan_conversion(self, target: str, sources: list[_Source]) -> Callable[[], dict[str, Tensor]]:
        """Experts that transformers rearranges in a way of the family's own, a layer at a time."""
        refusal = ArgumentError(f"moeroute cannot rearrange the quantised {sources[0].name} as this family needs")
        if any(source.parts.keys() != {""} for source in sources):
            raise refusal

        def run() -> dict[str, Tensor]:
            made: dict[str, Tensor] = {}
            for name, tensor in self.names.convert([(s.name, s.place, s.parts[""].read()) for s in sources]).items():
                if tensor.dtype not in FLOATING.members:
                    raise refusal
                made |= self._plan_experts(name, _Source(name, {"": in_memory(name, tensor)}, Place(name)))()
            return made

        return run

    def _plan_matrix(self, target: str, source: _Source) -> Callable[[], Tensor] | None:
        """None if the dense layer is not to be packed yet. A tied one must first be given to the embedding."""
        wanted, ties = self.names.state[target], self.names.model.all_tied_weights_keys
        if not source.is_floating:
            described = self._describe(source, tuple(wanted.shape))
            return (
                (lambda: fp8.rejoined(encoded.pack([described], None, wanted.dtype))) if described.is_servable else None
            )
        stored = encoded.checked(source.parts[""], tuple(wanted.shape))
        is_packed = self.targets[target].format is not None and target not in ties
        return (lambda: self._rounded(target, [stored.read()], None)) if is_packed else None

    def _as_floating(self, source: _Source, shape: Shape | None) -> Deferred:
        """`shape` is None where a converter comes between the stored tensor and the model's."""
        wanted = self.names.state[source.place.target]
        if source.is_floating or (source.parts.keys() == {""} and not wanted.is_floating_point()):
            stored = source.parts[""]
            return Deferred((stored if shape is None else encoded.checked(stored, shape)).read)
        if shape is None and (stored_shape := source.parts.get("_shape")):
            shape = tuple(stored_shape.read().tolist())
        described = self._describe(source, shape or encoded.required(source.name, source.parts, "").shape)
        return Deferred(functools.partial(described.dequantize, wanted.dtype))

    def _describe(self, source: _Source, shape: Shape) -> Encoded:
        target = source.place.target
        if self.reader is None:
            raise ArgumentError(f"{source.name} is {source.parts[''].dtype}, but there is no quantization_config")
        if source.is_floating:
            raise ArgumentError(f"{source.name} is floating, but other parts of {target} are quantised")
        if len(shape) != 2 and target not in self.targets:
            raise ArgumentError(f"{source.name} is quantised, but it is neither one matrix nor the routed experts")
        described = self.reader.describe(source.name, source.parts, shape, target)
        self.quantised[target] = described.scheme.format
        return described

    def _matrices_shape(self, target: str) -> Shape:
        wanted = self.names.state[target]
        return tuple((wanted.mT if self._is_transposed(target) else wanted).shape)

    def _is_transposed(self, target: str) -> bool:
        return target in self.targets and self.targets[target].is_transposed

    def _rounded(self, target: str, parts: list[Tensor], expert: int | None) -> Tensor:
        """It goes by way of the model's dtype, so that it equals what `patch` makes of the floating model."""
        matrix = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self.names.state[target].dtype)
        format = self.targets[target].format if target in self.targets else None
        try:
            return matrix if format is None else quantize(matrix, format)
        except ArgumentError as error:
            raise ArgumentError(f"{target}{'' if expert is None else [expert]}: {error}") from error

    def _stacking(self, target: str, matrix: Callable[[int], Tensor]) -> Callable[[], dict[str, Tensor]]:
        def run() -> dict[str, Tensor]:
            weight = encoded.stacked(target, len(self.names.state[target]), matrix)
            if not isinstance(weight, QuantizedWeight):
                return {target: weight.mT.contiguous() if self._is_transposed(target) else weight}
            weight = fp8.rejoined(weight)
            return {target: TransposedWeight(weight) if self._is_transposed(target) else weight}

        return run


def lacking(model: Any, missing: list[str]) -> ArgumentError:
    name, more = stored_name(model, missing[0]), f", and {len(missing) - 1} more" * (len(missing) > 1)
    return ArgumentError(f"the checkpoint lacks {name}{f' (for {missing[0]})' * (name != missing[0])}{more}")
