"""The shape of a linear layer, and the memory that its backward pass works in."""

from dataclasses import dataclass

import torch

from model.recurrent.plain import HEAD_TOKENS

FILLING = 1.25  # tokens in the chunks for each real one. Samples of 128 tokens or more stay below it


@dataclass(frozen=True)
class DeltaNetArgs:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """A token's queries, keys and values, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


def backward_bytes(args: DeltaNetArgs, tokens: int, dtype: torch.dtype, device_type: str) -> float:
    """For the delta rule, beside what the forward pass kept. The counts of tensors are measured."""
    values = args.value_heads * args.value_dim
    gradients = tokens * (2 * args.channels + values) * dtype.itemsize

    # The plain rule takes as many heads at a time as its budget allows, but at least one key head's.
    of_all_heads = FILLING * tokens * args.value_heads
    head_tokens = min(of_all_heads, max(HEAD_TOKENS[device_type], of_all_heads / args.key_heads))
    working = head_tokens * (7 * (args.key_dim + args.value_dim) + 500) * 4
    if device_type == "cuda":  # fla's kernels take all heads at once. This count is read from their source
        working = max(working, FILLING * tokens * 12 * values * dtype.itemsize)
    return gradients + working
