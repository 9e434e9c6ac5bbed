"""A diffusion model as the loop sees it. finetune/task.py says what each method is for."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.held_base import HeldBase
from finetune.build.path_check import (
    PLAIN_PATH,
    CheckedPath,
    Reference,
    Result,
    result_of,
    take_first_right_path,
)
from finetune.data.loader import plan_run, steps_left
from finetune.data.order import Packer
from finetune.diffusion.attention import attention_layers, without_cudnn_attention
from finetune.diffusion.base_weights import TransformerWeights
from finetune.diffusion.encoders import Encode, latent_encoder, text_encoder
from finetune.diffusion.flops import FlopCounter
from finetune.diffusion.network import blocks_of, load_network
from finetune.diffusion.precompute import cached_encoders
from finetune.diffusion.setup import fingerprints_of, open_pipeline_and_data
from finetune.diffusion.steps import Batch, Draw, as_sources, batches_of, eval_draws, training_draws
from finetune.diffusion.weights import read_adapter, write_diffusers
from finetune.ranks.device_memory import tune_allocator
from finetune.ranks.distributed import from_all_ranks, get_device, get_rank, together
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import Parallel
from finetune.records import Position, Step, TrainedWeights

logger = logging.getLogger(__name__)


class DiffusionTask:
    has_perplexity = False
    metrics: tuple[str, ...] = ("loss",)
    recordings = 0
    backend = "own"

    def __init__(self, args: TrainArgs, hub_commit: str | None, parallel: Parallel) -> None:
        self.args = args
        self.parallel = parallel
        self.device = get_device()
        self.pipeline, self.dataset = open_pipeline_and_data(args, hub_commit)
        self.hub_commit = self.pipeline.commit
        self.has_eval = bool(self.dataset.eval)
        self.sources = as_sources(self.dataset.train, args.seq_len)
        self.steps_done = 0
        logger.info(self.dataset.summary())
        for notice in self.dataset.notices:
            logger.warning(notice)
        with together():
            self.plan = plan_run(args, self.sources, parallel.data_ranks)
            self.plan.eval_fingerprint = self.dataset.eval_fingerprint
            self.dtype = resolve_dtype(args.param_dtype, self.device)
            self.compiled = resolve_compile(args.compile, self.device)
            self.pipeline.fetch()
            self.base_weights = TransformerWeights(self.pipeline)
        self.encode_text, self.encode_pixels = self._open_encoders()
        tune_allocator(self.device)
        self.model = load_network(
            self.pipeline,
            self.base_weights,
            args.lora,
            self.dtype,
            parallel,
            base_dtype=args.base_dtype,
            recompute=bool(args.checkpoint),
            compile=self.compiled,
            seed=args.seed,
        )
        self.held_base: HeldBase | None = None
        with together():
            if get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt):
                self.held_base = HeldBase(self.base_weights, self.model, args.lora.enable)
        self.attention_layers = attention_layers(self.model)
        self.flop_counter = FlopCounter(self.pipeline, args.lora)

    def _open_encoders(self) -> tuple[Encode, Encode]:
        if self.args.data.precompute:
            samples = self.dataset.train + self.dataset.eval
            return cached_encoders(self.pipeline, samples, self.dtype, self.args.cache_folder)
        with together():
            return text_encoder(self.pipeline, self.dtype), latent_encoder(self.pipeline)

    def warm_up(self) -> None:
        if self.compiled:
            logger.info(
                "The first step of each new size waits for the compiler. A second run starts from its cache"
            )
            self._check_compiled_blocks()
        if self.args.cuda_graphs is True:
            logger.warning("Diffusion is not replayed as CUDA graphs. The run goes on without `cuda_graphs`")
        elif self.args.cuda_graphs == "auto" and self.device.type == "cuda":
            logger.info("Diffusion is not replayed as CUDA graphs")

    def _check_compiled_blocks(self) -> None:
        batch = next(self.train_steps()).batches[0]._replace(weight=1)
        params = dict(self.model.named_parameters())

        def trial() -> list[Result]:
            loss = self.backward(batch, torch.ones((), device=self.device))
            return [result_of({"loss": loss}, ((name, param.grad) for name, param in params.items()))]

        compiled, plain = (partial(setattr, self, "compiled", choice) for choice in (True, False))
        ranks_wait = self.parallel.splits_a_pass
        plain()
        try:
            reference = Reference(
                "the plain path", self.model, blocks_of(self.model).values(), self.dtype, trial
            )
        except torch.OutOfMemoryError:  # a sample cannot be cut down, as a text can
            if ranks_wait:
                raise
            reference = None
        if not all(from_all_ranks(reference is not None)):
            logger.warning("The compiled blocks are unchecked, as a plain pass does not fit in memory")
            return compiled()
        assert reference
        paths = [CheckedPath("compiled", compiled), CheckedPath(PLAIN_PATH, plain)]
        take_first_right_path(paths, reference, trial, self.args.compile is True, ranks_wait)

    def _on_own_path(self) -> AbstractContextManager[None]:
        """Blocks that were built to compile run plainly while `compiled` is false."""
        return nullcontext() if self.compiled else torch.compiler.set_stance("force_eager")

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        args = self.args
        samples = self.dataset.train
        packer = Packer(self.sources, args.seq_len, args.seed, args.epochs, start)
        ranks_per_batch = self.parallel.degrees.tp * self.parallel.degrees.cp
        for draws in training_draws(samples, packer, self.plan.packs_per_step, args.seed, self.steps_done):
            step = self._step(draws, packer.epochs_done, packer.position)
            flops = sum(self.flop_counter.batch_flops(batch) for batch in step.batches)
            step.flops = flops / ranks_per_batch
            yield step

    def eval_steps(self) -> Iterator[Step]:
        for draws in eval_draws(self.dataset.eval, self.plan.packs_per_step):
            yield self._step(draws, 0, Position())

    def _step(self, draws: list[Draw], epochs_done: float, position: Position) -> Step:
        by_size = sorted(draws, key=lambda draw: draw.sample.size)  # gives each rank a like load
        own = by_size[self.parallel.data_rank :: self.parallel.data_ranks]
        with together():
            # A rank without a sample borrows one for its idle passes.
            batches = batches_of(own or draws[:1], self.encode_text, self.encode_pixels, self.args.batch_size)
        idle = batches[-1]._replace(weight=0)
        if not own:
            batches = []
        # Every pass gathers weights from all ranks, so all must make the same number of passes.
        passes = max(from_all_ranks(len(batches)))
        batches += [idle] * (passes - len(batches))
        tokens = sum(self.pipeline.family.tokens(draw.sample.size) for draw in draws)
        return Step(batches, len(draws), tokens, epochs_done, position, computed_tokens=tokens)

    def loss(self, batch: Batch) -> Tensor:
        """Each sample's mean squared error, so that a sample weighs the same at any size."""
        latents, noise, level = (x.to(self.device) for x in (batch.latents, batch.noise, batch.level))
        text = {name: tensor.to(self.device, self.dtype) for name, tensor in batch.text.items()}
        inputs, target = self.pipeline.family.example(latents, noise, level, batch.size, text)
        with self._on_own_path():
            output = self.model(**inputs, return_dict=False)[0]
        loss = (output.float() - target).square().flatten(1).mean(1).sum() * batch.weight
        # Ranks that split the tokens all see the whole loss, but their gradients are parts already.
        degrees = self.parallel.degrees
        return (loss - loss.detach() * (1 - 1 / degrees.cp)) / degrees.tp

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        with without_cudnn_attention(self.attention_layers), self._on_own_path():
            loss = self.loss(batch)
            (loss * factor).backward()
        return loss.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        write_diffusers(
            folder / "diffusers",
            trained,
            self.base_weights,
            self.pipeline,
            self.args.lora,
            self.dtype,
            self.held_base,
        )

    def weights_bytes(self) -> int:
        adapter = sum(param.numel() for name, param in self.model.named_parameters() if ".lora_" in name)
        size = 4 * adapter
        if not self.args.saves_adapter_only:
            size += self.dtype.itemsize * sum(shape.numel() for shape in self.base_weights.shapes.values())
        return size

    def fingerprints(self) -> dict[str, str]:
        return fingerprints_of(self.pipeline, self.dataset)

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        self.steps_done = steps_done
        position = Position(saved["epoch"]) if saved else Position()
        if saved and same_data:  # samples are taken in turn, so those that waited are the last ones drawn
            position = Position(saved["epoch"], saved["drawn"] - len(saved["waiting"]))
        if not same_data:
            logger.warning(f"The run's inputs changed, so epoch {position.epoch + 1} restarts")
        if self.args.epochs and steps_done:
            left = steps_left(self.args, self.sources, self.plan.packs_per_step, position)
            self.plan.total_steps = steps_done + left
        return position

    def read_adapter(self, path: Path) -> dict[str, Tensor]:
        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        return read_adapter(path, shapes, self.args.lora.scaling)
