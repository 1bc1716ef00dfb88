"""From weights [T, k] to their places in rows of E zeros."""

from collections.abc import Callable

from moeroute.backends.cpu.jit.memory import fill_bytes, read, write
from moeroute.backends.cpu.jit.signature import Pointer
from moeroute.backends.cpu.jit.values import I16, I32


def build() -> Callable[..., None]:
    def spread(
        part: int,
        parts: int,
        weights: Pointer,
        itemsize: int,
        ids: Pointer,
        tokens: int,
        k: int,
        experts: int,
        out: Pointer,
    ) -> None:
        for token in range(part * tokens // parts, (part + 1) * tokens // parts):
            row = out + token * experts * itemsize
            fill_bytes(row, experts * itemsize, 0)
            for slot in range(token * k, (token + 1) * k):
                expert = read(I32, ids, slot)
                if 0 <= expert < experts:
                    if itemsize == 4:
                        write(I32, row, expert, read(I32, weights, slot))
                    else:
                        write(I16, row, expert, read(I16, weights, slot))

    return spread
