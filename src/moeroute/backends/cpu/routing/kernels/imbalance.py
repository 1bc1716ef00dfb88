"""Which experts are below the mean load, and which above."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.floats import KINDS, read_float
from moeroute.backends.cpu.jit.memory import read, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.tracing import traced
from moeroute.backends.cpu.jit.values import F32, F64, I32, I64, Value


def build(dtype: str) -> Callable[..., None]:
    @traced
    def wide(load: Value, expert: Value) -> Value:
        if dtype in KINDS:
            return read_float(KINDS[dtype], load, expert).to(F64)
        return read(I32 if dtype == "int32" else I64, load, expert)

    def imbalance(part: int, parts: int, load: Pointer, experts: int, signs: Pointer) -> None:
        total = 0
        for expert in range(experts):
            total += wide(load, expert)
        for expert in range(experts):
            scaled = wide(load, expert) * experts
            write(F32, signs, expert, (total > scaled) - (total < scaled))

    return imbalance
