"""Programmatic dependent launch: a kernel starts up while the one before it is finishing."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FIRST_OVERLAPPING_ARCH = 90
_FEW_PROGRAMS = tl.constexpr(132)  # One for each multiprocessor of an H100.


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every kernel's first statement: wait until all earlier work is done, then let the next kernel start up."""
    if OVERLAP:
        gdc_wait()
        # On a busy GPU the next kernel's programs would crowd onto whichever multiprocessors had room.
        if tl.num_programs(0) <= _FEW_PROGRAMS:
            gdc_launch_dependents()
