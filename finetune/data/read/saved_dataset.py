"""The folders that `save_to_disk` of Hugging Face's `datasets` writes."""

import json
from pathlib import Path

from finetune.errors import UserError, in_brief

DESCRIPTIONS = ("state.json", "dataset_info.json", "dataset_dict.json")


def with_saved_datasets(files: list[Path], found: list[Path]) -> tuple[list[Path], list[Path]]:
    """`files` with each saved data set's shards, and not the caches of `map` beside them; and the rest."""
    states = [file for file in found if file.name == "state.json" and any(file.parent.glob("*.arrow"))]
    saved = [state.parent for state in states]
    others = [file for file in files if file.parent not in saved]
    shards = [shard for state in states for shard in _shards(state)]
    return others + shards, [file for file in found if file.name not in DESCRIPTIONS]


def _shards(state: Path) -> list[Path]:
    try:
        listed = json.loads(state.read_bytes())["_data_files"]
        return [state.parent / Path(entry["filename"]).name for entry in listed]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{state} is damaged ({in_brief(error)}). Save the data set again.") from error
