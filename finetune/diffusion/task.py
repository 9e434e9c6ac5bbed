"""A diffusion model as the loop sees it. finetune/task.py says what each method is for."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.args import TrainArgs
from finetune.data.loader import plan_run, steps_left
from finetune.data.order import ORDER_VERSION, Packer
from finetune.diffusion.attention import attention_layers, without_cudnn_attention
from finetune.diffusion.dataset import fingerprint
from finetune.diffusion.digests import digest_of
from finetune.diffusion.encoders import open_encoders
from finetune.diffusion.flops import FlopCounter
from finetune.diffusion.network import load_network
from finetune.diffusion.pipeline import TransformerWeights
from finetune.diffusion.setup import open_pipeline_and_data
from finetune.diffusion.steps import Batch, Draw, as_sources, batches_of, eval_draws, training_draws
from finetune.diffusion.weights import read_adapter, write_diffusers
from finetune.ranks.distributed import from_all_ranks, get_device, together
from finetune.ranks.hardware import resolve_compile, resolve_dtype, tune_allocator
from finetune.ranks.mesh import Parallel
from finetune.records import Position, Step, TrainedWeights

logger = logging.getLogger(__name__)


class DiffusionTask:
    has_perplexity = False
    recordings = 0

    def __init__(self, args: TrainArgs, hub_commit: str | None, parallel: Parallel) -> None:
        self.args, self.parallel, self.device = args, parallel, get_device()
        self.pipeline, self.dataset = pipeline, dataset = open_pipeline_and_data(args, hub_commit)
        self.has_eval, self.hub_commit, self.steps_done = bool(dataset.eval), pipeline.commit, 0
        self.sources = as_sources(dataset.train, args)
        logger.info(dataset.summary())
        for notice in dataset.notices:
            logger.warning(notice)
        with together():
            self.plan = plan_run(args, self.sources, parallel.data_ranks)
            self.dtype = resolve_dtype(args.param_dtype, self.device)
            self.compiled = resolve_compile(args.compile, self.device)
            pipeline.fetch()
            self.base_weights = TransformerWeights(pipeline)
        self.encoders = open_encoders(args, pipeline, dataset.train + dataset.eval, self.dtype)
        tune_allocator(self.device)
        self.model = load_network(args, pipeline, self.base_weights, self.dtype, parallel, self.compiled)
        self.attention_layers = attention_layers(self.model)
        self.flop_counter = FlopCounter(pipeline, args.lora)

    def warm_up(self) -> None:
        if self.compiled:
            logger.info(
                "The first step of each new size waits for the compiler. A second run starts from its cache"
            )
        if self.args.cuda_graphs is True:
            logger.warning("Diffusion is not replayed as CUDA graphs. The run goes on without `cuda_graphs`")
        elif self.args.cuda_graphs == "auto" and self.device.type == "cuda":
            logger.info("Diffusion is not replayed as CUDA graphs")

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        args, samples = self.args, self.dataset.train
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
            batches = batches_of(own or draws[:1], *self.encoders, self.args.batch_size)
        # Every pass gathers weights from all ranks, so all must make the same number of passes.
        idle, batches = batches[-1]._replace(weight=0), batches if own else []
        batches += [idle] * (max(from_all_ranks(len(batches))) - len(batches))
        tokens = sum(self.pipeline.family.tokens(draw.sample.size) for draw in draws)
        return Step(batches, len(draws), tokens, epochs_done, position, computed_tokens=tokens)

    def loss(self, batch: Batch) -> Tensor:
        """Each sample's mean squared error, so that a sample weighs the same at any size."""
        latents, noise, level = (x.to(self.device) for x in (batch.latents, batch.noise, batch.level))
        text = {name: tensor.to(self.device, self.dtype) for name, tensor in batch.text.items()}
        inputs, target = self.pipeline.family.example(latents, noise, level, batch.size, text)
        output = self.model(**inputs, return_dict=False)[0]
        loss = (output.float() - target).square().flatten(1).mean(1).sum() * batch.weight
        # Ranks that split the tokens all see the whole loss, but their gradients are parts already.
        degrees = self.parallel.degrees
        return (loss - loss.detach() * (1 - 1 / degrees.cp)) / degrees.tp

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        with without_cudnn_attention(self.attention_layers):
            loss = self.loss(batch)
            (loss * factor).backward()
        return loss.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        write_diffusers(
            folder / "diffusers", trained, self.base_weights, self.pipeline, self.args, self.dtype
        )

    def weights_bytes(self) -> int:
        adapter = sum(param.numel() for name, param in self.model.named_parameters() if ".lora_" in name)
        whole = sum(shape.numel() for shape in self.base_weights.shapes.values())
        return 4 * adapter + (0 if self.args.saves_adapter_only else self.dtype.itemsize * whole)

    def fingerprints(self) -> dict[str, str]:
        return {
            "base weights": digest_of(sorted(self.pipeline.digests.items())),
            "training data (its files, captions or sizes)": fingerprint(self.dataset.train),
            "order in which this release draws samples": str(ORDER_VERSION),
        }

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        args, self.steps_done, position = self.args, steps_done, Position()
        if saved:  # samples are taken in turn, so those that waited are the last ones drawn
            position = Position(saved["epoch"], saved["drawn"] - len(saved["waiting"]) if same_data else 0)
        if not same_data:
            logger.warning(f"The run's inputs changed, so epoch {position.epoch + 1} restarts")
        if args.epochs and steps_done:
            self.plan.total_steps = steps_done + steps_left(
                args, self.sources, self.plan.packs_per_step, position
            )
        return position

    def read_adapter(self, path: Path) -> dict[str, Tensor]:
        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        return read_adapter(path, shapes, self.args.lora.scaling)
