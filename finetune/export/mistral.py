"""`--format mistral`: a merged model for mistral-inference and vLLM."""

import logging
from pathlib import Path

from finetune.export.rounding import RoundedWeights
from finetune.inference.saved import SavedModel
from model.args import ModelError
from model.formats.native import OUR_KEY
from model.formats.native_writer import params_from_args, write_native_model
from model.formats.tensor_file import write_json

logger = logging.getLogger(__name__)


def export_mistral(folder: Path, saved: SavedModel, dtype_name: str) -> SavedModel:
    """`folder` already holds the tokenizer. Returns the model as it was written."""
    # The description comes first, so that a refusal comes before any download.
    args = (saved.whole or saved.base).args
    if args.is_fallback:
        raise ModelError("Mistral's params.json cannot describe a model that transformers runs")
    params = params_from_args(args)
    ours = params.pop(OUR_KEY)
    unsaid = sorted(ours.keys() - {"version", "family"})
    if unsaid:
        raise ModelError(f"Mistral's params.json cannot hold this model's `{'`, `'.join(unsaid)}`")
    if "yarn" in params:
        logger.warning("This model uses YaRN, which vLLM applies and mistral-inference ignores.")
    if (folder / "tokenizer.json").is_file():
        logger.warning("The tokenizer is not one of Mistral's, so mistral-chat cannot load it.")
        (folder / "tokenizer.model").unlink(missing_ok=True)  # it would pass for Mistral's v1

    weights = RoundedWeights(saved, dtype_name)
    write_json(folder / "params.json", params)
    write_native_model(folder / "consolidated.safetensors", weights.stored, weights.read, weights.dtype)
    return weights.exported()
