"""Launching the kernel that rounds rows to int8."""

from torch import Tensor

from moeroute.backends.cpu.launch import BYTES_PER_THREAD, SLOT_BYTES, Kernel, parts
from moeroute.backends.protocol import ToInt8Launch
from moeroute.runtime.metadata import Fixed, Flat, Maybe, Rows


def to_int8(rows: Rows, factors: Fixed | None, groups: Flat | None) -> ToInt8Launch:
    hidden = rows.shape[1]
    kernel = Kernel("routing.kernels.to_int8", rows.dtype).bind(
        "rows factors groups out steps", "count", stride=rows.row_stride, hidden=hidden
    )

    def launch(rows: Tensor, factors: Maybe, groups: Maybe, out: Tensor, steps: Tensor) -> None:
        count = rows.shape[0]
        kernel(parts(count * (8 * hidden + SLOT_BYTES), BYTES_PER_THREAD), rows, factors, groups, out, steps, count)

    return launch
