"""Which back end serves a call. Each is imported on first use, so that none costs anything until then."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from moeroute.backends.protocol import Backend
from moeroute.runtime.checks import check_choice
from moeroute.runtime.errors import invalid

NAMES = ("reference", "cpu", "triton")


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


forced = _Forced()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make this thread's calls use one back end: "reference", "cpu" or "triton". Backward follows its forward."""
    check_choice("name", name, NAMES)
    outer, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = outer


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"moeroute.backends.{name}"))


@functools.cache
def for_device(name: str | None, device: torch.device) -> Backend:
    """The back end called `name`, or the best one for `device`."""
    if device.type == "meta":
        return load("shapes")
    if name is None:
        if device.type == "cuda" and torch.version.cuda and importlib.util.find_spec("triton"):
            return load("triton")
        return load("cpu" if device.type == "cpu" and os.name == "posix" else "reference")
    if name == "cpu" and device.type != "cpu":
        raise invalid("the tensors' device", "the CPU under use_backend('cpu')", device)
    if name == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise invalid("the tensors' device", "CUDA under use_backend('triton'), unless TRITON_INTERPRET=1", device)
    return load(name)


def name_for(name: str | None, tensors: Sequence[Tensor | None]) -> str | None:
    """`name`, unless a tensor is float64, which only the reference computes in."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return "reference"
    return name


def select(name: str | None, tensors: Sequence[Any]) -> Backend:
    """The back end for a call on `tensors`, of which the first is never None."""
    return for_device(name_for(name, tensors), tensors[0].device)
