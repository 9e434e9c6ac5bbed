"""Where the Triton kernels of this folder run. Everywhere else, a plain version beside each one runs."""

import torch
import triton
from torch import Tensor

RANK_TILE = 16  # the narrowest product that Triton makes


def runs_kernels(x: Tensor) -> bool:
    """In 16 bits, on a GPU or under Triton's interpreter. In fp32, its products would lose precision."""
    has_triton_backend = x.is_cuda or triton.knobs.runtime.interpret
    return has_triton_backend and x.dtype in (torch.bfloat16, torch.float16)
