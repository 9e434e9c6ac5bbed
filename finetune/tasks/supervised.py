"""A language model that learns from examples. finetune/task.py says what each of its methods is for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.adapters import read_adapter_file, token_ids_to_train, train_stop_tokens
from finetune.build.base_model import HeldBase
from finetune.data.batches import idle_batch, one_ahead, plain_batches, steps_of
from finetune.data.packing import Packer, length_warnings, plan_steps, seek, train_packer
from finetune.data.types import Group
from finetune.engine.backends import load_for_training, peft_fields, write_model
from finetune.engine.flops import batch_flops
from finetune.model.formats.adapters import write_native_adapter, write_peft
from finetune.model.formats.native import params_from_args
from finetune.model.formats.tensors import write_json
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_rank, require_same_inputs
from finetune.ranks.hardware import resolve_compile, resolve_dtype
from finetune.ranks.mesh import Parallel, drop_gathered_weights, fill, local_part
from finetune.records import Batch, Position, Step, TrainedWeights
from finetune.tasks.inputs import (
    EVAL_ROWS,
    TRAINED_PROMPTS,
    Inputs,
    eval_rows_of,
    fingerprints_of,
    write_hashes,
)
from finetune.tasks.trained_replies import describe_replies
from finetune.vision.tower import ImageRows

logger = logging.getLogger(__name__)


class LanguageTask:
    has_perplexity = True
    metrics: tuple[str, ...] = ("loss",)
    by_log_probs = False  # whether its loss comes from `engine.log_probs`, and not from `engine.loss`

    def __init__(self, args: TrainArgs, inputs: Inputs, parallel: Parallel) -> None:
        source, datasets = inputs.model_source, inputs.datasets
        self.args = args
        self.inputs = inputs
        self.parallel = parallel
        self.device = get_device()
        self.has_eval = bool(datasets.eval)
        self.evaluates = self.has_eval  # whether `warm_up` must also prepare for no-grad forward passes
        self.hub_commit = source.commit
        self.backend = source.backend
        self.idle_batch = idle_batch()
        self._base_rows: dict[str, Tensor] = {}  # of `lora.train_tokens`, read when they are first needed
        require_same_inputs(
            (source.commit, datasets.fingerprint, [len(each.sizes) for each in datasets.eval])
        )
        with fail_on_all_ranks():
            self.plan = plan_steps(args, datasets.train, parallel.data_ranks)
            self.plan.data_size = datasets.size
            self.plan.eval_fingerprint = datasets.eval_fingerprint
            self.plan.replies = vars(describe_replies(datasets.train, inputs.tokenizer))
            self.dtype = resolve_dtype(args.param_dtype, self.device, source.args.fits_float16)
            if args.compile is True:
                resolve_compile(True, self.device, self.dtype)  # refuses it before the weights are downloaded
            self.base_weights = source.open_weights()
            self._describe()
            if args.lora.enable and args.data.version > 1:
                train_stop_tokens(args.lora, self.base_weights, inputs.tokenizer, datasets.train)
                inputs.trained_token_ids = token_ids_to_train(args.lora.train_tokens, inputs.tokenizer)
        self.token_ids = inputs.trained_token_ids
        images = ImageRows(inputs.tokenizer.vision, self.base_weights, self.dtype, args.cache_folder)
        images.encode_all(datasets.pictures)
        self.engine = load_for_training(args, source, self.base_weights, self.token_ids, parallel, self.dtype)
        self.engine.images = images
        self.model = self.engine.model
        self.trained = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        with fail_on_all_ranks():
            writes_whole = get_rank() == 0 and not (args.saves_adapter_only or args.no_ckpt)
            self.held_base = (
                HeldBase(self.base_weights, self.model, args.lora.enable) if writes_whole else None
            )

    def _describe(self) -> None:
        datasets = self.inputs.datasets
        logger.info(datasets.summary())
        for notice in [*self.inputs.notices, *length_warnings(self.args, datasets.train, self.plan)]:
            logger.warning(notice)
        (count, unit), ranks = self.work_in_a_step(), self.parallel.data_ranks
        if count % ranks:
            logger.warning(f"A step's {count} {unit}(s) do not divide among {ranks} ranks, so some will wait")

    def work_in_a_step(self) -> tuple[int, str]:
        """How many pieces the ranks share, and what they are called."""
        return self.plan.packs_per_step, "pack"

    # --- Steps

    def train_packer(self, start: Position | None) -> Packer:
        return train_packer(self.args, self.inputs.datasets.train, start)

    def eval_packer(self) -> Packer:
        return Packer(self.inputs.datasets.eval, self.args.seq_len, seed=None, epochs=1)

    def make_batches(self, packs: list[list[Group]], args: TrainArgs) -> list[Batch]:
        return self.engine.cut(plain_batches(packs, args))

    def steps(self, packer: Packer) -> Iterator[Step]:
        own_share = (self.plan.packs_per_step, self.parallel.data_rank, self.parallel.data_ranks)
        for step in one_ahead(steps_of(packer, self.args, *own_share, self.make_batches)):
            yield self.evened(step)

    def evened(self, step: Step) -> Step:
        """Counts the step's work, and gives this rank as many micro-batches as any other has."""
        sizes = from_all_ranks([len(batch.x) for batch in step.batches])
        ranks_per_batch = len(sizes) // self.parallel.data_ranks
        step.computed_tokens = sum(map(sum, sizes)) // ranks_per_batch
        shape, is_frozen = self.inputs.model_source.args, self.args.lora.enable
        step.flops = sum(batch_flops(shape, each, is_frozen) for each in step.batches) / ranks_per_batch
        # Every pass gathers weights from all ranks, so all must make the same number of passes.
        step.batches += [self.idle_batch] * (max(map(len, sizes)) - len(step.batches))
        return step

    def train_steps(self, start: Position | None = None) -> Iterator[Step]:
        return self.steps(self.train_packer(start))

    def eval_steps(self) -> Iterator[Step]:
        return self.steps(self.eval_packer())

    def seek(self, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
        return seek(self.args, self.inputs.datasets.train, self.plan, steps_done, saved, same_data)

    def first_batches(self) -> Iterator[Batch]:
        """Endless batches for warm-up and checks: one pack each, and the same on every rank."""
        packer = Packer(self.inputs.datasets.train, self.args.seq_len, self.args.seed)
        return (batch for step in steps_of(packer, self.args, 1) for batch in step.batches)

    # --- Passes

    def warm_up(self) -> None:
        longest = max(int(source.sizes.max()) for source in self.inputs.datasets.train)
        self.engine.warm_up(self.first_batches(), longest, self.evaluates, self.by_log_probs)

    @property
    def recordings(self) -> int:
        return self.engine.recordings

    def loss(self, batch: Any) -> Tensor:
        return self.engine.loss(batch)

    def backward(self, batch: Any, factor: Tensor) -> Tensor:
        return self.engine.backward(batch, factor)

    @contextmanager
    def other_weights(self, adapter: dict[str, Tensor] | None = None) -> Iterator[None]:
        """Swaps in `adapter`, or else the base model's weights. Nothing is merged, so the return is exact."""
        place = self.device if self.args.lora.enable else "cpu"
        with fail_on_all_ranks(), torch.no_grad():
            kept = {name: local_part(param).to(place, copy=True) for name, param in self.trained.items()}
            drop_gathered_weights(self.model)
            for name, param in self.trained.items():
                fill(param, adapter[name] if adapter else self._base_weight(name, param))
        yield
        drop_gathered_weights(self.model)
        with torch.no_grad():
            for name, param in self.trained.items():
                local_part(param).copy_(kept[name])

    def _base_weight(self, name: str, param: Tensor) -> Tensor:
        if ".lora_" in name:
            return torch.zeros_like(param)
        if not name.endswith(".trained_rows"):
            return self.base_weights.read(name)
        if name not in self._base_rows:
            self._base_rows[name] = self.base_weights.read(name.replace("trained_rows", "weight"))[
                self.token_ids
            ]
        return self._base_rows[name]

    # --- Checkpoints

    def fingerprints(self) -> dict[str, str]:
        return fingerprints_of(self.base_weights, self.inputs.datasets.fingerprint)

    def write_weights(self, folder: Path, trained: TrainedWeights) -> None:
        """Writes `consolidated/`, `peft/` under LoRA, and the hashes of the eval rows and trained prompts.

        `consolidated/` gets the whole model, or only the adapter if that is the setting or the base is lost.
        """
        lora, base, datasets = self.args.lora, self.base_weights, self.inputs.datasets
        native = folder / "consolidated"
        write = partial(write_model, native, base, dtype=self.dtype)
        held = self.held_base
        if not (held and held.write_whole(native, write, trained, lora.scaling, self.token_ids)):
            native.mkdir(exist_ok=True)
            write_json(native / "params.json", params_from_args(base.args))
            write_native_adapter(
                native / "lora.safetensors", trained, base, lora.rank, lora.scaling, self.token_ids
            )
        self.inputs.tokenizer.save(native)
        if lora.enable:
            (folder / "peft").mkdir()
            self.write_adapter(folder / "peft", trained)
            self.inputs.tokenizer.save(folder / "peft")
        write_hashes(folder / EVAL_ROWS, eval_rows_of(datasets))
        write_hashes(folder / "state" / TRAINED_PROMPTS, {"prompts": datasets.trained_prompts})

    def write_adapter(self, folder: Path, trained: TrainedWeights) -> None:
        lora, base, source = self.args.lora, self.base_weights, self.inputs.model_source
        more = ({"revision": source.commit} if source.commit else {}) | peft_fields(trained.shapes, base)
        write_peft(
            folder,
            trained,
            base.args,
            lora.rank,
            lora.scaling,
            lora.dropout,
            self.token_ids,
            source.name,
            **more,
        )

    def read_adapter(self, path: Path) -> dict[str, Tensor]:
        shapes = {name: param.shape for name, param in self.trained.items()}
        return read_adapter_file(path, shapes, self.base_weights.args, self.args.lora.scaling, self.token_ids)

    def weights_bytes(self) -> int:
        trained = sum(param.numel() for param in self.trained.values())
        peft_bytes = 4 * trained if self.args.lora.enable else 0
        if self.args.saves_adapter_only:
            return peft_bytes + self.base_weights.dtype.itemsize * trained
        shapes = self.base_weights.shapes
        if "tok_embeddings.weight" in shapes:  # count the output head even if tied, as it is saved separately
            shapes = shapes | {"output.weight": shapes["tok_embeddings.weight"]}
        whole = self.dtype.itemsize * sum(shape.numel() for shape in shapes.values())
        return peft_bytes + whole + sum(tensor.nbytes for tensor in self.base_weights.carried.values())
