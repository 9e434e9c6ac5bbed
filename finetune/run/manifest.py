"""A checkpoint's folder on disk: its name, its checksums, and how it is made to appear whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

STATE_VERSION = 1
MANIFEST = "state/manifest.json"


@dataclass
class Manifest:
    run_id: str
    files: dict[str, str]  # path in the folder: SHA-256

    def encode(self) -> bytes:
        return json.dumps({"version": STATE_VERSION, **asdict(self)}, indent=2, sort_keys=True).encode()

    def holds(self, folder: Path, name: str) -> bool:
        return (folder / name).is_file() and checksum(folder / name) == self.files[name]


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
