"""Which format is read of a model that has both Mistral's params.json and Hugging Face's config.json."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from finetune.build.fingerprint import base_digest, tensor_sums
from finetune.errors import UserError
from model.formats.reader import WeightReader, is_native


def is_native_on_hub(repo_id: str, commit: str, folder: Path) -> bool:
    """By what the repository holds. Its `folder` in the cache has only what some tool has asked for."""
    if (folder / "model.safetensors.index.json").is_file() or (folder / "model.safetensors").is_file():
        return False
    from huggingface_hub import file_exists

    try:
        return not file_exists(repo_id, "model.safetensors", revision=commit)
    except Exception:  # offline, where only what the cache holds can be read
        return is_native(folder)


def stored_format(
    fingerprint: str, folder: Path, usual: bool, open_as: Callable[[bool], WeightReader]
) -> bool:
    """Whether Mistral's format gives a run's `fingerprint`. If neither does, the `usual` answer."""

    def needs_download(native: bool) -> bool:
        return not any(folder.glob("consolidated*.safetensors" if native else "model*.safetensors"))

    for native in sorted((usual, not usual), key=needs_download):
        with suppress(UserError):
            base = open_as(native)
            if base_digest(base.args, tensor_sums(base, base.shapes)) == fingerprint:
                return native
    return usual
