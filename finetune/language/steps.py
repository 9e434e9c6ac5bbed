"""A language run's steps as this rank takes them, and the place in the data to go on from."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from finetune.args import TrainArgs
from finetune.data.accounts import Datasets
from finetune.data.loader import one_ahead, plan_run, steps_left, steps_of
from finetune.data.order import Packer
from finetune.data.tree import idle_batch
from finetune.language.flops import batch_flops
from finetune.ranks.distributed import from_all_ranks
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step
from model.args import ModelArgs

logger = logging.getLogger(__name__)


class Steps:
    def __init__(self, args: TrainArgs, datasets: Datasets, shape: ModelArgs, parallel: Parallel) -> None:
        self.args = args
        self.datasets = datasets
        self.shape = shape
        self.parallel = parallel
        self.plan = plan_run(args, datasets.train, parallel.data_ranks)
        self.plan.data_size = datasets.size
        self.plan.eval_fingerprint = datasets.eval_fingerprint
        self.cut: Callable[[list[Batch]], list[Batch]] = list  # an engine may need other micro-batches

    def for_training(self, start: Position | None) -> Iterator[Step]:
        return self.of(self.training_packer(start))

    def for_evaluation(self) -> Iterator[Step]:
        return self.of(self.eval_packer())

    def first_batches(self) -> Iterator[Batch]:
        """Without end, a pack at a time, and the same on every rank."""
        packer = Packer(self.datasets.train, self.args.seq_len, self.args.seed)
        for step in steps_of(packer, self.args, packs_per_step=1):
            yield from step.batches

    def training_packer(self, start: Position | None) -> Packer:
        return Packer(self.datasets.train, self.args.seq_len, self.args.seed, self.args.epochs, start)

    def eval_packer(self) -> Packer:
        return Packer(self.datasets.eval, self.args.seq_len, seed=None, epochs=1)

    def of(self, packer: Packer) -> Iterator[Step]:
        parallel = self.parallel
        own_share = (self.plan.packs_per_step, parallel.data_rank, parallel.data_ranks)
        steps = steps_of(packer, self.args, *own_share, can_share=not self.shape.is_fallback)
        for step in one_ahead(steps):
            step.batches = self.cut(step.batches)
            sizes = from_all_ranks([len(batch.x) for batch in step.batches])
            ranks_per_batch = len(sizes) // parallel.data_ranks
            step.computed_tokens = sum(map(sum, sizes)) // ranks_per_batch
            flops = sum(batch_flops(self.shape, batch, self.args.lora.enable) for batch in step.batches)
            step.flops = flops / ranks_per_batch
            # Every pass gathers weights from all ranks, so all must make the same number of passes.
            step.batches += [idle_batch()] * (max(map(len, sizes)) - len(step.batches))
            yield step

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        position = Position(saved["epoch"]) if saved else Position()
        if saved and same_data:
            length = len(self.training_packer(position).order)  # a lower `epochs` cuts it short
            waiting = tuple(sample for sample in saved["waiting"] if sample < length)
            position = Position(saved["epoch"], min(saved["drawn"], length), waiting)
        elif saved:
            epoch = position.epoch + 1
            logger.warning(f"The place in the old data means nothing now, so epoch {epoch} restarts")
        if self.args.epochs and steps_done:
            left = steps_left(self.args, self.datasets.train, self.plan.packs_per_step, position)
            self.plan.total_steps = steps_done + left
        return position
