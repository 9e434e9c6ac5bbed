"""`finetune export`: a folder for other tools, written one tensor at a time on the CPU."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal

from finetune.args import require
from finetune.errors import UserError
from finetune.export.folder import appearing_whole, is_free
from finetune.export.hf import export_hf
from finetune.export.mistral import export_mistral
from finetune.export.peft import export_peft
from finetune.export.tokenizer import add_tokenizer_json
from finetune.inference.saved import open_saved
from finetune.inference.terminal import log_to_stderr
from model.args import ModelError

logger = logging.getLogger(__name__)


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
        if not is_free(final):
            raise UserError(f"{out} already exists. Nothing is overwritten: name a new folder")
        saved = open_saved(path, base)
        if saved.adapter and (base or format == "peft"):
            saved = replace(saved, whole=None)
        require(not (base and saved.whole), "--base", "has no use here: PATH is a whole model")
        if format != "peft" and not saved.whole:
            saved.check_base()
        with appearing_whole(final) as folder:
            tokenizer = saved.tokenizer()
            tokenizer.save(folder)
            if format == "peft":
                add_tokenizer_json(folder, tokenizer)
                export_peft(folder, saved, rename_base=bool(base))
            elif format == "mistral":
                export_mistral(folder, saved, dtype)
            else:
                export_hf(folder, saved, tokenizer, dtype, shard_bytes=(shard_gb or 5) * 1e9)
    except ModelError as error:
        raise UserError(f"Cannot export as {format}: {error}. Choose another --format") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Nothing is left behind") from error
    logger.info(f"Wrote {out}")
