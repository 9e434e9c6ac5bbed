"""Where the Triton kernels of this folder run. Everywhere else, a plain version beside each one runs."""

import torch
import triton
from torch import Tensor

RANK_TILE = 16  # the smallest dimension that `tl.dot` accepts


def runs_kernels(x: Tensor) -> bool:
    """Whether `x` is 16-bit, on a GPU or in Triton's interpreter. In fp32, `tl.dot` would lose precision."""
    has_triton_backend = x.is_cuda or triton.knobs.runtime.interpret
    return has_triton_backend and x.dtype in (torch.bfloat16, torch.float16)
