"""A checkpoint's folder on disk: its name, its checksums, and whether it is whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from finetune.errors import UserError

STATE_VERSION = 1
MANIFEST = "state/manifest.json"
MAX_JSON_BYTES = 64 * 2**20


class Damaged(UserError):
    """A checkpoint is not as it was written, so an earlier one may be tried."""


@dataclass
class Manifest:
    run_id: str
    files: dict[str, str]  # path in the folder: SHA-256

    def encode(self) -> bytes:
        return json.dumps({"version": STATE_VERSION, **asdict(self)}, indent=2, sort_keys=True).encode()

    @staticmethod
    def decode(content: bytes, place: object) -> "Manifest":
        try:
            fields = json.loads(content)
            if fields["version"] <= STATE_VERSION:
                files = dict(fields["files"])
                # These names are joined to a folder and downloaded to, so none may lead out of it.
                if any({"", ".."} & set(name.split("/")) or "\0" in name for name in files):
                    raise ValueError
                return Manifest(fields["run_id"], files)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged(f"{place} is damaged: {MANIFEST} is not valid") from error
        raise UserError(
            f"{place} has state version {fields['version']}, and this release reads up to "
            f"{STATE_VERSION}. Upgrade lean-finetune"
        )

    @staticmethod
    def read(folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            raise Damaged(f"{folder} is damaged: it has no {MANIFEST}")
        with (folder / MANIFEST).open("rb") as file:
            return Manifest.decode(file.read(MAX_JSON_BYTES), folder)

    def holds(self, folder: Path, name: str) -> bool:
        return (folder / name).is_file() and checksum(folder / name) == self.files[name]


def verify(folder: Path) -> Manifest:
    manifest = Manifest.read(folder)
    for name in manifest.files:
        if not manifest.holds(folder, name):
            raise Damaged(f"{folder} is damaged: {name} is missing or does not match its checksum")
    return manifest


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checkpoint_name(step: int) -> str:
    return f"checkpoint_{step:06d}"


def steps_in(names: Iterable[str]) -> list[int]:
    """Oldest first. A folder that the user has renamed is not ours to resume from or to prune."""
    matches = (re.fullmatch(r"checkpoint_(\d{6}|[1-9]\d{6,})", name, re.ASCII) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def steps_on_disk(checkpoints: Path) -> list[int]:
    return steps_in(path.name for path in checkpoints.glob("checkpoint_*"))


def unfinished(folder: Path) -> Path:
    """Where a checkpoint lies while it is written or removed. The next start clears these away."""
    return folder.with_name(f".{folder.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    draft = unfinished(path)
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def publish(final: Path, manifest: Manifest) -> None:
    """Gives an unfinished folder, whose files are synced, its name."""
    partial = unfinished(final)
    write_atomically(partial / MANIFEST, manifest.encode())
    for folder, _, _ in os.walk(partial):
        sync(Path(folder))
    partial.rename(final)
    sync(final.parent)
