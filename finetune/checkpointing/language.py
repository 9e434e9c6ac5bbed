"""What saving and resuming need to know about a language model's task."""

import hashlib
import json
import logging
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.checkpointing.adapter_file import read_adapter_file
from finetune.data.order import ORDER_VERSION, Packer, Position
from finetune.distributed import from_all_ranks, get_rank, get_world_size, together
from finetune.language import LanguageTask
from model.native_format import params_from_args

logger = logging.getLogger(__name__)


def hub_commit(task: LanguageTask) -> str | None:
    return task.inputs.model_source.commit


def fingerprints(task: LanguageTask) -> dict[str, str]:
    """By content, under the names that an error shows. The ranks share the reading of the weights."""
    base, sums = task.base_weights, {}
    with together():
        for name in sorted(base.shapes)[get_rank() :: get_world_size()]:
            sums[name] = zlib.crc32(base.read(name).contiguous().view(torch.uint8).numpy().data)
    sums = {name: value for part in from_all_ranks(sums) for name, value in part.items()}
    described = json.dumps([params_from_args(base.args), sums], sort_keys=True)
    return {
        "base weights": hashlib.sha256(described.encode()).hexdigest(),
        "training data (its rows, weights or tokens)": task.inputs.datasets.fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }


def seek(task: LanguageTask, steps_done: int, saved: dict[str, Any] | None, same_data: bool) -> Position:
    """Where to go on from. With `epochs`, it also counts the steps that are left into `task.plan`."""
    args, sources = task.args, task.inputs.datasets.train
    position = Position(saved["epoch"]) if saved else Position()
    if saved and same_data:
        # A lower `epochs` cuts the epoch's order short.
        length = len(Packer(sources, args.seq_len, args.seed, args.epochs, position)._order)
        waiting = tuple(sample for sample in saved["waiting"] if sample < length)
        position = Position(saved["epoch"], min(saved["drawn"], length), waiting)
    elif saved:
        logger.warning(f"The place in the old data means nothing now, so epoch {position.epoch + 1} restarts")
    if args.epochs and steps_done:
        packs = sum(1 for _ in Packer(sources, args.seq_len, args.seed, args.epochs, position))
        task.plan.total_steps = steps_done + math.ceil(packs / task.plan.packs_per_step)
    return position


def weights_bytes(task: LanguageTask) -> int:
    """About what `write_weights` writes."""
    trained = sum(param.numel() for param in task.model.parameters() if param.requires_grad)
    size = 4 * trained if task.args.lora.enable else 0
    if task.args.saves_adapter_only:
        return size + task.base_weights.dtype.itemsize * trained
    shapes = task.base_weights.shapes | {"output.weight": task.base_weights.shapes["tok_embeddings.weight"]}
    return size + task.dtype.itemsize * sum(shape.numel() for shape in shapes.values())


def read_adapter(task: LanguageTask, path: Path) -> dict[str, Tensor]:
    shapes = {name: param.shape for name, param in task.model.named_parameters() if param.requires_grad}
    return read_adapter_file(
        path, shapes, task.base_weights.args, task.args.lora.scaling, task.inputs.trained_token_ids
    )
