"""`finetune export`: a folder for other tools, written one tensor at a time on the CPU."""

import logging
from pathlib import Path
from typing import Literal

from finetune.args import require
from finetune.errors import UserError
from finetune.evaluate.held_out import trained_prompts
from finetune.export.card import write_card
from finetune.export.examples import answers_are_fixed, make_greedy
from finetune.export.gguf import GgufExport, LlamaCpp, Quant, quant_for
from finetune.export.push import Upload
from finetune.export.targets import (
    describe_hf,
    export_mistral,
    export_peft,
    mark_verified,
    require_same_export,
    stamp_of,
    write_hf_weights,
    write_label,
)
from finetune.export.tokenizer import add_processor_files, add_tokenizer_json, add_wording
from finetune.export.verify import Verification
from finetune.export.weights import RoundedWeights
from finetune.files import appearing_whole, is_free
from finetune.inference.output import log_to_stderr, say
from finetune.inference.saved import SavedModel, open_saved
from finetune.model.args import ModelError
from finetune.tasks.inputs import TRAINED_PROMPTS, write_hashes

logger = logging.getLogger(__name__)


def export(
    path: str,
    out: str,
    *,
    format: Literal["hf", "peft", "mistral", "gguf"] = "hf",
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto",
    shard_gb: float | None = None,
    base: str = "",
    quant: Quant = "auto",
    llama_cpp: str = "",
    verify: bool = False,
    push: str = "",
    public: bool = False,
) -> None:
    """Write a merged model (hf, mistral), an adapter (peft), or a file for llama.cpp and Ollama (gguf).

    PATH is a run folder, a checkpoint, a model folder or a Hub id. OUT is a new folder. See docs/export.md.

    Args:
        format: what to write
        dtype: of the merged weights; auto is the narrowest that keeps the training
        shard_gb: the largest hf shard
        base: the base model, if it has moved
        quant: for gguf; auto is f16, or f32 if the training needs it
        llama_cpp: for gguf, llama.cpp's source tree; or set LLAMA_CPP_DIR
        verify: compare the export, in the programs that will serve it, with the run
        push: upload it to OWNER/NAME on the Hub, as a private model
        public: publish the upload

    Example:
        finetune export runs/demo tuned
        finetune export runs/demo tuned --format gguf --quant q8_0 --llama_cpp llama.cpp --verify
    """
    log_to_stderr()
    require(shard_gb is None or (format == "hf" and shard_gb > 0), "--shard_gb", "is a size above 0, for hf")
    require(dtype == "auto" or format != "peft", "--dtype", "applies to merged models, not to an adapter")
    require(quant == "auto" or format == "gguf", "--quant", "is for --format gguf")
    require(not llama_cpp or format == "gguf", "--llama_cpp", "is for --format gguf")
    converter = LlamaCpp(llama_cpp, quant_for(quant, dtype)) if format == "gguf" else None
    require(bool(push) or not public, "--public", "is for --push OWNER/NAME")
    upload = Upload(push, public) if push else None
    final = Path(out).expanduser().resolve()
    try:
        is_new = is_free(final)
        if not (is_new or upload):
            raise UserError(f"{out} already exists. Nothing is overwritten: name a new folder")
        saved = _open(path, base, format)
        stamp = stamp_of(saved, [format, dtype, shard_gb, base, quant])
        if upload and not is_new:
            require_same_export(final, stamp, verify)
            upload.prepare()
            return upload.send(final)
        gguf = GgufExport(saved, converter) if converter else None
        verification = Verification(saved, format, final, gguf) if verify else None
        if upload:
            upload.prepare()
        with appearing_whole(final) as folder:
            saved = gguf.write(folder) if gguf else _write(folder, saved, format, dtype, shard_gb or 5)
            write_card(folder, final.name, saved, format, gguf.commands(Path(), final.name) if gguf else [])
            write_label(folder, saved, stamp)
            # The label does not list it, so it is never uploaded: a hash can confirm a guess at a prompt.
            write_hashes(folder / TRAINED_PROMPTS, {"prompts": trained_prompts(saved)})
    except ModelError as error:
        raise UserError(f"Cannot export as {format}: {error}. Choose another --format") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Nothing is left behind") from error
    logger.info(f"Wrote {out}")
    if verification:
        verification.run()
        mark_verified(final)
    if upload:
        upload.send(final)
    if gguf:
        logger.info("To run it (both keep the chat: type /clear between questions that stand alone):")
        say("\n".join(gguf.commands(Path(out).expanduser())))
    elif saved.needed_dtype:
        logger.info(f"Load it in its own dtype. vLLM needs --dtype {saved.needed_dtype}")


def _open(path: str, base: str, format: str) -> SavedModel:
    saved = open_saved(path, base)
    if saved.adapter and format == "peft":
        saved.whole = None
    saved.prefer_adapter()
    require(not (base and saved.whole), "--base", "has no use here: PATH is a whole model")
    if format != "peft" and not saved.whole:
        saved.check_base()
    return saved


def _write(folder: Path, saved: SavedModel, format: str, dtype: str, shard_gb: float) -> SavedModel:
    """Returns the model as it was written."""
    tokenizer = saved.tokenizer()
    tokenizer.save(folder)
    if format != "mistral":
        add_tokenizer_json(folder, tokenizer)
    add_wording(folder, saved.settings.data.wording)
    if answers_are_fixed(saved, tokenizer):
        make_greedy(folder)
    if format == "peft":
        export_peft(folder, saved, rename_base=saved.is_base_given)
        add_processor_files(folder, saved)
        return saved
    if format == "mistral":
        return export_mistral(folder, saved, dtype)
    describe_hf(folder, saved, tokenizer)
    weights = RoundedWeights(saved, dtype)
    write_hf_weights(folder, weights, shard_gb * 1e9)
    return weights.exported()
