"""When to leave a product to PyTorch, whose matmul alone uses AMX and is tuned for Arm."""

import math

import torch
from llvmlite import binding as llvm

_LEAST_ROWS = 16  # Per expert, on average.
_HOST = llvm.get_host_cpu_features()
_HAS_MATRIX_UNIT = {
    torch.bfloat16: _HOST.get("amx-bf16", False) or "neon" in _HOST,
    torch.float16: _HOST.get("amx-fp16", False) or "neon" in _HOST,
    torch.float32: "neon" in _HOST,
}


def row_limit(dtype: torch.dtype, experts: int) -> float:
    """With fewer rows than this our kernel is the one to use."""
    return _LEAST_ROWS * experts if _HAS_MATRIX_UNIT[dtype] else math.inf
