"""An export's finetune.json: how to ask its model, and what shows that a later command means this export."""

import hashlib
from dataclasses import asdict
from pathlib import Path

from finetune.build.hub import LABEL, LABEL_VERSION
from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.tensor_file import write_json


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
