"""A folder as a source: which of its files are data."""

from pathlib import Path

from finetune.data.read.records import suffix_of
from finetune.errors import UserError

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


def list_folder(folder: Path, setting: str) -> tuple[list[Path], list[Path]]:
    """The data files, and the others."""
    suffixes = ROW_SUFFIXES if setting == "instruct_data" else ROW_SUFFIXES + TEXT_SUFFIXES
    files = []
    left_out = []
    for file in walk_folder(folder, set()):
        if suffix_of(file) in suffixes and file.stem.lower() not in NOT_DATA:
            files.append(file)
        else:
            left_out.append(file)
    if not files:
        raise UserError(f"`data.{setting}`: the folder {folder} has no file ending in {', '.join(suffixes)}.")
    return files, left_out


def walk_folder(folder: Path, seen: set[Path]) -> list[Path]:
    """Every file that is not hidden, by name. `seen` stops a loop of links."""
    seen.add(folder.resolve())
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry)
        elif entry.resolve() not in seen:
            files += walk_folder(entry, seen)
    return files
