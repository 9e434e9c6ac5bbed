"""The export formats that hold safetensors: `hf`, `mistral` and `peft`."""

import hashlib
import json
import logging
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from finetune.build.base_model import LABEL, LABEL_VERSION, as_user_errors
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.export.tokenizer import add_processor_files, prepare_for_llama_cpp
from finetune.export.weights import RoundedWeights
from finetune.files import read_json
from finetune.inference.saved import SavedModel
from finetune.model.args import ModelError
from finetune.model.formats.adapters import mend_for_every_peft, read_adapter
from finetune.model.formats.native import OUR_KEY
from finetune.model.formats.tensors import write_json
from finetune.model.formats.writer import (
    config_from_args,
    params_from_args,
    write_hf_model,
    write_native_model,
)

logger = logging.getLogger(__name__)

# --- An export's finetune.json: how to ask its model, and what shows that a later command means this export.


def stamp_of(saved: SavedModel, options: list[object]) -> str:
    """Changes with the weights or the options. It is a hash, so it gives no path away."""
    parts = list(options)
    folders = [saved.adapter] if saved.adapter else []
    if saved.whole and saved.whole.commit:
        parts.append(saved.whole.commit)
    elif saved.whole:
        folders.append(saved.whole.folder)
    for folder in folders:
        parts += [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())
        ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def write_label(folder: Path, saved: SavedModel, stamp: str) -> None:
    """It lists the files that are there by now, which are those that `--push` uploads."""
    data = saved.settings.data
    settings = {f"data.columns.{ours}": theirs for ours, theirs in data.columns.items()}
    settings |= {"data.system": data.system, "data.prompt_template": data.prompt_template}
    settings |= {f"preference.{key}": value for key, value in asdict(saved.settings.preference).items()}
    files = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]
    label = {"version": LABEL_VERSION, "settings": settings, "stamp": stamp, "files": files}
    if "adapter_config.json" in files:
        label["base"] = saved.base_fingerprint._asdict()
        settings["lora.train_tokens"] = saved.origin.settings.get("lora.train_tokens", [])
    if saved.needed_dtype:
        label["dtype"] = saved.needed_dtype
    write_json(folder / LABEL, label)


def mark_verified(out: Path) -> None:
    write_json(out / LABEL, read_json(out / LABEL) | {"is_verified": True})


def require_same_export(out: Path, stamp: str, verify: bool) -> None:
    """Before an existing folder is uploaded."""
    label = read_json(out / LABEL)
    if label.get("stamp") != stamp:
        raise UserError(f"{out} already exists, and is not this export. Name a new folder")
    if verify and not label.get("is_verified"):
        raise UserError(f"{out} has not passed --verify. Name a new folder, or leave that option out")


# --- `--format hf`: a merged model for transformers, and for the tools that read its folders.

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
        from finetune.model.fallback.files import write_model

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


# --- `--format mistral`: a merged model for mistral-inference and vLLM.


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


# --- `--format peft`: the adapter alone.


def _is_on_disk(base_name: str) -> bool:
    return Path(base_name).is_absolute() and any(Path(base_name).glob("*.safetensors"))


def export_peft(folder: Path, saved: SavedModel, rename_base: bool) -> None:
    if not saved.adapter:
        raise UserError("PATH is a whole model, which has no adapter to export. Use --format hf")
    config = read_json(saved.adapter / "adapter_config.json")
    if rename_base:
        with as_user_errors():
            read_adapter(saved.adapter, saved.base.open_weights())  # refuses a base that does not fit
    if rename_base or _is_on_disk(saved.base_name):  # PEFT will load whatever lies there
        saved.check_base()
        config["base_model_name_or_path"] = saved.base.name
    commit = saved.base.commit if rename_base else saved.base_commit
    config.pop("revision", None)
    if commit:
        config["revision"] = commit
    write_json(folder / "adapter_config.json", config)
    shutil.copyfile(saved.adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    with suppress(UserError):  # an adapter is exported without its base too
        mend_for_every_peft(folder, saved.base.args)  # earlier releases did not
