"""A diffusion model as the loop sees it. finetune/task.py says what each method is for."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.base_model import HeldBase, revision_to_use
from finetune.build.path_check import (
    PLAIN_PATH,
    CheckedPath,
    Reference,
    Result,
    result_of,
    take_first_right_path,
)
from finetune.data.packing import ORDER_VERSION, Packer, plan_steps, seek
from finetune.data.source import SEQ_LEN
from finetune.diffusion.batches import (
    Batch,
    Draw,
    FlopCounter,
    as_sources,
    batches_of,
    eval_draws,
    training_draw,
)
from finetune.diffusion.data import Dataset, load_dataset
from finetune.diffusion.encode import cached_encoders, latent_encoder, text_encoder
from finetune.diffusion.families import Family
from finetune.diffusion.network import (
    attention_layers,
    blocks_of,
    feed_forwards,
    load_network,
    lora_targets,
    without_cudnn_attention,
)
from finetune.diffusion.pipeline import Pipeline
from finetune.diffusion.weights import (
    ADAPTER,
    BASE,
    BASE_VERSION,
    TransformerWeights,
    read_adapter,
    write_adapter,
)
from finetune.errors import require
from finetune.model.formats.tensors import write_json
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.memory import tune_allocator
from finetune.ranks.mesh import Parallel, require_divides
from finetune.records import Position, Step, TrainedWeights
from finetune.run.record import dotted_settings

logger = logging.getLogger(__name__)

# The settings that diffusion uses. Any other, even one added later, is refused unless it has its default.
APPLIES = (
    *("model_id_or_path", "model_revision", "backend", "run_dir", "seed", "cache_dir"),
    *("data.dataset_config", "data.precompute", "data.encoding", "data.eval_fraction", "eval_fold"),
    "data.version",
    *("batch_size", "num_microbatches", "packs_per_step", "max_steps", "epochs", "optim.*", "max_norm"),
    *("lora.enable", "lora.rank", "lora.scaling", "lora.dropout", "lora.target_modules"),
    *("param_dtype", "base_dtype", "checkpoint", "compile", "cuda_graphs"),
    *("eval_freq", "no_eval", "early_stopping.*"),
    *("ckpt_*", "num_ckpt_keep", "no_ckpt", "save_adapters", "resume.*"),
    *("parallel.dp_*", "parallel.[tc]p_degree", "parallel.reduce_dtype", "parallel.local_sgd_steps"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
)
# Former defaults, accepted too because stored runs hold them. They have no effect on diffusion.
STORED_DEFAULTS = {"seq_len": SEQ_LEN, "data.too_long": "drop"}
STEPS = 100  # the run's length if neither `max_steps` nor `epochs` is set
SPLIT_TEXT_TOKENS = 512  # Flux's text length, which context parallelism also splits among the ranks


def open_pipeline_and_data(args: TrainArgs, hub_commit: str | None = None) -> tuple[Pipeline, Dataset]:
    """Checks the settings, and opens the pipeline and the data, but no weights. Call it on every rank.

    Sets `args.seq_len`, and `args.max_steps` if neither it nor `epochs` is given.
    """
    with fail_on_all_ranks():
        _require_settings_apply(args)
        # Steps are planned by the text Packer, which fills packs of `seq_len` tokens. `as_sources` tells it
        # that every sample is this long, so a pack holds exactly one sample, whatever its real size.
        args.seq_len = SEQ_LEN
        if not (args.max_steps or args.epochs):
            args.max_steps = STEPS
        pipeline = Pipeline(args.model_id_or_path, revision_to_use(args, hub_commit))
        lora_targets(pipeline.family.pipe.transformer, args.lora)
        if args.parallel.cp_degree > 1:
            _require_context_splits(args.parallel.cp_degree, pipeline.family)
        if args.parallel.tp_degree > 1:
            _require_feed_forwards_split(args.parallel.tp_degree, pipeline.family)
    dataset = load_dataset(args, pipeline.family)
    with fail_on_all_ranks():
        for size in sorted({sample.size for sample in dataset.train + dataset.eval}):
            tokens = {f"tokens of a sample at {size}": pipeline.family.tokens(size)}
            require_divides("cp_degree", args.parallel.cp_degree, tokens)
    return pipeline, dataset


def fingerprints_of(pipeline: Pipeline, dataset: Dataset) -> dict[str, str]:
    return {
        "base weights": pipeline.fingerprint,
        "training data (its files, captions or sizes)": dataset.fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }


def _require_settings_apply(args: TrainArgs) -> None:
    defaults = dotted_settings(TrainArgs())
    for key, value in dotted_settings(args).items():
        applies = any(fnmatchcase(key, pattern) for pattern in APPLIES)
        is_default = value in (defaults.get(key, ...), STORED_DEFAULTS.get(key, ...))
        require(applies or is_default, key, "does not apply to diffusion. Remove it")
    require(args.backend != "transformers", "backend", "is for language models. Remove it")
    require(args.checkpoint != "offload", "checkpoint", "cannot be `offload` for diffusion. Use true")
    require(args.base_dtype != "nf4", "base_dtype", "cannot be nf4 for diffusion. Use float8")


def _require_context_splits(degree: int, family: Family) -> None:
    require(family.splits_context, "parallel.cp_degree", "is for Flux and Wan only. Set it to 1")
    sizes = {"heads": family.config.num_attention_heads}
    if "txt_ids" in family.pipe.transformer._cp_plan[""]:
        sizes["text tokens"] = SPLIT_TEXT_TOKENS
    require_divides("cp_degree", degree, sizes)


def _require_feed_forwards_split(degree: int, family: Family) -> None:
    for module in feed_forwards(family.pipe.transformer):
        columns = module.net[2].in_features
        is_plain = module.net[0].proj.out_features == columns
        require(is_plain, "parallel.tp_degree", "cannot split this model's gated feed-forward. Set it to 1")
        require_divides("tp_degree", degree, {"feed-forward columns": columns})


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
        with fail_on_all_ranks():
            self.plan = plan_steps(args, self.sources, parallel.data_ranks)
            self.plan.eval_fingerprint = self.dataset.eval_fingerprint
            self.dtype = resolve_dtype(args.param_dtype, self.device)
            self.compiled = resolve_compile(args.compile, self.device)
            self.pipeline.fetch()
            self.base_weights = TransformerWeights(self.pipeline)
        if args.data.precompute:
            samples = self.dataset.train + self.dataset.eval
            encoders = cached_encoders(self.pipeline, samples, self.dtype, args.cache_folder)
        else:
            with fail_on_all_ranks():
                encoders = text_encoder(self.pipeline, self.dtype), latent_encoder(self.pipeline)
        self.encode_text, self.encode_pixels = encoders
        tune_allocator(self.device)
        self.model = load_network(self.pipeline, self.base_weights, args, self.dtype, parallel, self.compiled)
        self.held_base: HeldBase | None = None
        with fail_on_all_ranks():
            if get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt):
                self.held_base = HeldBase(self.base_weights, self.model, args.lora.enable)
        self.attention_layers = attention_layers(self.model)
        self.flop_counter = FlopCounter(self.pipeline, args.lora)

    def warm_up(self) -> None:
        if self.compiled:
            logger.info("The first step of each new size waits for the compiler, unless it is in its cache")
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
        blocks = blocks_of(self.model).values()
        plain()
        try:
            reference = Reference("the plain path", self.model, blocks, self.dtype, trial)
        except torch.OutOfMemoryError:  # unlike a text, a sample cannot be shortened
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
        """A context in which the compiled blocks run eagerly if `self.compiled` is false."""
        return nullcontext() if self.compiled else torch.compiler.set_stance("force_eager")

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        args = self.args
        samples = self.dataset.train
        packer = Packer(self.sources, args.seq_len, args.seed, args.epochs, start)
        ranks_per_batch = self.parallel.degrees.tp * self.parallel.degrees.cp
        for number in count(self.steps_done + 1):
            drawn = [samples[index] for pack in islice(packer, self.plan.packs_per_step) for _, index in pack]
            if not drawn:
                return
            draws = [training_draw(sample, args.seed, number, place) for place, sample in enumerate(drawn)]
            step = self._step(draws, packer.epochs_done, packer.position)
            flops = sum(self.flop_counter.batch_flops(batch) for batch in step.batches)
            step.flops = flops / ranks_per_batch
            yield step

    def eval_steps(self) -> Iterator[Step]:
        for draws in eval_draws(self.dataset.eval, self.plan.packs_per_step):
            yield self._step(draws, 0, Position())

    def _step(self, draws: list[Draw], epochs_done: float, position: Position) -> Step:
        by_size = sorted(draws, key=lambda draw: draw.sample.size)  # gives each rank a similar load
        own = by_size[self.parallel.data_rank :: self.parallel.data_ranks]
        with fail_on_all_ranks():
            # A rank without a sample borrows one, to run zero-weight passes in step with the others.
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
        """The sum of the samples' mean squared errors, so that a sample weighs the same at any size."""
        latents, noise, level = (x.to(self.device) for x in (batch.latents, batch.noise, batch.level))
        text = {name: tensor.to(self.device, self.dtype) for name, tensor in batch.text.items()}
        inputs, target = self.pipeline.family.example(latents, noise, level, batch.size, text)
        with self._on_own_path():
            output = self.model(**inputs, return_dict=False)[0]
        loss = (output.float() - target).square().flatten(1).mean(1).sum() * batch.weight
        # Context-parallel ranks each see the whole loss, but only their own tokens' part of the gradient.
        # So the value is divided by `cp`, and the gradient is not.
        degrees = self.parallel.degrees
        return (loss - loss.detach() * (1 - 1 / degrees.cp)) / degrees.tp

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        with without_cudnn_attention(self.attention_layers), self._on_own_path():
            loss = self.loss(batch)
            (loss * factor).backward()
        return loss.detach()

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        folder = folder / "diffusers"
        folder.mkdir()
        base = {"version": BASE_VERSION, "model_id_or_path": self.pipeline.name, "commit": self.hub_commit}
        write_json(folder / BASE, base)
        if self.args.lora.enable:
            write_adapter(folder / ADAPTER, trained, self.args.lora)
        if self.held_base:
            write = partial(self.base_weights.write, folder / "transformer", self.dtype)
            self.held_base.write_whole(folder / "transformer", write, trained, self.args.lora.scaling, [])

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
        return seek(self.args, self.sources, self.plan, steps_done, saved, same_data)

    def read_adapter(self, path: Path) -> dict[str, Tensor]:
        shapes = {name: param.shape for name, param in self.model.named_parameters() if param.requires_grad}
        return read_adapter(path, shapes, self.args.lora.scaling)
