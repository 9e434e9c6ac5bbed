"""`finetune export`: a folder for other tools, written one tensor at a time on the CPU."""

import logging
from pathlib import Path
from typing import Literal

from finetune.build.base_model import LABEL
from finetune.console import console_logging
from finetune.errors import UserError, require
from finetune.evaluate.held_out import trained_prompts
from finetune.export.card import write_card
from finetune.export.gguf import GgufTarget, Quant
from finetune.export.push import Upload, require_same_export, stamp_of, write_label
from finetune.export.targets import HfTarget, MistralTarget, Options, PeftTarget, Target, update_json
from finetune.export.verify import Verification
from finetune.files import appearing_whole, is_free
from finetune.model.args import ModelError
from finetune.tasks.inputs import TRAINED_PROMPTS, write_hashes

logger = logging.getLogger(__name__)

TARGETS: dict[str, type[Target]] = {
    "hf": HfTarget,
    "peft": PeftTarget,
    "mistral": MistralTarget,
    "gguf": GgufTarget,
}


@console_logging(to_stderr=True)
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
    options = Options(dtype, shard_gb, quant, llama_cpp)
    for name, value in options._asdict().items():
        formats = [key for key in TARGETS if name in TARGETS[key].takes]
        is_default = value == Options._field_defaults[name]
        require(is_default or format in formats, f"--{name}", f"is for --format {' or '.join(formats)}")
    require(shard_gb is None or shard_gb > 0, "--shard_gb", "must be above 0")
    require(bool(push) or not public, "--public", "is for --push OWNER/NAME")
    upload = Upload(push, public) if push else None
    final = Path(out).expanduser().resolve()
    try:
        is_new = is_free(final)
        if not (is_new or upload):
            raise UserError(f"{out} already exists. Nothing is overwritten: name a new folder")
        target = TARGETS[format](path, base, options)
        stamp = stamp_of(target.saved, [format, dtype, shard_gb, base, quant])
        if upload and not is_new:
            require_same_export(final, stamp, verify)
            upload.prepare()
            return upload.send(final)
        verification = Verification(target) if verify else None
        if upload:
            upload.prepare()
        with appearing_whole(final) as folder:
            target.write(folder)
            write_card(folder, final.name, target)
            write_label(folder, target.saved, target.replies, stamp)
            # Written after the upload list, to stay private: a hash can confirm a guessed training prompt.
            write_hashes(folder / TRAINED_PROMPTS, {"prompts": trained_prompts(target.saved)})
    except ModelError as error:
        raise UserError(f"Cannot export as {format}: {error}. Choose another --format") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Nothing is left behind") from error
    logger.info(f"Wrote {out}")
    if verification:
        verification.run(final)
        update_json(final / LABEL, is_verified=True)
    if upload:
        upload.send(final)
    target.say_how_to_run(Path(out).expanduser())
