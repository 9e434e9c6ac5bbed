from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune.args import TrainArgs
from finetune.errors import UserError


@contextmanager
def explain_out_of_memory(args: TrainArgs) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("Out of memory. Lower `batch_size` or `seq_len`") from error
