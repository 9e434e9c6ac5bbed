"""A folder as a source: which of its files are data."""

import re
from pathlib import Path

from finetune.data.read.records import suffix_of
from finetune.data.read.splits import CARD, one_split
from finetune.errors import UserError

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
# Read only where there is none of the above, which are often exported from these and kept beside them.
SOURCE_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".arrow", ".feather")
NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"}


def list_folder(folder: Path, setting: str) -> tuple[list[Path], list[Path]]:
    """The data files, and the others."""
    found = walk_folder(folder, set())
    files = data_files_among(found, setting)
    if not files:
        suffixes = ", ".join(_usual_suffixes(setting) + SOURCE_SUFFIXES)
        raise UserError(f"`data.{setting}`: the folder {folder} has no file ending in {suffixes}.")
    if any(file.suffix == ".arrow" for file in found):
        from finetune.data.read.saved_dataset import with_saved_datasets

        files, found = with_saved_datasets(files, found)
    chosen = set(files)
    return files, [file for file in found if file not in chosen]


def one_split_of(folder: Path, files: list[Path], name: str) -> list[Path]:
    names = [file.relative_to(folder).as_posix() for file in files]
    are_documents = all(suffix_of(file) in TEXT_SUFFIXES for file in files)
    if are_documents and not any(re.search(r"(?<![a-z])train(?![a-z])", each.lower()) for each in names):
        return files  # `testing.md` is a subject
    chosen = set(one_split(names, folder / CARD, name, is_glob=False))
    return [file for file, each in zip(files, names, strict=True) if each in chosen]


def _usual_suffixes(setting: str) -> tuple[str, ...]:
    return ROW_SUFFIXES if setting == "instruct_data" else ROW_SUFFIXES + TEXT_SUFFIXES


def data_files_among(files: list[Path], setting: str) -> list[Path]:
    # Excel keeps a `~$` file beside an open workbook.
    files = [file for file in files if file.stem.lower() not in NOT_DATA and not file.name.startswith("~$")]
    saved = {file.parent for file in files if file.suffix == ".arrow"}
    files = [file for file in files if file.name != "state.json" or file.parent not in saved]
    usual = [file for file in files if suffix_of(file) in _usual_suffixes(setting)]
    return usual or [file for file in files if suffix_of(file) in SOURCE_SUFFIXES]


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
