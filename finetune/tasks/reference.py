"""A preference run's reference is the model that it starts from. It scores each pair once, up front."""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.base_model import BASE
from finetune.data.packing import Pack, Packer
from finetune.data.source import Source
from finetune.errors import UserError
from finetune.files import require_version
from finetune.monitoring.monitor import progress_bar
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks
from finetune.ranks.mesh import Parallel
from finetune.records import Position, TrainedWeights
from finetune.tasks.inputs import Inputs
from finetune.tasks.preference import PairBatch, PreferenceTask

logger = logging.getLogger(__name__)

FOLDER = "reference"  # a checkpoint's subfolder for reference scores, and for any starting adapter
LOG_PROBS = f"{FOLDER}/log_probs.safetensors"
REFERENCE_VERSION = 1
START_ANEW = "To make the trained model the reference of a new `run_dir`, set `resume.load: weights`"


@dataclass
class Reference:
    origin: Literal["base", "adapter", "full weights"]  # the start; full weights are too large to keep
    base: str = ""  # identifies the base weights and their quantisation. Empty until the run has begun
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # pair ids, sorted
    log_probs: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))  # [pairs, 2]

    def of(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.ids, ids)
        assert np.array_equal(self.ids[places], ids), "a pair has no reference"
        return self.log_probs[places]


def read_reference(checkpoint: Path) -> Reference | None:
    """The reference scores stored in a checkpoint, or None if its run needed no reference."""
    path = checkpoint / LOG_PROBS
    if not path.is_file():
        return None
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        require_version(metadata["version"], REFERENCE_VERSION, path)
        ids, log_probs = file.get_tensor("ids"), file.get_tensor("log_probs")
    return Reference(metadata["origin"], metadata.get("base", ""), ids, log_probs)


class _UnscoredPacks(Packer):
    """Yields `packs` without the pairs whose ids are in `known`, and adds the remaining ids to `known`.

    Keeping the packs scores a first epoch in the same batches that train it, so rewards start at exactly 0.
    """

    def __init__(self, sources: Sequence[Source], packs: Iterable[Pack], known: set[int]) -> None:
        super().__init__(sources, seq_len=0, seed=None)
        unseen = {(source, index) for source, each in enumerate(sources) for index in range(len(each.sizes))}
        self.packs = []
        for pack in packs:
            new = []
            for source, index in pack:
                if (pair_id := sources[source].group(index).id) not in known:
                    known.add(pair_id)
                    new.append((source, index))
            if new:
                self.packs.append(new)
            unseen.difference_update(pack)
            if not unseen:
                break
        self._left = iter(self.packs)

    def __next__(self) -> Pack:
        return next(self._left)


class TaskWithReference(PreferenceTask):
    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel, checkpoint: Path | None) -> None:
        """`checkpoint` is the one that the run resumes from. It is read now, as it may be deleted later."""
        super().__init__(args, inputs, parallel)
        self.evaluates = True
        self.adapter: dict[str, Tensor] = {}  # the adapter that the run started from, if any
        with fail_on_all_ranks():
            stored = read_reference(checkpoint) if checkpoint else None
            if checkpoint and stored and stored.origin == "adapter":
                self.adapter = self.read_adapter(checkpoint / FOLDER)
        self.is_at_start = stored is None  # whether the model, once it is loaded, is the reference
        self.reference = stored or Reference("base")
        if self.is_at_start and args.resume.path:
            self.reference.origin = "adapter" if args.lora.enable else "full weights"
        self.base = ""  # the current base weights, to compare with `Reference.base`
        self.unscored: list[_UnscoredPacks] = []
        self.new_pairs = 0

    def reference_of(self, batch: PairBatch) -> np.ndarray:
        return self.reference.of(batch.ids)

    def fingerprints(self) -> dict[str, str]:
        """Also sets `self.base` for `seek`, which is called later."""
        fingerprints = super().fingerprints()
        self.base = f"{fingerprints[BASE]} {self.args.base_dtype}"
        return fingerprints

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        """Also finds the pairs that are still unscored, and refuses a run whose reference is lost."""
        position = super().seek(steps_done, saved, same_data)
        packs_left = (self.plan.total_steps - steps_done) * self.plan.packs_per_step
        if packs_left <= 0:
            return position
        if saved and self.is_at_start:
            raise UserError(f"The checkpoint was trained without a reference, and holds none. {START_ANEW}")
        if self.reference.base not in ("", self.base):
            raise UserError(
                "The checkpoint's reference had other base weights, or another `base_dtype`. "
                f"Undo the change. {START_ANEW}"
            )
        self.reference.base = self.base

        datasets = self.inputs.datasets
        is_kept = self.reference.origin != "full weights"
        reached: Iterable[Pack] = islice(self.train_packer(position), packs_left)
        if not is_kept:  # the reference will be gone later, so score all pairs in case the run is extended
            unweighted = [replace(source, weight=None) for source in datasets.train]
            reached = Packer(unweighted, self.args.seq_len, seed=None, epochs=1)
        known = set(self.reference.ids.tolist())
        self.unscored = [_UnscoredPacks(datasets.train, reached, known)]
        if self.has_eval:
            self.unscored.append(_UnscoredPacks(datasets.eval, self.eval_packer(), known))
        self.new_pairs = len(known) - len(self.reference.ids)
        if self.new_pairs and not (is_kept or self.is_at_start):
            raise UserError(
                f"{self.new_pairs:,} pair(s) are new to this run, and its reference cannot score them: "
                f"the weights that it started from are not kept. Undo the change of data. {START_ANEW}"
            )
        return position

    def warm_up(self) -> None:
        super().warm_up()
        origin = self.reference.origin
        if self.is_at_start and origin == "adapter":
            self.adapter = {name: param.detach().to("cpu", copy=True) for name, param in self.trained.items()}
        if not self.new_pairs:
            return
        which = "the base model" if origin == "base" else f"the {origin} that the run started from"
        logger.info(f"Scoring {self.new_pairs:,} pair(s) with the reference, which is {which}")
        began = time.monotonic()
        self.model.eval()
        with torch.no_grad(), nullcontext() if self.is_at_start else self.other_weights(self.adapter):
            self._score()
        self.model.train()
        logger.info(f"The reference took {time.monotonic() - began:.2f} s")
        self.unscored, self.new_pairs = [], 0

    def _score(self) -> None:
        reference, own = self.reference, []
        steps = sum(math.ceil(len(packer.packs) / self.plan.packs_per_step) for packer in self.unscored)
        with progress_bar(0, steps) as bar:
            for step in chain.from_iterable(map(self.steps, self.unscored)):
                for batch in step.batches:
                    log_probs, _ = batch.sum_answers(self.engine.log_probs(batch))
                    own.append((batch.ids, log_probs.cpu().numpy()))
                bar.update()
        ids, scores = zip((reference.ids, reference.log_probs), *chain(*from_all_ranks(own)), strict=True)
        reference.ids, firsts = np.unique(np.concatenate(ids), return_index=True)
        reference.log_probs = np.concatenate(scores)[firsts]

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        super().write_weights(folder, trained)
        reference = self.reference
        arrays = {"ids": reference.ids, "log_probs": reference.log_probs}
        metadata = {"version": str(REFERENCE_VERSION), "origin": reference.origin, "base": reference.base}
        (folder / FOLDER).mkdir()
        (folder / LOG_PROBS).write_bytes(safetensors.numpy.save(arrays, metadata))
        if self.adapter:
            shapes = {name: tensor.shape for name, tensor in self.adapter.items()}
            self.write_adapter(
                folder / FOLDER, TrainedWeights(shapes, lambda name: self.adapter[name].float())
            )

    def weights_bytes(self) -> int:
        return super().weights_bytes() + 4 * sum(tensor.numel() for tensor in self.adapter.values())
