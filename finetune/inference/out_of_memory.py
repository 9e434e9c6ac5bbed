"""What to tell a user whose saved model ran out of memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from finetune.errors import UserError


@contextmanager
def advise_on_memory(mends: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory. What helps: {'; '.join(mends)}") from error


def mends_for_weights(
    dtype: torch.dtype, base_dtype: str, *, is_chat: bool, compares: bool, has_layers_to_spread: bool
) -> list[str]:
    """What would make the model smaller on this device."""
    mends = []
    if base_dtype == "float8":
        mends.append("use `--base_dtype nf4`")
    elif base_dtype != "nf4":
        mends.append("quantise the weights with `--base_dtype float8` or `nf4`")
    if dtype == torch.float32:
        mends.append("use `--param_dtype bfloat16`")
    if is_chat:
        if compares:
            mends.append("leave out --compare, which holds two models")
        mends.append("use `generate`, whose --pp_degree spreads the layers over GPUs")
    elif has_layers_to_spread:
        mends.append("spread the layers over more GPUs with torchrun and --pp_degree")
    return [*mends, "use a device with more memory"]


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    # A pipeline stage wraps what its layers raise in an error of its own.
    return error.__cause__ is not None and _is_out_of_memory(error.__cause__)
