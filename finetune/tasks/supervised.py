"""A language model that learns from examples. finetune/task.py says what the loop asks of it."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from finetune.args import LoraArgs, TrainArgs
from finetune.build.adapters import read_adapter_file, token_ids_to_train, train_stop_tokens
from finetune.build.base_model import HeldBase
from finetune.data.accounts import Datasets
from finetune.data.batches import idle_batch, one_ahead, plan_run, steps_left, steps_of
from finetune.data.packing import Packer, length_warnings
from finetune.engine.engine import Engine
from finetune.engine.flops import batch_flops
from finetune.engine.passes import Passes
from finetune.model.args import ModelArgs
from finetune.model.formats.adapters import write_peft
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import write_json
from finetune.model.formats.writer import params_from_args, write_native_adapter, write_native_model
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step, TrainedWeights
from finetune.tasks.inputs import (
    EVAL_ROWS,
    TRAINED_PROMPTS,
    Inputs,
    eval_rows_of,
    fingerprints_of,
    require_same_on_all_ranks,
    write_hashes,
)

if TYPE_CHECKING:
    from finetune.engine.fallback import FallbackEngine

logger = logging.getLogger(__name__)

# --- A language run's steps as this rank takes them, and the place in the data to go on from.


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


# --- Chooses what a checkpoint holds for other tools to load, in `consolidated/` and `peft/`.


def _write_model(
    folder: Path, base: WeightReader, dtype: torch.dtype, read: Callable[[str], torch.Tensor]
) -> None:
    if base.args.is_fallback:
        from finetune.model.fallback.files import write_model

        write_model(folder, base, read, dtype)
    else:
        write_native_model(folder / "consolidated.safetensors", base, read, dtype)


def write_weights(
    folder: Path,
    trained: TrainedWeights,
    base: WeightReader,
    inputs: Inputs,
    lora: LoraArgs,
    held: "HeldBase | None",
    dtype: torch.dtype,
) -> None:
    """Without a `held` base, `consolidated/` gets only the adapter."""
    token_ids = inputs.trained_token_ids
    native = folder / "consolidated"
    write = partial(_write_model, native, base, dtype)
    is_whole = held and held.write_whole(native, write, trained, lora.scaling, token_ids)
    native.mkdir(exist_ok=True)
    if not (is_whole and base.args.is_fallback):
        write_json(native / "params.json", params_from_args(base.args))
    inputs.tokenizer.save(native)
    if not is_whole:
        write_native_adapter(native / "lora.safetensors", trained, base, lora.rank, lora.scaling, token_ids)
    if lora.enable:
        peft = folder / "peft"
        peft.mkdir()
        write_adapter(peft, trained, base, inputs, lora)
        inputs.tokenizer.save(peft)


def write_adapter(
    folder: Path, trained: TrainedWeights, base: WeightReader, inputs: Inputs, lora: LoraArgs
) -> None:
    source, token_ids = inputs.model_source, inputs.trained_token_ids
    more = {"revision": source.commit} if source.commit else {}
    if base.args.is_fallback:
        from finetune.model.fallback.files import peft_targets

        more |= peft_targets(trained.shapes, base)
    write_peft(
        folder, trained, base.args, lora.rank, lora.scaling, lora.dropout, token_ids, source.name, **more
    )


# --- A language model as the loop sees it. finetune/task.py says what each method is for.


class LanguageTask:
    has_perplexity = True
    metrics: tuple[str, ...] = ("loss",)

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel) -> None:
        self.args = args
        self.inputs = inputs
        self.parallel = parallel
        self.device = get_device()
        self.has_eval = bool(inputs.datasets.eval)
        self.longest_sample = max(int(source.sizes.max()) for source in inputs.datasets.train)
        self.hub_commit = inputs.model_source.commit
        self.backend = inputs.model_source.backend
        require_same_on_all_ranks(inputs)
        with fail_on_all_ranks():
            self.steps = Steps(args, inputs.datasets, inputs.model_source.args, parallel)
            self.plan = self.steps.plan
            self.dtype = resolve_dtype(args.param_dtype, self.device, inputs.model_source.args.fits_float16)
            can_compile = self.backend == "own" and resolve_compile(args.compile, self.device, self.dtype)
            self.base_weights = inputs.model_source.open_weights()
            self._describe()
            if args.lora.enable and args.data.version > 1:
                train_stop_tokens(args.lora, self.base_weights, inputs.tokenizer, inputs.datasets.train)
                inputs.trained_token_ids = token_ids_to_train(args.lora.train_tokens, inputs.tokenizer)
        self.engine = self._open_engine(can_compile)
        self.model = self.engine.model
        self.held_base: HeldBase | None = None
        with fail_on_all_ranks():
            if get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt):
                self.held_base = HeldBase(self.base_weights, self.model, args.lora.enable)

    def _open_engine(self, can_compile: bool) -> "Engine | FallbackEngine":
        if self.backend == "own":
            source, token_ids = self.inputs.model_source, self.inputs.trained_token_ids
            return Engine(self.args, source, token_ids, self.parallel, self.dtype, can_compile)
        from finetune.engine.fallback import FallbackEngine

        engine = FallbackEngine(self.args, self.base_weights, self.parallel, self.dtype)
        self.steps.cut = engine.cut
        return engine

    def _describe(self) -> None:
        inputs = self.inputs
        logger.info(inputs.datasets.summary())
        for notice in [*inputs.notices, *length_warnings(self.args, inputs.datasets.train, self.plan)]:
            logger.warning(notice)
        packs, ranks = self.plan.packs_per_step, self.parallel.data_ranks
        if packs % ranks:
            logger.warning(f"A step's {packs} pack(s) do not divide among {ranks} ranks, so some will wait")

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        return self.steps.for_training(start)

    def eval_steps(self) -> Iterator[Step]:
        return self.steps.for_evaluation()

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        return self.steps.seek(steps_done, saved, same_data)

    def warm_up(self) -> None:
        self.engine.warm_up(self.steps.first_batches(), self.longest_sample, self.has_eval, self.trial_loss)

    def trial_loss(self, passes: Passes, batch: Batch) -> Tensor:
        """By which a path is checked before the first step."""
        return passes.loss(batch)

    @property
    def recordings(self) -> int:
        return self.engine.recordings

    def loss(self, batch: Batch) -> Tensor:
        return self.engine.loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        return self.engine.backward(batch, factor)

    def fingerprints(self) -> dict[str, str]:
        return fingerprints_of(self.base_weights, self.inputs.datasets.fingerprint)

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        args = self.args
        write_weights(folder, trained, self.base_weights, self.inputs, args.lora, self.held_base, self.dtype)
        datasets = self.inputs.datasets
        write_hashes(folder / EVAL_ROWS, eval_rows_of(datasets))
        write_hashes(folder / "state" / TRAINED_PROMPTS, {"prompts": datasets.trained_prompts})

    def weights_bytes(self) -> int:
        trained = sum(param.numel() for param in self.model.parameters() if param.requires_grad)
        peft_bytes = 4 * trained if self.args.lora.enable else 0
        if self.args.saves_adapter_only:
            return peft_bytes + self.base_weights.dtype.itemsize * trained
        shapes = self.base_weights.shapes
        if "tok_embeddings.weight" in shapes:  # a tied head is written out
            shapes = shapes | {"output.weight": shapes["tok_embeddings.weight"]}
        whole = self.dtype.itemsize * sum(shape.numel() for shape in shapes.values())
        return peft_bytes + whole + sum(tensor.nbytes for tensor in self.base_weights.carried.values())

    def read_adapter(self, path: Path) -> dict[str, Tensor]:

        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        token_ids = self.inputs.trained_token_ids
        return read_adapter_file(path, shapes, self.base_weights.args, self.args.lora.scaling, token_ids)
