"""The top-level folder model/, under a name of ours, so that a user's own model.py keeps its name."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "model")]
