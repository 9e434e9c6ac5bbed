"""Which files of a data set, on the Hub or in a folder, form a split, by its card or else by their names."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from finetune.data.findings import count_of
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


def one_split(files: list[str], card: Path, name: str, is_glob: bool) -> list[str]:
    """The files to read. A glob may join subsets, such as two languages, but nothing joins splits."""
    splits = _by_card(files, card) or _by_names(files)
    distinct = {tuple(members) for members in splits.values()}
    if len(distinct) > 1 and not (is_glob and len({split for _, split in splits}) == 1):
        lines = [
            f"  {f'{subset} {split}'.strip()}: {count_of(len(members), 'file')}, such as {members[0]}"
            for (subset, split), members in list(splits.items())[:SHOWN_SPLITS]
        ]
        if len(splits) > SHOWN_SPLITS:
            lines.append(f"  and {len(splits) - SHOWN_SPLITS:,} more")
        advice = "Name the files of one, or their folder" + (", or a glob" if "://" in name else "")
        raise UserError("\n".join([f"{name} has several splits, which are not mixed. {advice}:", *lines]))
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
