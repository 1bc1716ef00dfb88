"""When to leave a product to PyTorch's matmul, which alone uses AMX and is tuned for Arm."""

import math

import torch
from llvmlite import binding as llvm

_LEAST_ROWS = 16  # Per expert, on average.
_LEAST_FLOAT32_ROWS = 512
_HOST = llvm.get_host_cpu_features()
_HAS_MATRIX_UNIT = {
    torch.bfloat16: _HOST.get("amx-bf16", False) or "neon" in _HOST,
    torch.float16: _HOST.get("amx-fp16", False) or "neon" in _HOST,
    torch.float32: "neon" in _HOST,
}
_MKL_IS_NARROW = _HOST.get("avx512f", False) and llvm.get_host_cpu_name().startswith("znver")


def row_limit(dtype: torch.dtype, experts: int, fuses: bool) -> float:
    """With fewer rows than this our kernel is the one to use. One that `fuses` other steps has that much in hand."""
    if _HAS_MATRIX_UNIT[dtype]:
        return _LEAST_ROWS * experts
    return math.inf if fuses or dtype is not torch.float32 or _MKL_IS_NARROW else _LEAST_FLOAT32_ROWS * experts
