"""`--format hf`, for a model that transformers runs."""

from pathlib import Path

from torch import Tensor

from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.tokenize.vocabulary import read_json
from finetune.export.rounding import RoundedWeights
from finetune.inference.saved import SavedModel
from model.fallback.writer import write_model
from model.formats.tensor_file import write_json


def export_fallback(
    folder: Path, saved: SavedModel, tokenizer: Tokenizer, dtype_name: str, shard_bytes: float
) -> None:
    """config.json keeps its own token ids, since some models count positions from the padding's."""
    generation = read_json(folder / "generation_config.json") | {"eos_token_id": tokenizer.stop_ids}
    write_json(folder / "generation_config.json", generation)
    weights = saved.tuned_weights()
    rounded = RoundedWeights(weights, dtype_name)

    def read(name: str) -> Tensor:
        """Unrounded, since the writer keeps some tensors in fp32."""
        tensor = weights.read(name)
        if tensor.is_floating_point() and tensor.numel():
            rounded.checked(name, tensor)
        return tensor

    write_model(folder, weights.stored, read, rounded.dtype, shard_bytes)
