"""The grouped GEMM: each expert's rows [M, K] times its weights [N, K], a block of sums at a time.

The products themselves are the weight format's: see `float_block`. This lists a block's rows, and applies the epilogue.

A thread owns a range of output columns in every expert. So its share is the same however skewed the load, and no two
threads add into one place. With more threads than columns can feed, rows are shared out too: for combining, by token.
"""

from collections.abc import Callable
from typing import Any

from moeroute.backends.cpu.gemm.kernels.epilogues import (
    add_bias,
    build_activation_epilogue,
    combine_epilogue,
    plain_epilogue,
)
from moeroute.backends.cpu.gemm.kernels.runs import run_end
from moeroute.backends.cpu.jit.floats import KINDS, load_floats, read_float, store_floats
from moeroute.backends.cpu.jit.memory import call_at, fill_bytes, read, stack, store, write
from moeroute.backends.cpu.jit.signature import OptionalPointer, Pointer
from moeroute.backends.cpu.jit.tracing import inlined
from moeroute.backends.cpu.jit.values import F32, I32, I64, full
from moeroute.backends.cpu.limits import BLOCK_M, BLOCK_N, GEMM_WORKSPACE, SUMS_STRIDE
from moeroute.backends.formats import PANEL_N


@inlined
def _next_block(offsets: int, experts: int, expert: int, row: int, limit: int) -> tuple[int, int]:
    """The expert that `row` belongs to, or `experts`; and where its next block of rows ends."""
    while expert < experts:
        rows = run_end(offsets, expert, row, limit) - row
        if rows > 0:
            return expert, row + rows // ((rows + BLOCK_M - 1) // BLOCK_M)
        expert += 1
    return experts, row


@inlined
def _multiply(
    block: int, sums: int, scratch: int, rows: int, m: int, matrix: int, start: int, count: int, after: int, shape: Any
) -> None:
    """`count` columns from `start` on. With nothing to come `after` them, nothing new is prefetched."""
    n_step, stride, n, k, adapts, inner = shape
    for column in range(start, start + count, BLOCK_N):
        first, width = matrix + column * n_step, min(BLOCK_N, start + count - column)
        upcoming = first + width * n_step if column + width < start + count else after or first
        call_at(
            block,
            sums + 4 * (column - start),
            scratch,
            rows,
            m,
            first,
            upcoming,
            column,
            width,
            stride,
            n,
            k,
            adapts,
            inner,
        )


def build(dtype: str, epilogue: str, gate: str) -> Callable[..., None]:
    """`epilogue` is "plain", "widen", "combine", or an activation's name."""
    kind, out_kind = KINDS[dtype], KINDS["float32" if epilogue == "widen" else dtype]
    size, out_size = kind.size, out_kind.size
    is_plain, combines, narrows = epilogue in ("plain", "widen"), epilogue == "combine", kind is not F32
    in_halves, spread = gate == "halves", 2 if gate == "interleaved" else 1
    halves = 2 if in_halves else 1
    activation_epilogue = build_activation_epilogue(kind, epilogue, gate)

    def gemm(
        part: int,
        parts: int,
        n_unit: int,
        n_parts: int,
        workspace: Pointer,
        source: Pointer,
        source_stride: int,
        row_count: int,
        tokens: int,
        out: Pointer,
        totals: Pointer,
        n: int,
        experts: int,
        offsets: OptionalPointer,
        row_to_slot: OptionalPointer,
        top_k: int,
        gathers: int,
        block: int,
        inner_block: int,
        matrices: Pointer,
        expert_stride: int,
        n_step: int,
        stride: int,
        k: int,
        grain: int,
        adapts: int,
        lora_block: int,
        low: OptionalPointer,
        low_stride: int,
        lora: OptionalPointer,
        lora_expert_stride: int,
        lora_n_step: int,
        lora_stride: int,
        rank: int,
        bias: OptionalPointer,
        scale: float,
        clears_tail: int,
        weights: OptionalPointer,
        weights_code: int,
        pre_activations: OptionalPointer,
        limit: float,
        alpha: float,
        shift: float,
    ) -> None:
        """`n` is the width of `out`, and strides are in bytes. A block product starts at a multiple of `grain`.

        Combining adds into the float32 `totals`, which may be `out` itself.
        """
        sums = workspace + part * GEMM_WORKSPACE
        scratch, columns = sums + BLOCK_M * SUMS_STRIDE, n * halves * spread
        listed, lows, owners, shares = stack(BLOCK_M, 16), stack(BLOCK_M, 16), stack(BLOCK_M, 4), stack(BLOCK_M, 4)
        units, m_parts, (m_part, n_part) = (n + n_unit - 1) // n_unit, parts // n_parts, divmod(part, n_parts)
        left = units * n_part // n_parts * n_unit
        right = min(n, units * (n_part + 1) // n_parts * n_unit)
        row, last_row = row_count * m_part // m_parts, row_count * (m_part + 1) // m_parts
        own_tokens = (tokens - m_part + m_parts - 1) // m_parts
        if combines:
            row, last_row = 0, row_count
            for i in range(own_tokens):
                fill_bytes(totals + 4 * ((m_part + i * m_parts) * n + left), 4 * (right - left), 0)
        skew = n % grain if in_halves else 0  # How far into its panel the up half starts.
        block_n = BLOCK_N - PANEL_N if skew else BLOCK_N  # Past one block, a product would write into the next row.

        expert, stop = _next_block(offsets, experts, 0, row, last_row)
        while expert < experts:
            following, following_stop = _next_block(offsets, experts, expert, stop, last_row)
            m = 0
            for candidate in range(row, stop):
                slot = read(I32, row_to_slot, candidate) if combines or gathers else 0
                token = slot // top_k
                write(I64, listed, m, source + (token if gathers else candidate) * source_stride)
                write(I64, lows, m, low + candidate * low_stride)
                if combines:
                    write(I32, owners, m, token)
                    write(F32, shares, m, read_float(weights_code, weights, slot) if weights else 1.0)
                m += not combines or m_parts == 1 or token % m_parts == m_part

            matrix = matrices + expert * expert_stride
            for column in range(left, right if m else left, block_n):
                width = min(block_n, right - column)
                next_block = matrix + (column + width) * spread * n_step
                if column + width == right:
                    next_block = (
                        matrices + following * expert_stride + left * spread * n_step if following < experts else 0
                    )
                for half in range(halves):
                    start, count, early = half * n + column * spread, width * spread, half * skew
                    cell = sums + 4 * half * BLOCK_N
                    for i in range(m):
                        for at in range(0, early + count, 16):
                            store(cell + i * SUMS_STRIDE + 4 * at, full(F32, 16, 0))
                    after = matrix + (start + n - skew) * n_step if half + 1 < halves else next_block
                    shape = n_step, stride, columns, k, adapts, inner_block
                    _multiply(block, cell, scratch, listed, m, matrix, start - early, early + count, after, shape)
                    cell += 4 * early
                    if lora:
                        factor, shape = (
                            lora + expert * lora_expert_stride,
                            (lora_n_step, lora_stride, columns, rank, adapts, 0),
                        )
                        after = factor + (start + count) * lora_n_step
                        _multiply(lora_block, cell, scratch, lows, m, factor, start, count, after, shape)
                    if bias:
                        add_bias(kind, size, cell, m, count, bias + (expert * columns + start) * size)

                if is_plain:
                    plain_epilogue(out_kind, out_size, sums, m, width, out + (row * n + column) * out_size, n, scale)
                elif combines:
                    combine_epilogue(sums, m, width, totals + 4 * column, n, owners, shares)
                else:
                    kept = pre_activations + row * columns * size if pre_activations else 0
                    clamp = limit, alpha, shift
                    activation_epilogue(sums, m, column, width, BLOCK_N + skew, out + row * n * size, kept, n, clamp)
            expert, row, stop = following, stop, following_stop

        if is_plain and clears_tail:
            for unused in range(row, last_row):
                fill_bytes(out + (unused * n + left) * out_size, (right - left) * out_size, 0)
        if combines and narrows:
            for i in range(own_tokens):
                token = m_part + i * m_parts
                for cell in range(token * n + left, token * n + right, 16):
                    lanes = min(16, token * n + right - cell)
                    store_floats(kind, out + cell * size, load_floats(F32, 16, totals + 4 * cell, lanes), lanes)

    return gemm
