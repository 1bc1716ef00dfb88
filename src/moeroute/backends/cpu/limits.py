"""The sizes that the kernels and their callers must agree on."""

LINE = 64
MAX_ARGUMENTS = 26
STACK_WORKSPACE = 32 * 1024  # A pool thread's stack may be small.
FLOAT_TYPES = ("float32", "bfloat16", "float16")
"""A kernel is told by a position in this list the type of an array too small to be worth a variant."""

TOKENS_PER_TASK = 16
LANE_GATE_CHOICES = 16
LANE_GATE_EXPERTS = 1024  # Longer rows are quicker to filter by a threshold than to pass through a network.
LANE_GATE_GROUPED_EXPERTS = 512  # Their orders wait on the stack while the groups are rated.
LANE_GATE_GROUPS = 64

COUNT, SCAN, PLACE = 1, 2, 4  # The plan's phases.

PREFETCH_BYTES = 6144  # Enough to cover memory's latency, and little enough to wait in the first-level cache.
TERM_BYTES = 16  # Unpermute lists an address and a weight for each row that it will read.
TERMS_PER_BATCH = 512
TERMS_AHEAD = 32

LINEAR, GATED, COMBINE = 0, 1, 2  # The endings of an expert product.
OUTER_ROWS = 32  # From here on, turning a panel on its side costs less than folding every dot product.
PANEL_COLUMNS = 64
PANEL_BYTES = 2048  # Along the shared axis: a tile of rows fits the first-level cache, and two panels the second.
PANEL_ROWS = 288  # Enough arithmetic per weight that reading the weights again for more rows is hidden.
SUMS_STRIDE = 2 * 4 * PANEL_COLUMNS
PRODUCT_WORKSPACE = PANEL_ROWS * SUMS_STRIDE + 2 * PANEL_COLUMNS * PANEL_BYTES  # The sums and a panel as float32.
