"""Which back end serves a call. Each is imported on first use, so that none costs anything until then."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator

import torch

from moeroute.backends.protocol import Backend
from moeroute.runtime.cache import forced
from moeroute.runtime.checks import check_choice
from moeroute.runtime.errors import invalid
from moeroute.runtime.loading import uninterrupted

NAMES = ("reference", "cpu", "triton")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Make this thread's calls use one back end: "reference", "cpu" or "triton". Backward follows its forward."""
    check_choice("name", name, NAMES)
    outer, forced.backend = forced.backend, name
    try:
        yield
    finally:
        forced.backend = outer


def name_for(device: torch.device, chosen: str | None = None) -> str:
    """`chosen` if it can serve `device`, or by default the best back end that can."""
    if device.type == "meta":
        return "shapes"
    if chosen is None:
        if device.type == "cuda" and torch.version.cuda and importlib.util.find_spec("triton"):
            return "triton"
        return "cpu" if device.type == "cpu" and os.name == "posix" else "reference"
    if chosen == "cpu" and device.type != "cpu":
        raise invalid("the tensors' device", "the CPU under use_backend('cpu')", device)
    if chosen == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise invalid("the tensors' device", "CUDA under use_backend('triton'), unless TRITON_INTERPRET=1", device)
    if chosen == "triton" and device.type == "cuda" and not torch.version.cuda:
        raise invalid("the tensors' device", "an NVIDIA GPU under use_backend('triton')", "another vendor's")
    return chosen


@functools.cache
def load(name: str) -> Backend:
    return uninterrupted(lambda: _import(name))


def _import(name: str) -> Backend:
    """Spelt out, so that mypy holds each module to the protocol."""
    if name == "cpu":
        from moeroute.backends import cpu

        return cpu
    if name == "triton":
        from moeroute.backends import triton

        return triton
    if name == "shapes":
        from moeroute.backends import shapes

        return shapes
    from moeroute.backends import reference

    return reference
