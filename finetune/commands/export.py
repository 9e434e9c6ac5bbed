"""`finetune export`: a folder for other tools, written one tensor at a time on the CPU."""

import logging
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from finetune.args import require
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.tokenize.vocabulary import read_json
from finetune.errors import UserError
from finetune.inference.peft_adapter import adapted_reader
from finetune.inference.saved import SavedModel, Weights, open_saved
from finetune.inference.terminal import log_to_stderr
from finetune.language.weights import write_native_model, write_stored
from model.args import ModelArgs, ModelError
from model.formats.hf import hf_name
from model.formats.hf_writer import config_from_args
from model.formats.native import OUR_KEY, params_from_args, stored_names
from model.formats.tensor_file import write_json

logger = logging.getLogger(__name__)

UNSTATED_LENGTH = 32768  # Mistral's params.json may give no context length, and llama.cpp needs one


def export(
    path: str,
    out: str,
    *,
    format: Literal["hf", "peft", "mistral"] = "hf",
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto",
    shard_gb: float | None = None,
    base: str = "",
) -> None:
    """Write a merged Hugging Face model (hf), an adapter (peft) or a merged Mistral-native model (mistral).

    PATH is a run folder, a checkpoint, a model folder or a Hub id. OUT is a new folder. See docs/export.md.
    """
    log_to_stderr()
    require(shard_gb is None or (format == "hf" and shard_gb > 0), "--shard_gb", "is a size above 0, for hf")
    require(dtype == "auto" or format != "peft", "--dtype", "applies to merged models, not to an adapter")
    final = Path(out).expanduser().resolve()
    try:
        if final.exists() and (not final.is_dir() or any(final.iterdir()) or final == Path.cwd()):
            raise UserError(f"{out} already exists. Nothing is overwritten: name a new folder")
        saved = open_saved(path, base)
        if saved.adapter and (base or format == "peft"):
            saved = replace(saved, whole=None)
        require(not (base and saved.whole), "--base", "has no use here: PATH is a whole model")
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{final.name}.partial-", dir=final.parent) as scratch:
            (folder := Path(scratch) / "export").mkdir()
            tokenizer = saved.tokenizer()
            tokenizer.save(folder)
            if format == "peft":
                _write_adapter(folder, saved, renamed=bool(base))
            else:
                _write_merged(folder, saved, tokenizer, format, dtype, (shard_gb or 5) * 1e9)
            folder.rename(final)  # it appears whole, and the rename fails if anything has appeared there
    except ModelError as error:
        raise UserError(f"Cannot export as {format}: {error}. Choose another --format") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Nothing is left behind") from error
    logger.info(f"Wrote {out}")


def _write_adapter(folder: Path, saved: SavedModel, renamed: bool) -> None:
    if not saved.adapter:
        raise UserError("PATH is a whole model, which has no adapter to export. Use --format hf")
    config = read_json(saved.adapter / "adapter_config.json")
    if renamed:
        base = saved.base
        adapted_reader(saved.adapter, base.open_weights())  # refuses a base that does not fit
        config["base_model_name_or_path"] = base.name
    write_json(folder / "adapter_config.json", config)
    shutil.copyfile(saved.adapter / "adapter_model.safetensors", folder / "adapter_model.safetensors")


def _write_merged(
    folder: Path, saved: SavedModel, tokenizer: Tokenizer, format: str, dtype_name: str, shard_bytes: float
) -> None:
    args = (saved.whole or saved.base).args
    # The description comes first, so that a refusal comes before any download.
    if format == "hf":
        description = config_from_args(replace(args, max_positions=args.max_positions or UNSTATED_LENGTH))
    else:
        description = _native_params(folder, args)
    weights = saved.tuned_weights()
    dtype = weights.stored.dtype if dtype_name == "auto" else getattr(torch, dtype_name)
    weights = Weights(weights.stored, partial(_read_rounded, weights, dtype))
    if format == "mistral":
        write_json(folder / "params.json", description)
        write_native_model(folder / "consolidated.safetensors", weights.stored, weights.read, dtype)
        return

    # Left unsaid, transformers would fill in each family's usual ids.
    named = read_json(folder / "tokenizer_config.json") or {"bos_token": "<s>"}  # Mistral's has no config
    ids: dict[str, Any] = {
        f"{key}_id": tokenizer.token_id(named[key]) if isinstance(named.get(key), str) else None
        for key in ("bos_token", "pad_token")
    }
    generation = ids | read_json(folder / "generation_config.json") | {"eos_token_id": tokenizer.stop_ids}
    write_json(folder / "generation_config.json", generation)
    ids |= {"eos_token_id": tokenizer.stop_ids[0], "torch_dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", description | ids)
    _write_shards(folder, weights, dtype, shard_bytes)


def _read_rounded(weights: Weights, dtype: torch.dtype, name: str) -> torch.Tensor:
    tensor = weights.read(name).to(dtype)
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise UserError(f"{name} is not finite in {dtype}. Try --dtype float32, or another checkpoint")
    return tensor


def _native_params(folder: Path, args: ModelArgs) -> dict[str, Any]:
    params = params_from_args(args)
    if unsaid := sorted(params.pop(OUR_KEY).keys() - {"version", "family"}):
        raise ModelError(f"Mistral's params.json cannot hold this model's `{'`, `'.join(unsaid)}`")
    if "yarn" in params:
        logger.warning("This model uses YaRN, which vLLM applies and mistral-inference ignores.")
    if (folder / "tokenizer.json").is_file():
        logger.warning("The tokenizer is not one of Mistral's, so mistral-chat cannot load it.")
    return params


def _write_shards(folder: Path, weights: Weights, dtype: torch.dtype, shard_bytes: float) -> None:
    args, rename = weights.stored.args, partial(hf_name, args=weights.stored.args)
    shards: list[dict[str, torch.Size]] = []
    room, total = -1.0, 0
    for name, shape in weights.stored.shapes.items():
        if (size := shape.numel() * dtype.itemsize) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = shape
        room, total = room - size, total + size
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        write_stored(folder / file, shapes, weights.read, args, dtype, rename)
        weight_map |= {rename(key): file for name in shapes for key in stored_names(name, args)}
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
