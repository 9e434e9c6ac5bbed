"""Decides when to save, and makes a checkpoint appear whole or not at all."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from finetune.args import TrainArgs
from finetune.checkpointing.weights import TrainedWeights
from finetune.distributed import from_all_ranks, get_rank, together
from finetune.language import LanguageTask
from finetune.mixed_precision import master_of
from finetune.parallel import gather

logger = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, args: TrainArgs, task: LanguageTask, params: Mapping[str, nn.Parameter]) -> None:
        self.args, self.task, self.params = args, task, params
        self.folder = Path(args.run_dir).expanduser() / "checkpoints"

    def is_due(self, step: int) -> bool:
        periodic = self.args.ckpt_freq > 0 and step % self.args.ckpt_freq == 0
        return not self.args.no_ckpt and (periodic or step == self.task.plan.total_steps)

    def save(self, step: int) -> None:
        """Rank 0 writes. It names each tensor as it needs it, and the other ranks help to gather that one."""
        with together():
            if get_rank() == 0:
                try:
                    self._write(self.folder / f"checkpoint_{step:06d}")
                finally:
                    from_all_ranks(None)
            else:
                while name := from_all_ranks(None)[0]:
                    gather(master_of(self.params[name]))

    def _read(self, name: str) -> Tensor:
        from_all_ranks(name)
        return gather(master_of(self.params[name]))

    def _write(self, final: Path) -> None:
        partial = final.with_name(f".{final.name}.partial")
        partial.mkdir(parents=True)
        try:
            shapes = {name: param.shape for name, param in self.params.items()}
            self.task.write_weights(partial, TrainedWeights(shapes, self._read))
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            partial.rename(final)
            _sync(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        logger.info(f"Saved {final}")
        if keep := self.args.num_ckpt_keep:
            saved = sorted(
                self.folder.glob("checkpoint_*"), key=lambda path: int(path.name.partition("_")[2])
            )
            for old in saved[:-keep]:
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.pruned")))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
