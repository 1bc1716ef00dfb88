"""Quantised weights as checkpoints have them, and the accuracy standard of their products."""

import torch

from moeroute.backends.formats import E2M1, Codes
from moeroute.ops.quantization import from_codes
from moeroute.verify.accuracy import judge_quantized

# The format, the group size, the scales' type, and whether there are zero points or, for fp8, shared scales.
CHECKPOINT_SCHEMES = {
    "int8 by row": ("int8", None, torch.bfloat16, False),
    "int8 by 64 with zeros": ("int8", 64, torch.float16, True),
    "int4 by 128 with zeros": ("int4", 128, torch.float32, True),
    "int4 by row": ("int4", None, torch.float16, False),
    "fp8 by block": ("fp8", 128, torch.bfloat16, True),
    "fp8 by row": ("fp8", None, torch.float32, False),
    "mxfp4": ("mxfp4", 32, torch.uint8, False),
}


def checkpoint_codes(inputs, scheme, experts, n, k):
    """A weight that has every value of its format, and what it stands for in float64."""
    format, group_size, scale_dtype, extra = CHECKPOINT_SCHEMES[scheme]
    groups, shared = -(-k // (group_size or k)), format == "fp8" and extra
    scales = inputs.normal(
        experts, -(-n // 16) if shared else n, groups, dtype=scale_dtype if format != "mxfp4" else torch.float32
    )
    zeros = None
    if format == "mxfp4":
        values, scales = inputs.integers(0, 16, experts, n, k).byte(), (scales + 122).byte()
        exact, factors = inputs.tensor(E2M1).double()[values.long()], 2 ** (scales.double() - 127)
    elif format == "fp8":
        codes = inputs.integers(0, 254, experts, n, k)
        values, scales = (codes + (codes >= 127)).byte().view(torch.float8_e4m3fn), scales / 512
        exact, factors = values.double(), scales.double().repeat_interleave(16 if shared else 1, 1)[:, :n]
    else:
        half = 128 if format == "int8" else 8
        values, scales = inputs.integers(-half, half, experts, n, k).char(), scales / (8 * half)
        zeros = inputs.integers(-half, half, experts, n, groups).char() if extra else None
        exact, factors = values.double(), scales.double()
    group = torch.arange(k, device=exact.device) // (group_size or k)
    exact = (exact if zeros is None else exact - zeros[..., group]) * factors[..., group]
    return from_codes(format, Codes(values, scales, zeros), group_size, torch.float32), exact


def assert_by_token(actual, exact, name="", **options):
    verdict = judge_quantized(actual, exact, **options)
    assert verdict.passed, f"{name} {verdict}"
