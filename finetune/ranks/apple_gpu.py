"""Moved to hardware.py."""

from finetune.args import TrainArgs
from finetune.model.args import ModelArgs
from finetune.ranks import hardware
from finetune.ranks.group import get_world_size

DEVICE = hardware.APPLE_GPU


def is_present() -> bool:
    return hardware.has_apple_gpu()


def why_unused(args: TrainArgs, model: ModelArgs) -> str:
    return hardware.unsupported_on_apple_gpu(args, model, get_world_size())
