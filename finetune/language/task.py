"""A language model as the loop sees it. finetune/task.py says what each method is for."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.train_tokens import token_ids_to_train, train_stop_tokens
from finetune.data.run_length import length_warnings
from finetune.language.engine import Engine
from finetune.language.eval_rows import EVAL_ROWS, TRAINED_PROMPTS, eval_rows_of, write_hashes
from finetune.language.fingerprints import fingerprints_of, require_same_on_all_ranks
from finetune.language.inputs import Inputs
from finetune.language.passes import Passes
from finetune.language.steps import Steps
from finetune.language.weights import write_weights
from finetune.ranks.distributed import get_device, get_rank, together
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step, TrainedWeights

if TYPE_CHECKING:
    from finetune.build.held_base import HeldBase
    from finetune.fallback.engine import FallbackEngine

logger = logging.getLogger(__name__)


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
        with together():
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
        with together():
            if get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt):
                from finetune.build import held_base

                self.held_base = held_base.HeldBase(self.base_weights, self.model, args.lora.enable)

    def _open_engine(self, can_compile: bool) -> "Engine | FallbackEngine":
        if self.backend == "own":
            return Engine(self.args, self.inputs, self.parallel, self.dtype, can_compile)
        from finetune.fallback.engine import FallbackEngine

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
        from finetune.language.adapter_file import read_adapter_file

        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        token_ids = self.inputs.trained_token_ids
        return read_adapter_file(path, shapes, self.base_weights.args, self.args.lora.scaling, token_ids)
