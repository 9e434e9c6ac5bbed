"""A language model as the loop sees it. finetune/task.py says what each method is for."""

import hashlib
import json
import logging
import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.checkpointing.adapter_file import read_adapter_file
from finetune.checkpointing.weights import TrainedWeights, write_weights
from finetune.data.loader import Step, one_ahead, plan_run, steps_left, steps_of
from finetune.data.order import ORDER_VERSION, Packer, Position
from finetune.data.tree import Batch, idle_batch
from finetune.distributed import from_all_ranks, get_device, get_rank, get_world_size, together
from finetune.errors import SharedError
from finetune.hardware import (
    has_flex_attention,
    memory_available,
    resolve_compile,
    resolve_dtype,
    tune_allocator,
)
from finetune.loss import summed_loss
from finetune.memory import MemoryModel
from finetune.monitoring.flops import batch_flops
from finetune.parallel import Parallel
from finetune.parallel.context import own_stretch
from finetune.setup import Inputs
from finetune.train_tokens import untrained_stop_warning
from finetune.wrapped_model import load_model
from model.attention import FLEX_BLOCK, lay_out, to_device
from model.native_format import params_from_args

logger = logging.getLogger(__name__)

# Compiled blocks see only these shares of a full micro-batch, so each is compiled a few times at most.
PADDED_SHARES = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


class LanguageTask:
    has_perplexity = True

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
            self.compiled = resolve_compile(args.compile, self.device)
            self.flex = self.compiled and has_flex_attention(self.device)
            self.base_weights = inputs.model_source.open_weights()
            self._describe()
        memory = MemoryModel(
            args, inputs.model_source.args, self.dtype, self.device.type, self.compiled, parallel.degrees
        )
        memory_plan, explanation = memory.choose(min(from_all_ranks(memory_available(self.device))))
        logger.info(explanation)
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

    def loss(self, batch: Batch) -> Tensor:
        batch = batch.padded(self._padded_length(len(batch.x)))
        layout = lay_out(batch.positions, self.model.args.windows, self.device, self.dtype, self.flex)
        if self.parallel.context:
            batch, layout = own_stretch(batch, layout, self.parallel.context)
        x, rows, targets, counts = (
            to_device(array, self.device) for array in (batch.x, batch.rows, batch.targets, batch.counts)
        )
        if self.compiled:
            torch._dynamo.maybe_mark_dynamic(rows, 0)
        head = partial(summed_loss, targets=targets, counts=counts, compiled=self.compiled)
        return self.model(x, layout=layout, rows=rows, head=head) / self.parallel.degrees.tp

    def _padded_length(self, tokens: int) -> int:
        multiple = self.parallel.degrees.cp
        if self.compiled:
            sizes = (math.ceil(share * self.args.batch_size * self.args.seq_len) for share in PADDED_SHARES)
            tokens = next((size for size in sizes if size >= tokens), tokens)
            multiple = math.lcm(multiple, FLEX_BLOCK)
        return math.ceil(tokens / multiple) * multiple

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
