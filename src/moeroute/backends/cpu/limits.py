"""The sizes that the kernels and their callers must agree on."""

LINE = 64
STACK_WORKSPACE = 32 * 1024  # A pool thread's stack may be small.
FLOAT_TYPES = ("float32", "bfloat16", "float16")
"""A kernel is told by a position in this list the type of an array too small to be worth a variant."""

LANE_GATE_CHOICES = 16
LANE_GATE_EXPERTS = 1024  # Longer rows are quicker to filter by a threshold than to pass through a network.
LANE_GATE_SPILLED_EXPERTS = 512  # Where sort keys wait on the stack: to rate groups, or to settle near ties.
LANE_GATE_GROUPS = 64

LOSS_BATCH = 16  # Tokens.

COUNT, SCAN, PLACE = 1, 2, 4  # The plan's phases.

PREFETCH_BYTES = 6144  # Enough to cover memory's latency, and little enough to wait in the first-level cache.
TERM_BYTES = 16  # Unpermute lists an address and a weight for each row that it will read.
TERMS_PER_BATCH = 512
TERMS_AHEAD = 32
SHORT_BATCH = 256  # Slots of short rows that are listed at a time, in 24 bytes each,
SHORT_LOOKAHEAD = 16  # and how far ahead their rows are prefetched.

PACKED_M = 32  # From here on, packing a panel costs less than folding every dot product.
PACKED_N = 48  # Fewer columns would leave too much of an outer product's tile idle.
BLOCK_N = 64
BLOCK_K_BYTES = 2048  # A tile of rows fits the first-level cache, and two panels the second.
BLOCK_M = 288  # Enough arithmetic per weight that reading the weights again for more rows is hidden.
SUMS_STRIDE = 4 * (2 * BLOCK_N + 16)  # A gate's block, an up block, and room for that to start within a panel.
PANEL_BYTES = 2 * BLOCK_N * BLOCK_K_BYTES  # As float32.
GEMM_WORKSPACE = BLOCK_M * SUMS_STRIDE + 2 * PANEL_BYTES

ROUNDED_GROUP = 128  # At most this many values of a row share a scale when they are rounded to 8 bits.
GROUP_TRAILER = 16  # The bytes that follow each such group.

OUTER_M, OUTER_N, OUTER_K = 384, 256, 256  # A task of the weights' gradient, and the rows that it packs at a time.
OUTER_STRIP = 48  # Rows of the result whose factors are packed together.
OUTER_WORKSPACE = 4 * (OUTER_M * OUTER_N + (OUTER_K + 2) * (OUTER_N + 2 * OUTER_STRIP))
