"""Arithmetic on bytes, in vectors of a register's width."""

import functools
import operator
from collections.abc import Sequence

from llvmlite import ir

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.values import (
    I8,
    I16,
    I32,
    Value,
    builders,
    call,
    constants,
    full,
    llvm_type,
    where,
)

IN_PAIRS = target.AVX2 and not target.VNNI
"""Whether bytes are multiplied in pairs, into 16 bits, rather than four at a time."""


def _x86(avx2: str, avx512: str, vector: Value) -> str:
    return f"llvm.x86.avx512.{avx512}.512" if vector.lanes * vector.kind.size == 64 else f"llvm.x86.avx2.{avx2}"


def dot_fours(small: Value, signed: Value, addend: Value) -> Value:
    """Each int32 of `addend` plus four products of bytes. The first are unsigned with VNNI, and otherwise signed."""
    words = addend.ir.type
    if target.VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * addend.lanes}"
        return Value(call(name, words, addend.ir, small.view(I32).ir, signed.view(I32).ir))
    if target.SDOT:
        return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", words, addend.ir, small.ir, signed.ir))
    halves = [((small.view(I16) << shift) >> 8) * ((signed.view(I16) << shift) >> 8) for shift in (8, 0)]
    return functools.reduce(
        operator.add, ((half.view(I32) << shift) >> 16 for half in halves for shift in (16, 0)), addend
    )


def dot_pairs(unsigned: Value, signed: Value) -> Value:
    """The sums of two products of bytes, which saturate at 16 bits. Needs AVX2."""
    name = _x86("pmadd.ub.sw", "pmaddubs.w", signed)
    return Value(call(name, llvm_type(I16, signed.lanes // 2), unsigned.ir, signed.ir))


def dot_shorts(x: Value, y: Value) -> Value:
    """The sums of two products of int16. Needs AVX2."""
    return Value(call(_x86("pmadd.wd", "pmaddw.d", x), llvm_type(I32, x.lanes // 2), x.ir, y.ir))


def look_up(table: Sequence[int], index: Value) -> Value:
    """For sixteen bytes, and indices from 0 to 15."""
    entries = constants(I8, [*table] * (index.lanes // 16))
    if target.AVX2:
        return Value(call(_x86("pshuf.b", "pshuf.b", index), index.ir.type, entries.ir, index.ir))
    if target.ARM:
        return Value(call("llvm.aarch64.neon.tbl1.v16i8", index.ir.type, entries.ir, index.ir))
    return functools.reduce(operator.or_, (where(index == i, full(I8, 0, entry), 0) for i, entry in enumerate(table)))


def pinned(vector: Value) -> Value:
    """The same vector, now. LLVM would put off a chain of integer additions to its end, and spill all their terms."""
    if not target.AVX2:
        return vector
    signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
    return Value(builders[-1].asm(signature, "", "=v,0", [vector.ir], side_effect=False))
