"""A language model that learns from pairs of answers."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from finetune.args import TrainArgs
from finetune.build.base_model import BASE
from finetune.data.packing import Pack, Packer
from finetune.engine.passes import Passes
from finetune.errors import UserError
from finetune.model.attention import to_device
from finetune.monitoring.monitor import progress_bar
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step, TrainedWeights
from finetune.shards import fill, local_part
from finetune.tasks.inputs import Inputs
from finetune.tasks.preference_losses import (
    NO_PAIRS,
    needs_reference,
    row_log_probs,
    sum_answers,
    summed_metrics,
)
from finetune.tasks.supervised import LanguageTask, write_adapter

logger = logging.getLogger(__name__)

# --- The reference is the model that a run starts from. This is what the run and its checkpoints keep of it.

FOLDER = "reference"  # in a checkpoint. If the run started from an adapter, that lies here too
LOG_PROBS = f"{FOLDER}/log_probs.safetensors"
REFERENCE_VERSION = 1

# What the run started from. Only the last is too large to keep, and so cannot be had again.
Origin = Literal["base", "adapter", "full weights"]


@dataclass
class Reference:
    origin: Origin
    base: str = ""  # tells the base weights and their quantisation. Empty until the run has begun
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of the pairs, ascending
    log_probs: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))  # of their two answers

    def add(self, ids: Sequence[np.ndarray], log_probs: Sequence[np.ndarray]) -> None:
        self.ids, firsts = np.unique(np.concatenate([self.ids, *ids]), return_index=True)
        self.log_probs = np.concatenate([self.log_probs, *log_probs])[firsts]

    def of(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.ids, ids)
        assert np.array_equal(self.ids[places], ids), "a pair has no reference"
        return self.log_probs[places]

    def write(self, checkpoint: Path) -> None:
        arrays = {"ids": self.ids, "log_probs": self.log_probs}
        metadata = {"version": str(REFERENCE_VERSION), "origin": self.origin, "base": self.base}
        (checkpoint / FOLDER).mkdir()
        (checkpoint / LOG_PROBS).write_bytes(safetensors.numpy.save(arrays, metadata))


def read_reference(checkpoint: Path) -> Reference | None:
    """None if the run had no need of one."""
    path = checkpoint / LOG_PROBS
    if not path.is_file():
        return None
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        if metadata["version"] != str(REFERENCE_VERSION):
            raise UserError(f"{path} was written by a newer release. Upgrade lean-finetune")
        ids, log_probs = file.get_tensor("ids"), file.get_tensor("log_probs")
    return Reference(metadata["origin"], metadata.get("base", ""), ids, log_probs)


# --- Gets the reference's log-probabilities before the first step: once, and only for pairs that are needed.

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
        with fail_on_all_ranks():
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


# --- A language model that learns from pairs of answers. A step's count is its pairs, not its tokens.


class PairBatch(NamedTuple):
    batch: Batch
    pairs_per_token: float  # the loop divides by pairs, and the supervised term is a mean over tokens


class PreferenceTask(LanguageTask):
    has_perplexity = False

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel, checkpoint: Path | None) -> None:
        """`checkpoint` is the one whose step the run goes on from."""
        super().__init__(args, inputs, parallel)
        self.base_digest = ""  # known once `fingerprints` has read the weights, which is before `seek`
        none = torch.empty(0, 2)
        self.metrics = tuple(summed_metrics(args.preference, none, none, none, torch.zeros(())))
        with fail_on_all_ranks():
            self.reference_pass = (
                ReferencePass(self, checkpoint) if needs_reference(args.preference) else None
            )

    def fingerprints(self) -> dict[str, str]:
        fingerprints = super().fingerprints()
        self.base_digest = fingerprints[BASE]
        return fingerprints

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        position = super().seek(steps_done, saved, same_data)
        if self.reference_pass:
            steps_left = self.plan.total_steps - steps_done
            self.reference_pass.plan(
                position, steps_left, is_continued=bool(saved), base_digest=self.base_digest
            )
        return position

    def warm_up(self) -> None:
        scores = self.has_eval or bool(self.reference_pass)
        self.engine.warm_up(self.steps.first_batches(), self.longest_sample, scores, self.trial_loss)
        if self.reference_pass:
            self.reference_pass.run()

    def trial_loss(self, passes: Passes, batch: Batch) -> Tensor:
        """It takes the kernels of a pair's loss, which is a difference of like terms and so too noisy."""
        return -(row_log_probs(passes, batch) * to_device(batch.counts, passes.device)).sum()

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        for step in super().train_steps(start):
            step.batches = [PairBatch(batch, step.count / step.chosen_tokens) for batch in step.batches]
            yield step

    def eval_steps(self) -> Iterator[Step]:
        pairs_per_token = self._eval_pairs_per_token
        for step in super().eval_steps():
            step.batches = [PairBatch(batch, pairs_per_token) for batch in step.batches]
            yield step

    @cached_property
    def _eval_pairs_per_token(self) -> float:
        pairs, tokens = np.sum([(step.count, step.chosen_tokens) for step in super().eval_steps()], axis=0)
        return float(pairs / tokens)

    def loss(self, part: Any) -> Tensor:
        batch, pairs_per_token = part
        pairs = batch.pairs or NO_PAIRS
        log_probs, nll = sum_answers(row_log_probs(self.engine.passes, batch), batch)
        reference = torch.zeros_like(log_probs)
        if self.reference_pass:
            reference = to_device(self.reference_pass.reference.of(pairs.ids), self.device)
        lengths = to_device(pairs.lengths, self.device)
        sums = summed_metrics(self.args.preference, log_probs, reference, lengths, nll * pairs_per_token)
        return torch.stack(list(sums.values())) / self.parallel.degrees.tp  # each of those ranks has it all

    def backward(self, part: Any, factor: Tensor) -> Tensor:
        sums = self.loss(part)
        (sums[0] * factor).backward()
        return sums.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        super().write_weights(folder, trained)
        if self.reference_pass:
            self.reference_pass.write(folder)

    def weights_bytes(self) -> int:
        adapter = self.reference_pass.adapter if self.reference_pass else {}
        return super().weights_bytes() + 4 * sum(tensor.numel() for tensor in adapter.values())
