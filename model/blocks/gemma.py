"""What the blocks of Gemma 3 and Gemma 4 have in common."""

import torch.nn.functional as F
from torch import Tensor

from model.attention import Attend


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def scaled(embedded: Tensor, factor: float) -> Tensor:
    """The factor is rounded to the weights' dtype first, as it was when the models were trained."""
    return embedded * embedded.new_full((), factor)


def attend_by_token(attend: Attend, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """From (tokens, heads, head_dim) to (tokens, heads x head_dim). The scores are multiplied by `scale`."""
    q = q * (scale * q.size(-1) ** 0.5)  # every kernel divides by that root
    q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
    return attend(q, k, v).squeeze(0).transpose(0, 1).flatten(1)
