"""Which checkpoint is the best. It is never pruned, and is what the run's folder means.

The search lives in the run's record, so each checkpoint carries it. `best.json` is only a copy.
"""

import json
from pathlib import Path

from finetune.run.manifest import write_atomically
from finetune.run.record import Record

KEY = "early_stopping"  # in the record's `extra`
MARKER = "best.json"
IS_OUTDATED = "is_outdated"  # in the search: the run trained on, with no score to compare with the best


def best_step(record: Record) -> int | None:
    return record.extra.get(KEY, {}).get("step")


def chosen_step(record: Record) -> int | None:
    """The one that the run's folder means. None for the newest."""
    return None if record.extra.get(KEY, {}).get(IS_OUTDATED) else best_step(record)


def marker_of(record: Record) -> bytes | None:
    step = chosen_step(record)
    return json.dumps({"version": 1, "step": step}).encode() if step else None


def mark_best(checkpoints: Path, record: Record) -> None:
    marker = marker_of(record)
    if marker:
        write_atomically(checkpoints / MARKER, marker)
    else:
        (checkpoints / MARKER).unlink(missing_ok=True)
