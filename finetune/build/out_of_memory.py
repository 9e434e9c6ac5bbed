"""What to tell a user whose run does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune.args import TrainArgs
from finetune.errors import UserError


def advice(args: TrainArgs, offloads: bool = False, backend: str = "own") -> str:
    is_own = backend == "own"
    can_quantise = is_own and args.lora.enable
    mends = {
        "set `checkpoint: auto`": args.checkpoint not in ("auto", "offload"),
        "set `checkpoint: offload`": is_own and args.checkpoint == "auto" and not offloads,
        "lower `batch_size` (`packs_per_step` keeps the step the same)": args.batch_size > 1,
        "lower `seq_len`": True,
        "set `lora.enable: true`": not args.lora.enable,
        "set `base_dtype: float8` or `nf4`": can_quantise and args.base_dtype not in ("float8", "nf4"),
        "set `base_dtype: nf4`": args.base_dtype == "float8",
        "shard over more GPUs with torchrun": True,
    }
    helpful = "; ".join(mend for mend, applies in mends.items() if applies)
    return f"What helps: {helpful}. Fewer steps or less data do not."


@contextmanager
def explain_out_of_memory(args: TrainArgs, backend: str = "own") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f"Out of memory. {advice(args, backend=backend)}\n({str(error)[:240]})") from error
