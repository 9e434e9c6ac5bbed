"""Makes the top-level model/ importable as `finetune.model`, so it cannot clash with a user's model.py."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "model")]
