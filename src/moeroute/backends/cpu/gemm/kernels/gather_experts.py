"""A contiguous copy of the matrices that have rows, for weights in no layout that a block product reads.

PEFT keeps LoRA's `b` with the experts innermost. So all experts take their part of a few rows before the next are read.
"""

from collections.abc import Callable

from moeroute.backends.cpu.gemm.kernels.runs import run_end
from moeroute.backends.cpu.jit.memory import load, prefetch, read, stack, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.values import I16, I32
from moeroute.backends.cpu.limits import LINE

_ROWS_AHEAD = 4
_EXPERTS_AT_A_TIME = 1024


def build(size: int) -> Callable[..., None]:
    kind = I16 if size == 2 else I32

    def gather_experts(
        part: int,
        parts: int,
        source: Pointer,
        expert_stride: int,
        row_stride: int,
        column_stride: int,
        out: Pointer,
        experts: int,
        height: int,
        width: int,
        offsets: OptionalPointer,
        row_count: int,
    ) -> None:
        used, start = stack(_EXPERTS_AT_A_TIME, 4), 0
        for first in range(0, experts, _EXPERTS_AT_A_TIME):
            count = 0
            for expert in range(first, min(experts, first + _EXPERTS_AT_A_TIME)):
                end = run_end(offsets, expert, start, row_count)
                write(I32, used, count, expert)
                count, start = count + (end > start), end
            for row in range(height * part // parts, height * (part + 1) // parts):
                for offset in range(0, row_stride * size if expert_stride == 1 else 0, LINE):
                    prefetch(source + (row + _ROWS_AHEAD) * row_stride * size + offset, 2)
                for i in range(count):
                    expert = read(I32, used, i)
                    cell = source + (expert * expert_stride + row * row_stride) * size
                    line = out + (expert * height + row) * width * size
                    for column in range(width):
                        store(line + column * size, load(kind, 0, cell + column * column_stride * size))

    return gather_experts
