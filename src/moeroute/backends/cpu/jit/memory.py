"""Loads and stores at integer addresses. None of them assumes any alignment, apart from `stream`."""

import math
from typing import Any

from llvmlite import ir

from moeroute.backends.cpu.jit import target
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import (
    BOOL,
    I8,
    I32,
    I64,
    Kind,
    Value,
    branch,
    builders,
    call,
    constants,
    count_bits,
    full,
    lane_bits,
    llvm_type,
    type_suffix,
    where,
)
from moeroute.backends.cpu.limits import LINE, STACK_WORKSPACE

_PAGE = 4096


def pointer(address: Any, pointee: ir.Type = I8.type) -> ir.Value:
    return builders[-1].inttoptr(full(I64, 0, address).ir, pointee.as_pointer())


@traced
def call_at(address: Value, *arguments: Any) -> None:
    """Call machine code that takes integers and returns nothing."""
    signature = ir.FunctionType(ir.VoidType(), [I64.type] * len(arguments))
    builders[-1].call(pointer(address, signature), [full(I64, 0, argument).ir for argument in arguments])


@traced
def stack(*shape: int) -> Value:
    """The address of an array of bytes that lasts for the kernel's call. Keep a kernel's total under 64 KB."""
    with builders[-1].goto_entry_block():
        memory = builders[-1].alloca(ir.ArrayType(I8.type, math.prod(shape)))
    memory.align = LINE
    return Value(builders[-1].ptrtoint(memory, I64.type))


@traced
def scratch(workspace: Value, offset: Value) -> Value:
    """A part's share of what `launch.workspace` gave: the stack where that was None."""
    return branch(workspace == 0, lambda: stack(STACK_WORKSPACE), lambda: workspace + offset)


@traced
def copy_bytes(destination: Any, source: Any, size: Any) -> None:
    arguments = pointer(destination), pointer(source), full(I64, 0, size).ir, BOOL.type(0)
    call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments)


@traced
def fill_bytes(destination: Any, size: Any, byte: int) -> None:
    arguments = pointer(destination), I8.type(byte), full(I64, 0, size).ir, BOOL.type(0)
    call("llvm.memset.p0.i64", ir.VoidType(), *arguments)


@traced
def first_lanes(lanes: int, count: Any) -> Value:
    return constants(I32, range(lanes)) < count


@traced
def load(kind: Kind, lanes: int, address: Any, count: Any = None) -> Value:
    """With `count`, from 0 to `lanes`, only that many elements are read and the other lanes are 0."""
    loaded = llvm_type(kind, lanes)
    if count is None:
        return Value(builders[-1].load(pointer(address, loaded), align=1))
    zeros = full(kind, lanes, 0)
    if target.AVX512 or (target.AVX2 and kind.size >= 4):
        arguments = pointer(address, loaded), I32.type(1), first_lanes(lanes, count).ir, zeros.ir
        return Value(call(f"llvm.masked.load.{type_suffix(kind, lanes)}.p0", loaded, *arguments))

    def through_buffer() -> Value:
        buffer = stack(lanes * kind.size)
        store(buffer, zeros)
        copy_bytes(buffer, address, count * kind.size)
        return load(kind, lanes, buffer)

    # Reading on past the end is harmless within a page.
    is_readable = (count == lanes) | ((count > 0) & (address & (_PAGE - 1) <= _PAGE - lanes * kind.size))
    return branch(
        is_readable, lambda: where(first_lanes(lanes, count), load(kind, lanes, address), zeros), through_buffer
    )


@traced
def store(address: Any, value: Value, count: Any = None) -> None:
    """With `count`, from 0 to all the lanes, only that many are written."""
    if count is None:
        builders[-1].store(value.ir, pointer(address, value.ir.type), align=1)
    elif target.AVX512:
        arguments = value.ir, pointer(address, value.ir.type), I32.type(1), first_lanes(value.lanes, count).ir
        call(f"llvm.masked.store.{type_suffix(value.kind, value.lanes)}.p0", ir.VoidType(), *arguments)
    else:

        def through_buffer() -> None:
            buffer = stack(value.lanes * value.kind.size)
            store(buffer, value)
            copy_bytes(address, buffer, count * value.kind.size)

        branch(count == value.lanes, lambda: store(address, value), through_buffer)


@traced
def stream(address: Any, value: Value) -> None:
    """Store whole aligned lines past the caches, which saves reading them first. End the kernel with `fence`."""
    builder = builders[-1]
    instruction = builder.store(value.ir, pointer(address, value.ir.type), align=LINE)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([I32.type(1)]))


@traced
def fence() -> None:
    if target.X86:
        call("llvm.x86.sse.sfence", ir.VoidType())


@traced
def prefetch(address: Any, level: int = 1) -> None:
    """Start fetching a line into the cache of that level. Any address is safe."""
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address), I32.type(0), I32.type(4 - level), I32.type(1))


@traced
def read(kind: Kind, array: Any, position: Any) -> Value:
    """One element. Integers come as int64."""
    value = load(kind, 0, array + position * kind.size)
    return value if value.is_float else value.to(I64)


@traced
def write(kind: Kind, array: Any, position: Any, value: Any) -> None:
    store(array + position * kind.size, full(kind, 0, value))


@traced
def read_index(array: Value, itemsize: Value, position: Any) -> Value:
    """One element of an int32 or int64 array. A predictable branch costs less than a second variant of a kernel."""
    return branch(itemsize == 4, lambda: read(I32, array, position), lambda: read(I64, array, position))


@traced
def append(address: Value, values: Value, mask: Value) -> Value:
    """Store the chosen lanes side by side, and return their number. The rest of a vector's room may be overwritten."""
    if target.COMPRESS:
        lanes, count = LINE // values.kind.size, full(I64, 0, 0)
        for start in range(0, values.lanes, lanes):
            part, chosen = values[start : start + lanes], mask[start : start + lanes]
            name = f"llvm.x86.avx512.mask.compress.{type_suffix(part.kind, lanes)}"
            store(address + count * part.kind.size, Value(call(name, part.ir.type, part.ir, part.ir, chosen.ir)))
            count += count_bits(lane_bits(chosen))
        return count
    count, bits = full(I64, 0, 0), lane_bits(mask)
    for lane in range(values.lanes):
        store(address + count * values.kind.size, values[lane])
        count += (bits >> lane) & 1
    return count
