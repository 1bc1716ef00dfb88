"""The cases of a table's row: each model at each number of tokens, in each type."""

import torch

from moeroute.bench import Case


def grid_within(most_row_bytes, work, models, tokens, dtypes=(torch.bfloat16,), **options):
    """Without the cases whose rows would take more memory than that. A gate has no rows."""
    cases = [Case(work, model, count, dtype, **options) for dtype in dtypes for model in models for count in tokens]
    return [case for case in cases if "gate" in work or case.row_bytes <= most_row_bytes]
