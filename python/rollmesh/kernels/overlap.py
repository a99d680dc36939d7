"""Lets a kernel start while the one before it still runs (programmatic dependent launch).

The compiler sets a kernel's parameter `overlaps` on the GPUs that can do this, and the engine then
launches the kernel early. Such a kernel must call `wait_for_inputs` in every program, before it
reads or writes memory.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait_for_inputs(overlaps: tl.constexpr) -> None:
    """Waits until all earlier kernels have ended, and lets the next kernel start."""
    if overlaps:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
