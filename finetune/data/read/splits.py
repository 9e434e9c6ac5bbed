"""Which files of a data set, on the Hub or in a folder, form a split, by its card or else by their names."""

import os
import re
from contextlib import suppress
from pathlib import Path

import yaml

from finetune.errors import UserError

CARD = "README.md"
SHOWN_SPLITS = 20
# The words that the Hub takes for a split, in a folder's or a file's name.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])", re.IGNORECASE
)
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}")

Splits = dict[tuple[str, str], list[str]]  # the files of each subset and split


def matches(file: str, pattern: str) -> bool:
    """Whether the glob names the file, or a folder above it. Only `**` reaches across folders."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    regex = ""
    for part in re.findall(r"\*\*/?|\[!?\w[\w-]*\]|.", pattern):
        is_class = part.startswith("[") and len(part) > 1
        regex += part.replace("!", "^") if is_class else wildcards.get(part, re.escape(part))
    try:
        return not pattern or bool(re.fullmatch(f"{regex}(/.*)?", file))
    except re.error as error:
        raise UserError(f"`{pattern}` is not a valid glob: {error}.") from None


def one_split(files: list[str], card: Path, prefix: str, name: str, is_glob: bool) -> list[str]:
    """The files to read. A glob may join subsets, such as two languages, but nothing joins splits."""
    splits = _by_card(files, card) or _by_names(files)
    distinct = {tuple(members) for members in splits.values()}
    if len(distinct) > 1 and not (is_glob and len({split for _, split in splits}) == 1):
        lines = [
            f"  {f'{subset} {split}'.strip()}: {_spelling(members, files, prefix)}"
            for (subset, split), members in list(splits.items())[:SHOWN_SPLITS]
        ]
        if len(splits) > SHOWN_SPLITS:
            lines.append(f"  and {len(splits) - SHOWN_SPLITS:,} more")
        raise UserError("\n".join([f"{name} has several splits, which are not mixed. Name one:", *lines]))
    return list(distinct.pop()) if len(distinct) == 1 and not is_glob else files


def _by_card(files: list[str], card: Path) -> Splits:
    """The card's `configs` hold `data_files`: a glob, several, or a list of `split` and `path`."""
    splits: Splits = {}
    # A card that is missing or of another shape says nothing.
    with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        front_matter = re.split(r"(?m)^---\s*$", card.read_text(encoding="utf-8-sig"))[1]
        configs = yaml.safe_load(front_matter)["configs"]
        for config in configs:
            subset = str(config["config_name"]) if len(configs) > 1 else ""
            for entry in _as_list(config.get("data_files", [])):
                split, globs = (
                    (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
                )
                for glob in _as_list(globs):
                    found = [file for file in files if matches(file, glob.removeprefix("./"))]
                    splits.setdefault((subset, str(split)), []).extend(found)
        return {key: sorted(set(members)) for key, members in splits.items() if members}
    return {}


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value]


def _by_names(files: list[str]) -> Splits:
    splits: Splits = {}
    for file in files:
        folder, _, file_name = file.rpartition("/")
        shard = _SHARD.match(file_name)
        words = _SPLIT_WORD.findall(file)
        if shard and _SPLIT_WORD.search(shard[1]):  # the whole of `test_sft-00000-of-00002` is the split
            key = (folder, shard[1])
        elif words:
            key = ("", words[-1].lower())
        else:
            key = (folder, shard[1]) if shard else ("", "other")
        splits.setdefault(key, []).append(file)
    return splits


def _spelling(members: list[str], files: list[str], prefix: str) -> str:
    """A source that names these files and no others. Only one on the Hub may be a glob."""
    start = os.path.commonprefix(members)
    end = os.path.commonprefix([member[len(start) :][::-1] for member in members])[::-1]
    globs = [f"{start.rstrip('0')}*", f"{start}**{end}"] if "://" in prefix else [os.path.dirname(start)]
    for glob in (start, *globs):
        if [file for file in files if matches(file, glob)] == members:
            return prefix + glob
    return ",".join(prefix + member for member in members)
