"""Picks the backend for a model: our own transformer, or transformers, which is imported only if needed."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.adapters import check_base_dtype, targets_in
from finetune.build.base_model import ModelSource, as_user_errors
from finetune.engine.base import Engine
from finetune.engine.training import TrainingEngine
from finetune.errors import require
from finetune.model.args import ModelArgs
from finetune.model.formats.native import params_from_args, write_native_model
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import write_json
from finetune.ranks.group import get_device
from finetune.ranks.memory import tune_allocator
from finetune.ranks.mesh import Parallel, require_model_splits
from finetune.wrapped_model import new_model

CANNOT = "is not possible for a model that transformers runs"


def check_settings(args: TrainArgs, shape: ModelArgs) -> None:
    """Refuses the settings that this model or its backend cannot honour. It reads no weights."""
    with as_user_errors():
        model = new_model(shape, torch.float32)
    if shape.is_fallback:
        _check_for_transformers(args, model.model)
    if args.lora.enable or not shape.is_fallback:
        targets_in(model, args.lora)
    check_base_dtype(args.base_dtype, shape)
    if args.parallel.tp_degree > 1 or args.parallel.cp_degree > 1:
        require_model_splits(args.parallel, shape, args.base_dtype)


def _check_for_transformers(args: TrainArgs, model: Any) -> None:
    unsupported = {
        "base_dtype": (args.base_dtype, "Remove it"),
        "lora.train_tokens": (args.lora.train_tokens, "Remove it, or set `lora.enable: false`"),
        "checkpoint": (args.checkpoint == "offload", "Use true in place of `offload`"),
        "compile": (args.compile is True, "Set it to `auto`"),
        "cuda_graphs": (args.cuda_graphs is True, "Set it to `auto`"),
        "parallel.tp_degree": (args.parallel.tp_degree > 1, "Use `parallel.dp_shards`"),
        "parallel.cp_degree": (args.parallel.cp_degree > 1, "Use `parallel.dp_shards`"),
    }
    for key, (is_set, fix) in unsupported.items():
        require(not is_set, key, f"{CANNOT}. {fix}")
    is_possible = args.checkpoint is not True or model.supports_gradient_checkpointing
    require(is_possible, "checkpoint", f"is not possible for {type(model).__name__}. Use `auto`")


def check_positions(shape: ModelArgs, longest: int) -> None:
    """Refuses a sample that is longer than the model's table of positions. Our own families have none."""
    if not shape.is_fallback:
        return
    from finetune.model.fallback.network import position_limit

    limit = position_limit(shape)
    require(
        not limit or longest - 1 <= limit,  # a sample's last token is only a target
        "seq_len",
        f"lets in a sample of {longest} tokens, but this model has only {limit} positions. "
        f"Set it to {limit}; `batch_size` can keep the step as large",
    )


def load_for_training(
    args: TrainArgs,
    source: ModelSource,
    base: WeightReader,
    token_ids: list[int],
    parallel: Parallel,
    dtype: torch.dtype,
) -> Engine:
    """Call it on every rank. `base` reads `source`, and `token_ids` are those of `lora.train_tokens`."""
    tune_allocator(get_device())
    if not source.args.is_fallback:
        return TrainingEngine(args, source, token_ids, parallel, dtype)
    from finetune.engine import fallback

    return fallback.load_for_training(args, base, parallel, dtype)


def write_model(folder: Path, base: WeightReader, read: Callable[[str], Tensor], dtype: torch.dtype) -> None:
    """Writes a whole model: in Mistral's format for our own backend, or else in Hugging Face's."""
    if base.args.is_fallback:
        from finetune.model.fallback import files

        files.write_model(folder, base, read, dtype)
    else:
        write_native_model(folder / "consolidated.safetensors", base, read, dtype)
        write_json(folder / "params.json", params_from_args(base.args))


def peft_fields(names: Iterable[str], base: WeightReader) -> dict[str, Any]:
    """What the backend adds to the config of an adapter with these tensors."""
    if not base.args.is_fallback:
        return {}
    from finetune.model.fallback.files import peft_targets

    return peft_targets(names, base)
