"""A diffusion model as the loop sees it. finetune/task.py says what the loop asks of it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from finetune.args import LoraArgs, TrainArgs, require
from finetune.build.base_model import HeldBase, revision_to_use
from finetune.build.path_check import (
    PLAIN_PATH,
    CheckedPath,
    Reference,
    Result,
    result_of,
    take_first_right_path,
)
from finetune.data.batches import plan_run, steps_left
from finetune.data.dataset import fold_of
from finetune.data.findings import count_of, printable
from finetune.data.packing import ORDER_VERSION, Packer
from finetune.data.source import SEQ_LEN
from finetune.diffusion.data import Dataset, Sample, digests_to_hold_out, fingerprint, read_samples
from finetune.diffusion.encode import Encode, cached_encoders, latent_encoder, text_encoder
from finetune.diffusion.families import Family, Size
from finetune.diffusion.network import (
    add_adapters,
    attention_layers,
    blocks_of,
    feed_forwards,
    load_network,
    lora_targets,
    stacks_of,
    without_cudnn_attention,
)
from finetune.diffusion.pipeline import Pipeline, TransformerWeights
from finetune.diffusion.weights import read_adapter, write_diffusers
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.memory import tune_allocator
from finetune.ranks.mesh import Parallel, require_divides
from finetune.records import Position, Step, TrainedWeights
from finetune.run.record import dotted_settings

logger = logging.getLogger(__name__)

# --- Which samples make up each step, with what noise, and which of them this rank takes.


class Draw(NamedTuple):
    sample: Sample
    seed: int  # of its noise
    level: float  # of its noise, from 0 to 1


class Batch(NamedTuple):
    size: Size
    text: dict[str, Tensor]
    latents: Tensor
    noise: Tensor
    level: Tensor
    weight: int = 1  # 0 in a pass that only keeps the other ranks company


def as_sources(samples: Sequence[Sample], seq_len: int) -> list[Any]:
    """For the Packer: one pool of rows, each of which fills a pack."""
    sizes = np.full(len(samples), seq_len)
    starts = np.arange(len(samples) + 1)
    return [SimpleNamespace(sizes=sizes, row_starts=starts, weight=None, shuffle=True)]


def _draw(sample: Sample, seed: int, step: int, place: int) -> Draw:
    noise_seed, level = np.random.SeedSequence(seed, spawn_key=(step, place)).generate_state(2).tolist()
    return Draw(sample, noise_seed, (level + 0.5) / 2**32)


def training_draws(
    samples: Sequence[Sample], packer: Packer, per_step: int, seed: int, steps_done: int
) -> Iterator[list[Draw]]:
    for step in count(steps_done + 1):
        packs = list(islice(packer, per_step))
        if not packs:
            return
        drawn = [samples[index] for pack in packs for _, index in pack]  # one to a pack
        yield [_draw(sample, seed, step, place) for place, sample in enumerate(drawn)]


def eval_draws(samples: Sequence[Sample], per_step: int) -> Iterator[list[Draw]]:
    """The same noise in every run, at levels that cover the range evenly."""
    shuffled = sorted(samples, key=lambda sample: (sample.digest, sample.caption))
    draws = [Draw(sample, place, (place + 0.5) / len(samples)) for place, sample in enumerate(shuffled)]
    return (draws[start : start + per_step] for start in range(0, len(draws), per_step))


def batches_of(draws: Sequence[Draw], encode_text: Encode, encode_pixels: Encode, most: int) -> list[Batch]:
    """A batch holds samples of one size. CogView4's captions must also come to one length."""
    groups: dict[tuple, list[Batch]] = {}
    for draw in draws:
        single = _batch_of_one(draw, encode_text, encode_pixels)
        shape = (single.size, single.text["encoder_hidden_states"].shape)
        groups.setdefault(shape, []).append(single)
    return [_joined(group[at : at + most]) for group in groups.values() for at in range(0, len(group), most)]


def _batch_of_one(draw: Draw, encode_text: Encode, encode_pixels: Encode) -> Batch:
    text = encode_text(draw.sample)
    encoded = encode_pixels(draw.sample)
    generator = torch.Generator().manual_seed(draw.seed)  # on the CPU, so that every device draws alike
    spread, noise = torch.randn(2, *encoded["mean"].shape, generator=generator)
    latents = encoded["mean"] + encoded["std"] * spread
    return Batch(draw.sample.size, text, latents, noise, torch.tensor([draw.level]))


def _joined(batches: Sequence[Batch]) -> Batch:
    sizes, texts, latents, noises, levels, _ = zip(*batches, strict=True)
    text = {name: torch.cat([each[name] for each in texts]) for name in texts[0]}
    return Batch(sizes[0], text, torch.cat(latents), torch.cat(noises), torch.cat(levels))


# --- The work that a batch needs, counted in one pass without data for each shape of sample.


class _Tally(TorchFunctionMode):
    """Two for each weight used, forward; the same for the input's gradient, and for the weight's own."""

    flops = 0
    repeats = 1  # how many blocks the running one stands for

    def count_as(self, block: nn.Module, repeats: int) -> None:
        block.register_forward_pre_hook(lambda *_: setattr(self, "repeats", repeats))
        block.register_forward_hook(lambda *_: setattr(self, "repeats", 1))

    def __torch_function__(self, function: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        if function in (F.linear, F.conv2d, F.conv3d):
            weight = args[1]  # (outputs, inputs, *window)
            per_weight = 6 if weight.requires_grad else 4
            self.flops += self.repeats * per_weight * output.numel() * weight.shape[1:].numel()
        elif function is F.scaled_dot_product_attention:
            key = kwargs["key"] if "key" in kwargs else args[1]  # (batch, heads, tokens, head size)
            self.flops += self.repeats * 12 * output.numel() * key.size(2)
        return output


def _weight_shapes(block: nn.Module) -> dict[str, torch.Size]:
    return {name: param.shape for name, param in block.named_parameters()}


class FlopCounter:
    """Has a transformer of its own on the meta device, as the real one is sharded and compiled."""

    def __init__(self, pipeline: Pipeline, lora: LoraArgs) -> None:
        self.family = pipeline.family
        self.model = pipeline.without_weights("transformer").to("meta")
        if lora.enable:
            add_adapters(self.model, lora)
        self.tally = _Tally()
        # Even without data, a pass through every block takes seconds. So one runs for all that are like it.
        for name, stack in stacks_of(self.model).items():
            kinds = [list(alike) for _, alike in groupby(stack, key=_weight_shapes)]
            for alike in kinds:
                self.tally.count_as(alike[0], len(alike))
            setattr(self.model, name, nn.ModuleList(alike[0] for alike in kinds))
        self.per_sample: dict[tuple, int] = {}

    def batch_flops(self, batch: Batch) -> int:
        """Of both passes, without recomputing. A batch that only keeps the other ranks company has none."""
        shape = (batch.size, batch.text["encoder_hidden_states"].size(1))
        if shape not in self.per_sample:
            self.per_sample[shape] = self._count_first_sample(batch)
        return self.per_sample[shape] * len(batch.latents) * batch.weight

    @torch.no_grad()
    def _count_first_sample(self, batch: Batch) -> int:
        from diffusers.models.attention_dispatch import attention_backend

        # Made of real tensors: CogVideoX's scheduler moves its tables to the device of what it is given.
        text = {name: tensor[:1].float() for name, tensor in batch.text.items()}
        inputs, _ = self.family.example(batch.latents[:1], batch.noise[:1], batch.level[:1], batch.size, text)
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs)
        self.tally.flops = 0
        with attention_backend("native"), self.tally:
            self.model(**inputs)
        return self.tally.flops


# --- All that a diffusion run reads and checks before it needs weights. `finetune check` stops here.

# Every other setting is refused unless it has its default, a new one included.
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
# These have no effect either. They were the defaults, and so stand in stored runs.
STORED_DEFAULTS = {"seq_len": SEQ_LEN, "data.too_long": "drop"}
STEPS = 100  # without `max_steps` or `epochs`
SPLIT_TEXT_TOKENS = 512  # Flux spreads its text over the ranks too


def open_pipeline_and_data(args: TrainArgs, hub_commit: str | None = None) -> tuple[Pipeline, Dataset]:
    """Call it on every rank. It fills in what `args` leaves open."""
    with fail_on_all_ranks():
        _require_settings_apply(args)
        args.seq_len = SEQ_LEN  # each sample counts as one full pack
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


def load_dataset(args: TrainArgs, family: Family) -> Dataset:
    """Call it on every rank."""
    samples, notices = read_samples(args.data.dataset_config, args.cache_folder, family, args.data.code_page)
    digests = [sample.digest for sample in samples]
    with fail_on_all_ranks():
        if args.eval_fold:
            held = set(fold_of(np.array(digests), args.eval_fold, args.folds))
        else:
            held = digests_to_hold_out(digests, args.data.eval_fraction)
    train = [sample for sample in samples if sample.digest not in held]
    held_out = [sample for sample in samples if sample.digest in held]
    if held_out and args.no_eval:
        notices.append(
            f"`data.eval_fraction` holds out {count_of(len(held_out), 'sample')}, despite `no_eval`"
        )
        held_out = []
    return Dataset(train, held_out, [printable(notice) for notice in notices])


def fingerprints_of(pipeline: Pipeline, dataset: Dataset) -> dict[str, str]:
    return {
        "base weights": pipeline.fingerprint,
        "training data (its files, captions or sizes)": fingerprint(dataset.train),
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


# --- A diffusion model as the loop sees it. finetune/task.py says what each method is for.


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
        with fail_on_all_ranks():
            if get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt):
                self.held_base = HeldBase(self.base_weights, self.model, args.lora.enable)
        self.attention_layers = attention_layers(self.model)
        self.flop_counter = FlopCounter(self.pipeline, args.lora)

    def _open_encoders(self) -> tuple[Encode, Encode]:
        if self.args.data.precompute:
            samples = self.dataset.train + self.dataset.eval
            return cached_encoders(self.pipeline, samples, self.dtype, self.args.cache_folder)
        with fail_on_all_ranks():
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
        with fail_on_all_ranks():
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
