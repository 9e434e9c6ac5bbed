"""`--format hf`, for a model that transformers runs."""

from pathlib import Path

from finetune.export.rounding import RoundedWeights
from finetune.inference.saved import SavedModel
from model.fallback.writer import write_model


def export_fallback(folder: Path, saved: SavedModel, dtype_name: str, shard_bytes: float) -> None:
    weights = RoundedWeights(saved, dtype_name)
    # Unrounded, since the writer keeps some tensors in fp32.
    write_model(folder, weights.stored, weights.read_unrounded, weights.dtype, shard_bytes)
    weights.warn_of_loss()
