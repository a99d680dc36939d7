"""What the recurrent kernels share. Each has a program for every segment, head and column block."""

import triton
import triton.language as tl


@triton.jit
def read_segment(segments: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the segment's first row and tokens, and the slots that it starts from and ends in."""
    entry = segments + 4 * tl.program_id(0)
    return tl.load(entry), tl.load(entry + 1).to(tl.int32), tl.load(entry + 2), tl.load(entry + 3)
