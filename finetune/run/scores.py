"""The latest result of `finetune eval` on a run, kept in its folder for the report and the model card."""

import json
import logging
from pathlib import Path
from typing import Any

from finetune.drafts import whole_text_file
from finetune.errors import UserError
from finetune.run.manifest import MANIFEST, checksum
from finetune.run.read_back import MALFORMED, MAX_JSON_BYTES, Damaged, read_manifest

logger = logging.getLogger(__name__)

SCORES_FILE = "latest_scores.json"
SCORES_VERSION = 1
MAX_MISTAKES = 200
MAX_TEXT_CHARS = 2_000


class StaleScores(UserError):
    """There are scores, but they must not be shown. The message says why."""


def ties_of(checkpoint: Path, run_id: str | None, files: list[Path]) -> dict[str, Any] | None:
    """What the scores hold for. The manifest stands for the weights, since it has their checksums.

    None if the checkpoint was pruned, or replaced by another run's, since the model was loaded.
    """
    try:
        if read_manifest(checkpoint).run_id != run_id:
            return None
        return {
            "checkpoint": checkpoint.name,
            "manifest": checksum(checkpoint / MANIFEST),
            "files": {str(file): checksum(file) for file in files},
        }
    except (OSError, Damaged):
        return None


def write_scores(run_dir: Path, result: dict[str, Any], ties: dict[str, Any]) -> None:
    """In place of `replies`, it holds the tuned model's first `mistakes`."""
    mistakes: list[dict[str, str]] = []
    for row in result["replies"]:
        if row["tuned"]["mistake"] and len(mistakes) < MAX_MISTAKES:
            texts = row | row["tuned"]
            keys = ("source", "line", "prompt", "expected", "answer", "mistake")
            mistakes.append({key: _shortened(str(texts[key])) for key in keys})
    stored = {key: value for key, value in result.items() if key != "replies"}
    stored |= {"version": SCORES_VERSION, "ties": ties, "mistakes": mistakes}
    stored["wrong"] = sum(bool(row["tuned"]["mistake"]) for row in result["replies"])
    try:
        with whole_text_file(run_dir / SCORES_FILE, may_replace=True) as file:
            json.dump(stored, file, indent=1)
    except OSError as error:
        logger.info(f"The report will lack these scores: {run_dir} cannot be written ({error.strerror})")


def _shortened(text: str) -> str:
    return f"{text[:MAX_TEXT_CHARS]} ..." if len(text) > MAX_TEXT_CHARS else text


def read_scores(run_dir: Path, checkpoint: Path) -> dict[str, Any] | None:
    """None if the run was never scored. Raises StaleScores unless they hold for `checkpoint` today."""
    path = run_dir / SCORES_FILE
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_JSON_BYTES))
        problem = _why_stale(stored, checkpoint)
    except (OSError, *MALFORMED):
        problem = "cannot be read"
    if problem:
        raise StaleScores(f"The stored scores {problem}")
    return stored


def _why_stale(stored: dict[str, Any], checkpoint: Path) -> str:
    if stored["version"] != SCORES_VERSION:
        return "are from a newer release"
    ties = stored["ties"]
    if ties["checkpoint"] != checkpoint.name:
        return f"are of {ties['checkpoint']}, not of {checkpoint.name}"
    if ties["manifest"] != checksum(checkpoint / MANIFEST):
        return f"are of an earlier {checkpoint.name}"
    for name, digest in ties["files"].items():
        if Path(name).is_file() and checksum(Path(name)) != digest:  # a file that has gone changes no score
            return f"are of {Path(name).name} before it was changed"
    return ""
