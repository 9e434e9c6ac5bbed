"""`--format hf`, for a model that transformers runs."""

from pathlib import Path

from torch import Tensor

from finetune.export.rounding import RoundedWeights
from finetune.inference.saved import SavedModel
from model.fallback.writer import write_model


def export_fallback(folder: Path, saved: SavedModel, dtype_name: str, shard_bytes: float) -> None:
    weights = saved.tuned_weights()
    rounded = RoundedWeights(weights, dtype_name)

    def read(name: str) -> Tensor:
        """Unrounded, since the writer keeps some tensors in fp32."""
        tensor = weights.read(name)
        if tensor.is_floating_point() and tensor.numel():
            rounded.checked(name, tensor)
        return tensor

    write_model(folder, weights.stored, read, rounded.dtype, shard_bytes)
