"""A diffusers pipeline on disk or on the Hub. Its parts are fetched and loaded only when needed."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from finetune.build.base_model import as_user_errors, download
from finetune.diffusion.families import FAMILIES
from finetune.errors import SettingError, UserError, import_extra
from finetune.model.formats.reader import read_config
from finetune.ranks.group import (
    fail_on_all_ranks,
    from_all_ranks,
    get_rank,
    get_world_size,
    require_same_inputs,
)
from finetune.run.record import checksum

TEXT_PARTS = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def shared_among_ranks(work: Callable[[Path], Any], paths: Sequence[Path]) -> list[Any]:
    """Maps `work` over `paths`. Every rank does a share, on a few threads, and gets all the results."""
    require_same_inputs(digest_of([path.name for path in paths]))
    ranks = get_world_size()
    with fail_on_all_ranks(), ThreadPoolExecutor(4) as threads:
        own = list(threads.map(work, paths[get_rank() :: ranks]))
    parts = from_all_ranks(own)
    return [parts[index % ranks][index // ranks] for index in range(len(paths))]


def require_extra(module: str) -> Any:
    return import_extra(module, "diffusion", "A diffusion model")


class Pipeline:
    def __init__(self, model_id_or_path: str, commit: str | None = None) -> None:
        for module in ("av", "PIL", "transformers", "accelerate"):
            require_extra(module)
        self.folder = Path(model_id_or_path).expanduser().resolve()
        self.name = str(self.folder)
        self.commit: str | None = None
        if not self.folder.is_dir() and not Path(model_id_or_path).is_absolute():
            self.folder = download(model_id_or_path, commit, ["model_index.json", "*/*.json"])
            self.name = model_id_or_path
            self.commit = self.folder.name
        with as_user_errors():
            index = read_config(self.folder / "model_index.json")
        kind = str(index.get("_class_name"))
        if kind not in FAMILIES:
            raise SettingError("model_id_or_path", f"is a {kind}. These can be tuned: {', '.join(FAMILIES)}")
        slots = {part: entry for part, entry in index.items() if isinstance(entry, list)}
        self.parts = {part: entry[-1] for part, entry in slots.items() if any(entry)}
        for part in self.parts:
            is_known = part in ("transformer", "vae", "scheduler", *TEXT_PARTS)
            if not is_known or slots[part][0] not in ("diffusers", "transformers"):
                raise SettingError("model_id_or_path", f"has {slots[part]} as its `{part}`: not supported")
        self.kind = getattr(require_extra("diffusers"), kind)
        empty = {part: self.without_weights(part) for part in ("transformer", "vae", "scheduler")}
        self.family = FAMILIES[kind](self.kind(**dict.fromkeys(slots) | empty))

    def without_weights(self, part: str) -> Any:
        """Builds `part` with its parameters on the meta device. Buffers, such as RoPE tables, are real."""
        try:
            kind = getattr(require_extra("diffusers"), self.parts[part])
            with require_extra("accelerate").init_empty_weights(include_buffers=False):
                return kind.from_config(kind.load_config(self.folder / part))
        except (OSError, LookupError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"Cannot build the {part} of {self.name}: {error!r}") from error

    @property
    def text_parts(self) -> list[str]:
        return [part for part in TEXT_PARTS if part in self.parts]

    def fetch(self) -> None:
        if self.commit:
            suffixes = ("safetensors", "txt", "model")
            download(self.name, self.commit, [f"{part}/*.{end}" for part in self.parts for end in suffixes])

    @cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each part's files, which must have been fetched. Call it on every rank."""
        files = {part: sorted(filter(Path.is_file, self.folder.glob(f"{part}/[!.]*"))) for part in self.parts}
        return {part: digest_of(shared_among_ranks(checksum, paths)) for part, paths in files.items()}

    @property
    def fingerprint(self) -> str:
        """One hash of the files of all the parts. Call it on every rank."""
        return digest_of(sorted(self.digests.items()))

    def load(self, dtype: torch.dtype, **given: Any) -> Any:
        """The pipeline, with the parts that are `given` in place of its own. None leaves one out."""
        try:
            return self.kind.from_pretrained(self.folder, dtype=dtype, use_safetensors=True, **given)
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(f"Cannot load {self.name}: {error} Only safetensors weights are read") from error
