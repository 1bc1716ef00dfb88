"""A checkpoint's files, as tensors that are read on demand. No page of a file stays mapped."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_files

from moeroute.hf.checkpoints.damage import reported_as
from moeroute.runtime.errors import ArgumentError

_PIECE_BYTES = 1 << 24
_TYPES = {
    **{"BF16": torch.bfloat16, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F4": torch.float4_e2m1fn_x2},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Any], Tensor]
    """Takes an index along the first axis, or `...`. The result may be a view of the file."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, expert: int | None = None) -> Tensor:
        """A copy in PyTorch's own aligned memory. A large one is made in pieces, so that it is never held twice."""
        if expert is not None or self.nbytes <= _PIECE_BYTES:
            return self.fetch(... if expert is None else expert).clone(memory_format=torch.contiguous_format)
        out, step = torch.empty(self.shape, dtype=self.dtype), max(1, self.shape[0] * _PIECE_BYTES // self.nbytes)
        for start in range(0, len(out), step):
            rows = slice(start, min(start + step, len(out)))
            out[rows] = self.fetch(rows)
        return out


def in_memory(name: str, tensor: Tensor) -> Stored:
    return Stored(name, tuple(tensor.shape), tensor.dtype, tensor.__getitem__)


@contextmanager
def opened(
    name: str, hub_options: dict[str, Any], variant: str | None, use_safetensors: bool | None
) -> Iterator[dict[str, Stored]]:
    """The tensors of a folder or a repository. Every file is fetched and has its length checked before any is read."""
    paths, homes = _find(name, hub_options, variant, use_safetensors)
    tensors: dict[str, Stored] = {}
    with ExitStack() as stack:
        for path in paths:
            with reported_as(f"{path} is cut short or damaged"):
                found = list(_safetensors_in(path, stack) if path.endswith(".safetensors") else _pickled_in(path))
            for stored in found:  # Where two shards have a tensor, the index says which counts.
                if stored.name not in tensors or Path(homes.get(stored.name, "")).name == Path(path).name:
                    tensors[stored.name] = stored
        yield tensors


def _find(
    name: str, hub_options: dict[str, Any], variant: str | None, use_safetensors: bool | None
) -> tuple[list[str], dict[str, str]]:
    """The files of weights, in transformers' order of preference, and the file that an index gives for each tensor."""
    infix = f".{variant}" if variant else ""
    safe = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    pickled = [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    failures = []
    for candidate in {None: safe + pickled, True: safe, False: pickled}[use_safetensors]:
        try:
            (path,) = cached_files(name, [candidate], **hub_options)
        except OSError as error:
            failures.append(error)
            continue
        if not candidate.endswith(".json"):
            return [path], {}
        with reported_as(f"{path} is cut short or damaged"):
            homes = dict(json.loads(Path(path).read_bytes())["weight_map"])
        if not homes or not all(isinstance(home, str) for home in homes.values()):
            raise ArgumentError(f"the weight_map of {path} must give a file's name for each tensor")
        try:
            return cached_files(name, sorted(set(homes.values())), **hub_options), homes
        except OSError as error:
            raise ArgumentError(f"a shard that {path} names is missing: {error}") from error
    raise ArgumentError(f"found no weights, whole or in shards: {failures[0]}") from failures[0]


def _safetensors_in(path: str, stack: ExitStack) -> Iterator[Stored]:
    file = stack.enter_context(safe_open(path, "pt", backend="pread"))
    for name in file.keys():  # noqa: SIM118

        def fetch(index: Any, name: str = name) -> Tensor:
            if index is ...:
                return file.get_tensor(name)
            with safe_open(path, "pt") as mapped:  # The other back end reads the whole tensor to give a part.
                return mapped.get_slice(name)[index]

        header = file.get_slice(name)
        if header.get_dtype() not in _TYPES:
            raise ArgumentError(f"{name} is of type {header.get_dtype()}, which moeroute cannot read")
        yield Stored(name, tuple(header.get_shape()), _TYPES[header.get_dtype()], fetch)


def _pickled_in(path: str) -> Iterator[Stored]:
    """These have no header to read alone, so their pages do stay mapped until the model is loaded."""
    for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor) and tensor.is_cpu and not tensor.is_sparse):
            raise ArgumentError(f"{path} must hold dense tensors with data, by name, but {name!r} is not one")
        yield in_memory(name, tensor)
