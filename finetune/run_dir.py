"""Reads a run's metrics, as for a plot in a notebook."""

import json
from pathlib import Path
from typing import Any


def read_metrics(run_dir: str | Path, kind: str) -> list[dict[str, Any]]:
    """The rows of `kind`, "train", "eval" or "answers". A last line that a kill cut short is left out."""
    path = Path(run_dir, f"metrics.{kind}.jsonl")
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows
