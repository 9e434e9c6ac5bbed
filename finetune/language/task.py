"""A language model as the loop sees it. finetune/task.py says what each method is for."""

import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.memory import MemoryModel
from finetune.build.speedups import MemoryPlan, speed_up, undo_speed_up
from finetune.build.train_tokens import untrained_stop_warning
from finetune.data.loader import one_ahead, plan_run, steps_left, steps_of
from finetune.data.order import ORDER_VERSION, Packer
from finetune.data.tree import idle_batch
from finetune.errors import SettingError, SharedError, in_brief
from finetune.language.adapter_file import read_adapter_file
from finetune.language.flops import batch_flops
from finetune.language.inputs import Inputs
from finetune.language.passes import Passes
from finetune.language.replay import Replayer
from finetune.language.replay_choice import replays
from finetune.language.warm_up import compile_ahead
from finetune.language.weights import write_weights
from finetune.ranks.distributed import from_all_ranks, get_device, get_rank, get_world_size, together
from finetune.ranks.hardware import (
    has_flex_attention,
    memory_available,
    resolve_compile,
    resolve_dtype,
    tune_allocator,
)
from finetune.ranks.mesh import Parallel
from finetune.records import Batch, Position, Step, TrainedWeights
from finetune.wrapped_model import load_model
from model.formats.native import params_from_args

logger = logging.getLogger(__name__)


class LanguageTask:
    has_perplexity = True
    replayer: Replayer | None = None

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel) -> None:
        self.args, self.inputs, self.parallel = args, inputs, parallel
        self.device = get_device()
        seen = (
            inputs.model_source.commit,
            inputs.datasets.fingerprint,
            [len(s.sizes) for s in inputs.datasets.eval],
        )
        if any(other != seen for other in from_all_ranks(seen)):
            raise SharedError("The machines read different data or models. Give each the same files")
        with together():
            self.plan = plan_run(args, inputs.datasets.train, parallel.data_ranks)
            self.dtype = resolve_dtype(args.param_dtype, self.device)
            can_compile = resolve_compile(args.compile, self.device, self.dtype)
            self.base_weights = inputs.model_source.open_weights()
            self._describe()
        self.available = min(from_all_ranks(memory_available(self.device)))
        memory_plan = self._choose_path(compiled=all(from_all_ranks(can_compile)))
        tune_allocator(self.device)
        self.model = load_model(
            inputs.model_source.folder,
            args.lora,
            memory_plan,
            self.dtype,
            base_dtype=args.base_dtype,
            compile=self.compiled,
            seed=args.seed,
            token_ids=inputs.trained_token_ids,
            parallel=parallel,
        )
        self.has_eval, self.hub_commit = bool(inputs.datasets.eval), inputs.model_source.commit

    def _choose_path(self, compiled: bool) -> MemoryPlan:
        self.compiled = compiled
        self.flex = compiled and has_flex_attention(self.device)
        shape, degrees = self.inputs.model_source.args, self.parallel.degrees
        memory = MemoryModel(self.args, shape, self.dtype, self.device.type, compiled, degrees)
        plan, _ = memory.choose(self.available)
        memory.replayed = self.replays = replays(memory, plan, self.available, self.device)
        plan, explanation = memory.choose(self.available)
        logger.info(explanation)
        return plan

    def warm_up(self) -> None:
        if self.compiled:
            longest = max(int(source.sizes.max()) for source in self.inputs.datasets.train)
            try:
                compile_ahead(self.passes, longest, self.has_eval)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler, Triton and the C compiler each raise their own kinds
                self._take_plain_path(error)
        if self.replays:
            self.replayer = Replayer(self.passes)

    def _take_plain_path(self, error: Exception) -> None:
        # Ranks that were stopped in the middle of a pass cannot start another.
        if self.args.compile is True or get_world_size() > 1:
            raise SettingError("compile", f"failed ({in_brief(error)}). Set it to false") from error
        logger.warning(f"Taking the plain path, which is slower. The tuned one failed: {in_brief(error)}")
        blocks, lora = list(self.model.layers), self.args.lora
        undo_speed_up(blocks)
        speed_up(blocks, self._choose_path(compiled=False), self.device, lora.rank if lora.enable else 0)

    def _describe(self) -> None:
        inputs = self.inputs
        logger.info(inputs.datasets.summary())
        for notice in inputs.notices:
            logger.warning(notice)
        if (packs := self.plan.packs_per_step) % (ranks := self.parallel.data_ranks):
            logger.warning(f"A step's {packs} pack(s) do not divide among {ranks} ranks, so some will wait")
        if self.args.lora.enable and get_rank() == 0:
            warning = untrained_stop_warning(self.base_weights, inputs.tokenizer, inputs.trained_token_ids)
            if warning:
                logger.warning(warning)

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        args = self.args
        return self._steps(Packer(self.inputs.datasets.train, args.seq_len, args.seed, args.epochs, start))

    def eval_steps(self) -> Iterator[Step]:
        return self._steps(Packer(self.inputs.datasets.eval, self.args.seq_len, seed=None, epochs=1))

    def _steps(self, packer: Packer) -> Iterator[Step]:
        parallel = self.parallel
        steps = steps_of(packer, self.args, self.plan.packs_per_step, parallel.data_rank, parallel.data_ranks)
        for step in one_ahead(steps):
            sizes = from_all_ranks([len(batch.x) for batch in step.batches])
            ranks_per_batch = len(sizes) // parallel.data_ranks
            step.computed_tokens = sum(map(sum, sizes)) // ranks_per_batch
            step.flops = sum(
                batch_flops(self.model.args, batch, self.args.lora.enable) for batch in step.batches
            )
            step.flops /= ranks_per_batch
            # Every pass gathers weights from all ranks, so all must make the same number of passes.
            step.batches += [idle_batch()] * (max(map(len, sizes)) - len(step.batches))
            yield step

    @property
    def passes(self) -> Passes:
        full_tokens = self.args.batch_size * self.args.seq_len
        return Passes(
            self.model, self.parallel, self.device, self.dtype, full_tokens, self.compiled, self.flex
        )

    @property
    def recordings(self) -> int:
        return self.replayer.attempts if self.replayer else 0

    def loss(self, batch: Batch) -> Tensor:
        if self.replayer and self.replayer.works and not torch.is_grad_enabled():
            return self.replayer.score(batch)
        return self.passes.loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        if self.replayer and self.replayer.works:
            return self.replayer.backward(batch, factor)
        loss = self.loss(batch)
        (loss * factor).backward()
        return loss.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        write_weights(folder, trained, self.base_weights, self.inputs, self.args, self.dtype)

    def fingerprints(self) -> dict[str, str]:
        base, sums = self.base_weights, {}
        with together():
            for name in sorted(base.shapes)[get_rank() :: get_world_size()]:  # the ranks share the reading
                sums[name] = zlib.crc32(base.read(name).contiguous().view(torch.uint8).numpy().data)
        sums = {name: value for part in from_all_ranks(sums) for name, value in part.items()}
        described = json.dumps([params_from_args(base.args), sums], sort_keys=True)
        return {
            "base weights": hashlib.sha256(described.encode()).hexdigest(),
            "training data (its rows, weights or tokens)": self.inputs.datasets.fingerprint,
            "order in which this release draws samples": str(ORDER_VERSION),
        }

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        args, sources = self.args, self.inputs.datasets.train
        position = Position(saved["epoch"]) if saved else Position()
        if saved and same_data:
            # A lower `epochs` cuts the epoch's order short.
            length = len(Packer(sources, args.seq_len, args.seed, args.epochs, position).order)
            waiting = tuple(sample for sample in saved["waiting"] if sample < length)
            position = Position(saved["epoch"], min(saved["drawn"], length), waiting)
        elif saved:
            logger.warning(
                f"The place in the old data means nothing now, so epoch {position.epoch + 1} restarts"
            )
        if args.epochs and steps_done:
            self.plan.total_steps = steps_done + steps_left(args, sources, self.plan.packs_per_step, position)
        return position

    def weights_bytes(self) -> int:
        trained = sum(param.numel() for param in self.model.parameters() if param.requires_grad)
        size = 4 * trained if self.args.lora.enable else 0
        if self.args.saves_adapter_only:
            return size + self.base_weights.dtype.itemsize * trained
        shapes = self.base_weights.shapes | {
            "output.weight": self.base_weights.shapes["tok_embeddings.weight"]
        }
        return size + self.dtype.itemsize * sum(shape.numel() for shape in shapes.values())

    def read_adapter(self, path: Path) -> dict[str, Tensor]:
        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        return read_adapter_file(
            path, shapes, self.base_weights.args, self.args.lora.scaling, self.inputs.trained_token_ids
        )
