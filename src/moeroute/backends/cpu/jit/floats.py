"""The three floating types in memory, as float32 in registers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.memory import load, pointer, read, stack, store
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    BF16,
    F16,
    F32,
    I16,
    I32,
    I64,
    Kind,
    Value,
    branch,
    builders,
    call,
    concatenate,
    full,
    where,
)
from moeroute.backends.cpu.limits import FLOAT_TYPES, LINE

KINDS = {kind.name: kind for kind in (F32, F16, BF16)}
_HIGH_HALF = -0x10000
_DEFAULT_MODE, _STATUS_FLAGS = 0x1F80 if target.X86 else 0, 0x3F


def _half_type(lanes: int) -> ir.Type:
    return ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()


def widen(kind: Kind, stored: Value) -> Value:
    if kind is F32:
        return stored
    if kind is BF16:
        return (stored.unsigned_to(I32) << 16).view(F32)
    if target.FLOAT16_CONVERSION:
        builder = builders[-1]
        half = builder.bitcast(stored.ir, _half_type(stored.lanes))
        return Value(builder.fpext(half, full(F32, stored.lanes, 0).ir.type))
    # LLVM would call a library routine that is not there.
    bits = stored.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, full(I32, 0, 224 << 23), 112 << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (where(magnitude < 0x400, subnormal, normal) | (bits & -(2**31))).view(F32)


def narrow(kind: Kind, value: Value) -> Value:
    """Round to nearest, ties to even."""
    if kind is F32:
        return value
    if kind is BF16:
        return _round_to_high_half(value).unsigned_shift(16).to(I16)
    if target.FLOAT16_CONVERSION:
        builder = builders[-1]
        return Value(
            builder.bitcast(builder.fptrunc(value.ir, _half_type(value.lanes)), full(I16, value.lanes, 0).ir.type)
        )
    size = abs(value)
    bits = size.view(I32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view(I32) - 0x3F000000  # Adding 0.5 rounds to a multiple of 2^-24.
    magnitude = where(size != size, 0x7E00, where(size >= 65536.0, 0x7C00, where(size < 2.0**-14, subnormal, normal)))
    return (magnitude | ((value.view(I32) >> 16) & 0x8000)).to(I16)


def rounded(kind: Kind, value: Value) -> Value:
    """The nearest value of `kind`, as float32."""
    return (_round_to_high_half(value) & _HIGH_HALF).view(F32) if kind is BF16 else widen(kind, narrow(kind, value))


def _round_to_high_half(value: Value, has_short_nans: bool = False) -> Value:
    """The processor's own bfloat16 conversion flushes subnormals. A NaN whose low half is 0 needs no care."""
    bits = value.view(I32)
    nearest = bits + 0x7FFF + ((bits >> 16) & 1)
    return nearest if has_short_nans else where(value != value, 0x7FC00000, nearest)


@traced
def load_floats(kind: Kind, lanes: int, address: Any, count: Any = None) -> Value:
    return widen(kind, load(kind, lanes, address, count))


@traced
def store_floats(kind: Kind, address: Any, value: Value, count: Any = None) -> None:
    store(address, narrow(kind, value), count)


def load_line(kind: Kind, address: Any, count: Any = None) -> list[Value]:
    """64 bytes as vectors of 16, in an order that only `join_line` undoes: bfloat16 is cheapest as evens and odds."""
    stored = load(kind, LINE // kind.size, address, count)
    if kind is BF16:
        return split_pairs(stored.view(I32))
    return [widen(kind, stored[start : start + 16]) for start in range(0, stored.lanes, 16)]


def split_pairs(pairs: Value) -> list[Value]:
    return [(pairs << 16).view(F32), (pairs & _HIGH_HALF).view(F32)]


def split_words(kind: Kind, words: Value) -> list[Value]:
    """The floats in each 32-bit word, first to last."""
    if kind is F16:
        return [widen(kind, half.to(I16)) for half in (words, words >> 16)]
    return split_pairs(words) if kind is BF16 else [words.view(F32)]


def join_pairs(even: Value, odd: Value, has_short_nans: bool = False) -> Value:
    low, high = (_round_to_high_half(half, has_short_nans) for half in (even, odd))
    return low.unsigned_shift(16) | (high & _HIGH_HALF)


def join_line(kind: Kind, vectors: Sequence[Value], has_short_nans: bool = False) -> Value:
    if kind is BF16:
        return join_pairs(vectors[0], vectors[1], has_short_nans).view(I16)
    return concatenate([narrow(kind, vector) for vector in vectors])


def for_code(code: Value, action: Callable[[Kind], Any]) -> Any:
    """`action` on a kind that is known only at run time, by its position in `FLOAT_TYPES`."""
    first, second, third = (KINDS[name] for name in FLOAT_TYPES)
    return branch(
        code == 0, lambda: action(first), lambda: branch(code == 1, lambda: action(second), lambda: action(third))
    )


def load_floats_at(code: Value, lanes: int, array: Value, position: Value, count: Any = None) -> Value:
    return for_code(code, lambda kind: load_floats(kind, lanes, array + position * kind.size, count))


@traced
def read_float(kind: Kind | Value, array: Any, position: Any) -> Value:
    """One element, of a kind or of a kind's code."""
    if isinstance(kind, Value):
        return for_code(kind, lambda known: read_float(known, array, position))
    return load_floats(kind, 0, array + position * kind.size)


@traced
def write_float(kind: Kind | Value, array: Any, position: Any, value: Any) -> None:
    if isinstance(kind, Value):
        for_code(kind, lambda known: write_float(known, array, position, value))
    else:
        store_floats(kind, array + position * kind.size, full(F32, 0, value))


def _set_float_mode(mode: Value) -> None:
    if target.ARM:
        call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.ir)
    elif target.X86:
        store(cell := stack(4), mode.to(I32))
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer(cell))


@traced
def use_default_float_mode() -> Value:
    """Keep subnormals and round to nearest. `torch.set_flush_denormal` would reach some threads and not others."""
    mode = full(I64, 0, _DEFAULT_MODE)
    if target.ARM:
        mode = Value(call("llvm.aarch64.get.fpcr", I64.type))
    elif target.X86:
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), pointer(cell := stack(4)))
        mode = read(I32, cell, 0) & ~_STATUS_FLAGS
    branch(mode != _DEFAULT_MODE, lambda: _set_float_mode(full(I64, 0, _DEFAULT_MODE)))
    return mode


@traced
def restore_float_mode(mode: Value) -> None:
    branch(mode != _DEFAULT_MODE, lambda: _set_float_mode(mode))
