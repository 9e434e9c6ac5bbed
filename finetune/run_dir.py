"""A run's folder: whether it is free, and the record of what the run was given."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from finetune.args import TrainArgs
from finetune.errors import SettingError

RUN_VERSION = 1
RUN_FILES = ("args.yaml", "run.json", "metrics.train.jsonl", "metrics.eval.jsonl", "checkpoints/checkpoint_*")


def require_free_run_dir(args: TrainArgs) -> None:
    if not args.run_dir:
        raise SettingError("run_dir", "is missing. Name a folder for the run's checkpoints and metrics")
    folder = Path(args.run_dir).expanduser()
    if folder.exists() and not folder.is_dir():
        raise SettingError("run_dir", f"is {folder}, which is a file. Name a folder")
    for pattern in RUN_FILES:
        if found := next(folder.glob(pattern), None):
            raise SettingError("run_dir", f"already holds a run ({found}). Choose another folder")


def record_run(args: TrainArgs, hidden_inputs: dict[str, Any]) -> None:
    folder = Path(args.run_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "args.yaml").open("x", encoding="utf-8") as file:  # of two racing runs, one fails here
        yaml.safe_dump(asdict(args), file, sort_keys=False, allow_unicode=True)
    (folder / "run.json").write_text(json.dumps({"version": RUN_VERSION, **hidden_inputs}, indent=2) + "\n")
