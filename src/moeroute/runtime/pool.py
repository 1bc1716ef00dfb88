"""Reused memory for large CPU tensors. Faulting in fresh pages takes several times as long as a kernel fills them.

A tensor leases a private anonymous mapping, and gives it back when its storage dies. That can happen on any thread and
inside the garbage collector, so there is no lock: whoever pops a mapping from `_idle` owns it.
"""

import ctypes
import itertools
import mmap
import operator
import os
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_KEPT_BYTES = 32 << 20  # Of idle memory, as malloc keeps some. The system may take back the rest whenever it needs to.


def _most_idle_bytes() -> int:
    if sys.platform != "linux":
        return 0
    if (megabytes := os.environ.get("MOEROUTE_POOL_MB")) is not None:
        if not megabytes.isdecimal():
            raise ValueError(f"MOEROUTE_POOL_MB must be a whole number, but was {megabytes!r}")
        return int(megabytes) << 20
    return min(1 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)


MOST_IDLE_BYTES = _most_idle_bytes()
LEAST_BYTES = 4 << 20 if MOST_IDLE_BYTES else sys.maxsize
"""Below this malloc mostly reuses memory itself, and does it sooner."""


class _Mapping:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pages = mmap.mmap(-1, capacity + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.start = -self.address % _HUGE_PAGE
        self.touched = 0  # At least what is resident, in whole huge pages.
        self.is_reclaimable, self.idle_since = False, 0
        self.advise(mmap.MADV_HUGEPAGE, 0, capacity)

    def advise(self, advice: int, begin: int, end: int) -> bool:
        try:
            self.pages.madvise(advice, self.start + begin, end - begin)
        except OSError:  # A kernel without huge pages, a sandbox, or locked memory.
            return False
        return True


_idle: dict[int, _Mapping] = {}  # By id.
_clock = itertools.count()
_IDLE_SINCE = operator.attrgetter("idle_since")
_leases: dict[int, tuple[weakref.ref[memoryview], _Mapping, Any]] = {}  # By the id of the weak reference.


def empty(shape: tuple[int, ...], dtype: torch.dtype, size: int, companion: Any = None) -> Tensor | None:
    """An uninitialised tensor whose storage is exactly its `size` bytes, or None if the system has no room.

    `companion` is kept for as long as the storage is.
    """
    needed = -(-size // _HUGE_PAGE) * _HUGE_PAGE
    # Powers of two let a few mappings serve every T. What a tensor does not touch costs only addresses.
    capacity = 1 << (needed - 1).bit_length() if needed <= MOST_IDLE_BYTES else needed
    mapping = _take(needed, capacity)
    if mapping is None:
        return None
    mapping.touched = max(mapping.touched, needed)
    window = memoryview(mapping.pages)[mapping.start : mapping.start + size]
    lease = weakref.ref(window, _give_back)
    _leases[id(lease)] = lease, mapping, companion
    return torch.frombuffer(window, dtype=dtype).resize_(shape)


def _take(needed: int, capacity: int) -> _Mapping | None:
    for mapping in _latest_first():  # The latest is the likeliest to be in the caches.
        if needed <= mapping.capacity <= 2 * capacity and mapping.touched <= 2 * needed and _claim(mapping):
            return mapping
    try:
        return _Mapping(capacity)
    except (OSError, OverflowError):
        _idle.clear()
        return None


def _give_back(lease: weakref.ref[memoryview]) -> None:
    _, returned, _ = _leases.pop(id(lease))
    if returned.touched > MOST_IDLE_BYTES:
        return
    returned.is_reclaimable, returned.idle_since = False, next(_clock)
    _idle[id(returned)] = returned
    idle = kept = 0
    for mapping in _latest_first():
        idle += mapping.touched
        if idle > MOST_IDLE_BYTES:
            _claim(mapping)  # And so unmap it.
        elif mapping.is_reclaimable:
            continue
        elif kept + mapping.touched <= _KEPT_BYTES:
            kept += mapping.touched
        elif _claim(mapping) and mapping.advise(mmap.MADV_FREE, 0, mapping.touched):
            mapping.is_reclaimable = True
            _idle[id(mapping)] = mapping


def _latest_first() -> list[_Mapping]:
    return sorted(_idle.copy().values(), key=_IDLE_SINCE, reverse=True)


def _claim(mapping: _Mapping) -> bool:
    return _idle.pop(id(mapping), None) is not None


def erase(tensor: Tensor, first_row: int) -> None:
    """Zero the rows from `first_row` on of a tensor from `empty`, without touching memory that is not resident."""
    address, end = tensor.data_ptr(), tensor.nbytes
    begin = min(max(first_row, 0) * tensor.stride(0) * tensor.itemsize, end)
    boundary = -(-begin // _HUGE_PAGE) * _HUGE_PAGE
    for _, mapping, _ in _leases.copy().values():
        if mapping.address + mapping.start == address:
            if boundary < end and mapping.advise(mmap.MADV_DONTNEED, boundary, mapping.touched):
                end = boundary
            ctypes.memset(address + begin, 0, end - begin)
