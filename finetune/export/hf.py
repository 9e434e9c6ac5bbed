"""`--format hf`: a merged model for transformers, and for the tools that read its folders."""

import json
from dataclasses import replace
from pathlib import Path

from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.export.rounding import RoundedWeights
from finetune.export.tokenizer import add_processor_files, prepare_for_llama_cpp
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.hf_writer import config_from_args, write_hf_model
from model.formats.tensor_file import write_json

UNSTATED_LENGTH = 32768  # Mistral's params.json may give no context length, and llama.cpp needs one


def describe_hf(folder: Path, saved: SavedModel, tokenizer: Tokenizer) -> None:
    """Writes all but the weights, so that a refusal comes before any download. `folder` has the tokenizer."""
    args = (saved.whole or saved.base).args
    add_processor_files(folder, saved)
    prepare_for_llama_cpp(folder, saved, tokenizer)
    generation = read_json(folder / "generation_config.json") | {"eos_token_id": tokenizer.stop_ids}
    if args.is_fallback:  # it keeps its own token ids, since some models count positions from the padding's
        write_json(folder / "generation_config.json", generation)
        write_json(folder / "config.json", json.loads(args.config_json))
        return
    config = config_from_args(replace(args, max_positions=args.max_positions or UNSTATED_LENGTH))
    ids = _bos_and_pad_ids(folder, tokenizer)
    write_json(folder / "generation_config.json", ids | generation)
    ids["eos_token_id"] = tokenizer.stop_ids[0]
    config |= ids
    if args.wrapper:
        # Gemma 4's wrapper needs some padding id, to put in the place of image tokens.
        needs_padding = args.family.startswith("gemma4") and ids["pad_token_id"] is None
        config["text_config"] |= ids | ({"pad_token_id": 0} if needs_padding else {})
    write_json(folder / "config.json", config)


def write_hf_weights(folder: Path, weights: RoundedWeights, shard_bytes: float) -> None:
    if weights.stored.args.is_fallback:
        from model.fallback.writer import write_model

        # Unrounded, since the writer keeps some tensors in fp32.
        return write_model(folder, weights.stored, weights.read_unrounded, weights.dtype, shard_bytes)
    dtype = {"torch_dtype": str(weights.dtype).removeprefix("torch.")}
    write_json(folder / "config.json", read_json(folder / "config.json") | dtype)
    write_hf_model(folder, weights.stored, weights.read, weights.dtype, shard_bytes)


def _bos_and_pad_ids(folder: Path, tokenizer: Tokenizer) -> dict[str, int | None]:
    """Left unsaid, transformers would fill in each family's usual ids."""
    named = read_json(folder / "tokenizer_config.json")
    return {
        f"{key}_id": tokenizer.token_id(named[key]) if isinstance(named.get(key), str) else None
        for key in ("bos_token", "pad_token")
    }
