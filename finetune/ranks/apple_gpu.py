"""Whether a run may train on a Mac's GPU. finetune/tasks/apple_check.py then decides."""

import torch

from finetune.args import TrainArgs
from finetune.model.args import ModelArgs
from finetune.ranks.group import get_world_size
from finetune.ranks.hardware import cards_are_hidden

DEVICE = torch.device("mps", 0)


def is_present() -> bool:
    return torch.backends.mps.is_available() and not cards_are_hidden()


def why_unused(args: TrainArgs, model: ModelArgs) -> str:
    """What the run has that this GPU cannot do, or nothing."""
    needs = {
        "several ranks": get_world_size() > 1,
        "a model that transformers runs": model.is_fallback,
        f"`base_dtype: {args.base_dtype}`": args.base_dtype in ("float8", "nf4"),
        "`checkpoint: offload`": args.checkpoint == "offload",
        "`compile: true`": args.compile is True,
    }
    return next((need for need, applies in needs.items() if applies), "")
