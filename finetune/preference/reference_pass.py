"""Gets the reference's log-probabilities before the first step: once, and only for pairs that are needed."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from finetune.data.order import Pack, Packer
from finetune.errors import UserError
from finetune.language.task import LanguageTask
from finetune.language.weights import write_adapter
from finetune.monitoring.progress import progress_bar
from finetune.preference.log_probs import row_log_probs, sum_answers
from finetune.preference.reference import FOLDER, Origin, Reference, read_reference
from finetune.ranks.distributed import from_all_ranks, together
from finetune.records import Position, TrainedWeights
from finetune.shards import fill, local_part

logger = logging.getLogger(__name__)

START_ANEW = "To make the trained model the reference of a new `run_dir`, set `resume.load: weights`"


class _Listed(Packer):
    """Gives these packs, and no others."""

    def __init__(self, sources: Sequence, packs: list[Pack]) -> None:
        super().__init__(sources, seq_len=0, seed=None)
        self.packs = packs
        self._left = iter(packs)

    def __next__(self) -> Pack:
        return next(self._left)


class ReferencePass:
    def __init__(self, task: LanguageTask, checkpoint: Path | None) -> None:
        """`checkpoint` is the one whose step the run goes on from. It is read now, as it may not stay."""
        self.task = task
        self.trained = {name: param for name, param in task.model.named_parameters() if param.requires_grad}
        self.adapter: dict[str, Tensor] = {}  # that the run started from
        stored = read_reference(checkpoint) if checkpoint else None
        if checkpoint and stored and stored.origin == "adapter":
            self.adapter = task.read_adapter(checkpoint / FOLDER)
        self.is_at_start = stored is None  # whether the model, once it is loaded, is the reference
        self.reference = stored or Reference(self._origin())
        self.missing: list[_Listed] = []

    def _origin(self) -> Origin:
        if not self.task.args.resume.path:
            return "base"
        return "adapter" if self.task.args.lora.enable else "full weights"

    def plan(self, position: Position, steps_left: int, is_continued: bool, base_digest: str) -> None:
        """Finds the pairs to score. It refuses a run whose reference cannot be had."""
        task, datasets = self.task, self.task.inputs.datasets
        if steps_left <= 0:
            return
        if is_continued and self.is_at_start:
            raise UserError(f"The checkpoint was trained without a reference, and holds none. {START_ANEW}")
        base = f"{base_digest} {task.args.base_dtype}"
        if self.reference.base not in ("", base):
            raise UserError(
                "The checkpoint's reference had other base weights, or another `base_dtype`. "
                f"Undo the change. {START_ANEW}"
            )
        self.reference.base = base

        is_only_chance = self.reference.origin == "full weights"
        reached: Iterable[Pack]
        if is_only_chance:  # so a longer run is provided for
            unweighted = [replace(source, weight=None) for source in datasets.train]
            reached = Packer(unweighted, task.args.seq_len, seed=None, epochs=1)
        else:
            reached = islice(task.steps.training_packer(position), steps_left * task.plan.packs_per_step)
        known = set(self.reference.ids.tolist())
        self.missing = [_unknown(datasets.train, reached, known)]
        if task.has_eval:
            self.missing.append(_unknown(datasets.eval, task.steps.eval_packer(), known))
        if self.missing_pairs and is_only_chance and not self.is_at_start:
            raise UserError(
                f"{self.missing_pairs:,} pair(s) are new to this run, and its reference cannot score them: "
                f"the weights that it started from are not kept. Undo the change of data. {START_ANEW}"
            )

    @property
    def missing_pairs(self) -> int:
        return sum(len(pack) for listed in self.missing for pack in listed.packs)

    def run(self) -> None:
        """Call it on every rank, once the run's weights are loaded."""
        origin = self.reference.origin
        if self.is_at_start and origin == "adapter":
            self.adapter = {name: param.detach().to("cpu", copy=True) for name, param in self.trained.items()}
        if not self.missing_pairs:
            return
        which = "the base model" if origin == "base" else f"the {origin} that the run started from"
        logger.info(f"Scoring {self.missing_pairs:,} pair(s) with the reference, which is {which}")
        began = time.monotonic()
        with torch.no_grad(), nullcontext() if self.is_at_start else self._starting_weights():
            self._score()
        logger.info(f"The reference took {time.monotonic() - began:.2f} s")
        self.missing = []

    def _score(self) -> None:
        task = self.task
        ids, log_probs = [], []
        steps = sum(math.ceil(len(listed.packs) / task.plan.packs_per_step) for listed in self.missing)
        task.model.eval()
        with progress_bar(0, steps) as bar:
            for listed in self.missing:
                for step in task.steps.of(listed):
                    for batch in step.batches:
                        answers, _ = sum_answers(row_log_probs(task.engine.passes, batch), batch)
                        if batch.pairs:
                            ids.append(batch.pairs.ids)
                            log_probs.append(answers.cpu().numpy())
                    bar.update()
        task.model.train()
        self.reference.add(sum(from_all_ranks(ids), []), sum(from_all_ranks(log_probs), []))

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        """The trained weights wait on the host meanwhile."""
        with together():
            kept = {name: local_part(param).to("cpu", copy=True) for name, param in self.trained.items()}
            self._drop_gathered_weights()
            for name, param in self.trained.items():
                fill(param, self.adapter[name] if self.adapter else self._base_weight(name, param))
        yield
        self._drop_gathered_weights()
        for name, param in self.trained.items():
            local_part(param).copy_(kept[name])

    def _drop_gathered_weights(self) -> None:
        """After a pass with no backward, FSDP would go on using what it gathered."""
        for module in self.task.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _base_weight(self, name: str, param: Tensor) -> Tensor:
        read = self.task.base_weights.read
        if ".lora_" in name:
            return torch.zeros_like(param)
        if name.endswith(".trained_rows"):
            return read(name.replace("trained_rows", "weight"))[self.task.inputs.trained_token_ids]
        return read(name)

    def write(self, checkpoint: Path) -> None:
        task = self.task
        self.reference.write(checkpoint)
        if self.adapter:
            shapes = {name: tensor.shape for name, tensor in self.adapter.items()}
            adapter = TrainedWeights(shapes, lambda name: self.adapter[name].float())
            write_adapter(checkpoint / FOLDER, adapter, task.base_weights, task.inputs, task.args.lora)


def _unknown(sources: Sequence, packs: Iterable[Pack], known: set[int]) -> _Listed:
    """These packs without the pairs in `known`, which gains the others.

    So a first epoch is scored in the very batches that train it, and its rewards start at exactly 0.
    """
    unseen = {(source, index) for source, each in enumerate(sources) for index in range(len(each.sizes))}
    kept = []
    for pack in packs:
        new = []
        for source, index in pack:
            pair_id = sources[source].pair(index).id
            if pair_id not in known:
                known.add(pair_id)
                new.append((source, index))
        if new:
            kept.append(new)
        unseen.difference_update(pack)
        if not unseen:
            break
    return _Listed(sources, kept)
