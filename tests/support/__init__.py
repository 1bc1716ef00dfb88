"""Seeded inputs, awkward layouts and guard bytes."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

from moeroute.runtime import cache, pool, private
from moeroute.verify.accuracy import DTYPES

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


class Inputs:
    """Makes tensors on one device. The random ones depend on the seed alone."""

    def __init__(self, device, seed=0):
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def normal(self, *shape, dtype=torch.float32, spread=1.0):
        return (torch.randn(shape, generator=self.generator) * spread).to(self.device, dtype)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device, dtype)

    def flags(self, *shape, share=0.5):
        return (torch.rand(shape, generator=self.generator) < share).to(self.device)

    def sprinkle(self, tensor, values, share=0.1):
        """`tensor` with a share of its elements replaced by some of `values`."""
        picks = self.tensor(values, tensor.dtype)[self.integers(0, len(values), *tensor.shape)]
        return picks.where(self.flags(*tensor.shape, share=share), tensor)


def _inside(tensor, shape, view):
    """The same values, as a view of a buffer of 99s."""
    return view(tensor.new_full(shape, 99)).copy_(tensor)


LAYOUTS = {
    "contiguous": lambda x: x,
    "narrowed": lambda x: _inside(x, (*x.shape[:-1], x.shape[-1] + 3), lambda b: b[..., : x.shape[-1]]),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every_other_row": lambda x: _inside(x, (2 * x.shape[0], *x.shape[1:]), lambda b: b[::2]),
    "every_other_column": lambda x: _inside(x, (*x.shape[:-1], 2 * x.shape[-1]), lambda b: b[..., ::2]),
    "odd_offset": lambda x: _inside(x, (x.numel() + 1,), lambda b: b[1:].view(x.shape)),
    "expanded_rows": lambda x: x[:1].expand(x.shape),
    "expanded_columns": lambda x: x[..., :1].expand(x.shape),
}
"""Each gives a tensor of the same shape. All but the expanded ones keep the values."""

each_layout = pytest.mark.parametrize("layout", list(LAYOUTS.values())[1:], ids=list(LAYOUTS)[1:])


def assert_same_bits(actual, expected):
    """For tensors, or nested tuples of them."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        as_bytes = [x.detach().clone(memory_format=torch.contiguous_format).view(-1) for x in (actual, expected)]
        assert not expected.numel() or torch.equal(*(x.view(torch.uint8) for x in as_bytes)), (actual, expected)
    else:
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)


def assert_near(actual, expected):
    """For examples that are worked out to six decimals."""
    torch.testing.assert_close(actual, actual.new_tensor(expected), rtol=0, atol=1e-6)


@contextlib.contextmanager
def noting(what):
    """Add to any error which of many seeded cases it came from."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {what}")
        raise


_GUARD_BYTES = 256
_GUARD = 0xA5


@contextlib.contextmanager
def allocating_with(empty):
    """Have `empty(device, shape, strides, dtype)` make every output and every piece of scratch."""
    cache.forget()  # A prepared call has its allocators already.
    try:
        with (
            mock.patch.object(private, "empty_strided_on", lambda device: functools.partial(empty, device)),
            mock.patch.object(pool, "LEAST_BYTES", 2**62),
        ):
            yield
    finally:
        cache.forget()


@contextlib.contextmanager
def guard_outputs():
    """Allocate between guard bytes, checked on exit. Unwritten values show as NaN or huge integers."""
    buffers = []

    def empty(device, shape, strides, dtype):
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.full((size + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=device)
        buffer[_GUARD_BYTES:-_GUARD_BYTES] = 0xFF if dtype.is_floating_point else 0x7F
        buffers.append((buffer, shape, dtype))
        storage = buffer.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
        return buffer.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    with allocating_with(empty):
        yield buffers
    for buffer, shape, dtype in buffers:
        guards = torch.cat([buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:]])
        assert (guards == _GUARD).all(), f"a kernel wrote outside its {dtype} output of shape {list(shape)}"
