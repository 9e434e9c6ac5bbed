"""Which files of a folder, or of a data set on the Hub, are data."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import yaml

from finetune.console import NoBar
from finetune.data.findings import count_of
from finetune.data.read.records import suffix_of
from finetune.errors import UserError, did_you_mean, in_brief
from finetune.vision.pictures import IMAGE_SUFFIXES

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
# Read only in a folder with no file of the types above, which are often exports of these kept beside them.
SOURCE_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".arrow", ".feather")
NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"}
DESCRIPTIONS = ("state.json", "dataset_info.json", "dataset_dict.json")  # metadata from `save_to_disk`
CARD = "README.md"
SHOWN_SPLITS = 20
# The words that the Hub takes for a split, in a folder's or a file's name.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])", re.IGNORECASE
)
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}")
_ADDRESS = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?")

Splits = dict[tuple[str, str], list[str]]  # the files of each subset and split


def list_folder(folder: Path, setting: str) -> tuple[list[Path], list[Path]]:
    """The folder's data files, and the files that are left out."""
    found = walk_folder(folder, set())
    files = data_files_among(found, setting) or list(filter(is_image, found))
    if not files:
        suffixes = ", ".join(_usual_suffixes(setting) + SOURCE_SUFFIXES)
        raise UserError(f"`data.{setting}`: the folder {folder} has no file ending in {suffixes}.")
    for state in found:
        if state.name == "state.json" and any(state.parent.glob("*.arrow")):
            files = [file for file in files if file.parent != state.parent] + _shards(state)
    chosen = set(files)
    return files, [file for file in found if file not in chosen and file.name not in DESCRIPTIONS]


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def require_label_folders(folder: Path, images: list[Path]) -> None:
    """Refuses images that are to be trained or scored, unless each lies in a folder named for its label."""
    misplaced = [image for image in images if image.parent.parent != folder]
    if misplaced or all(_SPLIT_WORD.fullmatch(image.parent.name) for image in images):
        raise UserError(
            f"{(misplaced or images)[0]} has no label. Name a folder that has one folder of images for each "
            "label, such as that of one split, or a table that lists the images with their answers."
        )


def _shards(state: Path) -> list[Path]:
    """The data files that `save_to_disk` listed in state.json. Other Arrow files there are `map` caches."""
    try:
        listed = json.loads(state.read_bytes())["_data_files"]
        return [state.parent / Path(entry["filename"]).name for entry in listed]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{state} is damaged ({in_brief(error)}). Save the data set again.") from error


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
    """All files below `folder` that are not hidden, sorted by name. `seen` stops symlink loops."""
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


# --- Which files form a split, by the data set's card or else by their names.


def one_split_of(folder: Path, files: list[Path], name: str) -> list[Path]:
    names = [file.relative_to(folder).as_posix() for file in files]
    are_documents = all(suffix_of(file) in TEXT_SUFFIXES for file in files)
    if are_documents and not any(re.search(r"(?<![a-z])train(?![a-z])", each.lower()) for each in names):
        return files  # among documents, a name like `testing.md` is a topic and not a split
    chosen = set(one_split(names, folder / CARD, name, is_glob=False))
    return [file for file, each in zip(files, names, strict=True) if each in chosen]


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
    """The files to read; several splits are an error. A glob may join subsets, such as two languages."""
    splits = _by_card(files, card) or _by_names(files)
    distinct = {tuple(members) for members in splits.values()}
    if len(distinct) > 1 and not (is_glob and len({split for _, split in splits}) == 1):
        lines = [
            f"  {f'{subset} {split}'.strip()}: {count_of(len(members), 'file')}, such as {members[0]}"
            for (subset, split), members in list(splits.items())[:SHOWN_SPLITS]
        ]
        cause = (
            f"{name} has several splits, which are not mixed. Name the file, folder or Hub glob of one, "
            f"and give a held-out one as `data.eval_instruct_data`. The {len(splits):,} splits:"
        )
        raise UserError("\n".join([cause, *lines]))
    return list(distinct.pop()) if len(distinct) == 1 and not is_glob else files


def _by_card(files: list[str], card: Path) -> Splits:
    """The splits under `configs` in the data set's README. `data_files` is globs, or {split, path} items."""
    splits: Splits = {}
    # A missing or malformed card gives no splits.
    with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        front_matter = re.split(r"(?m)^---\s*$", card.read_text(encoding="utf-8-sig"))[1]
        configs = yaml.safe_load(front_matter)["configs"]
        for config in configs:
            subset = str(config["config_name"]) if len(configs) > 1 else ""
            for entry in _as_list(config.get("data_files", [])):
                listed = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
                for glob in _as_list(listed["path"]):
                    found = [file for file in files if matches(file, glob.removeprefix("./"))]
                    splits.setdefault((subset, str(listed["split"])), []).extend(found)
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
        if shard and _SPLIT_WORD.search(shard[1]):  # `test_sft-00000-of-00002` is in the split `test_sft`
            key = (folder, shard[1])
        elif words:
            key = ("", words[-1].lower())
        else:
            key = (folder, shard[1]) if shard else ("", "other")
        splits.setdefault(key, []).append(file)
    return splits


# --- Data sets on the Hugging Face Hub: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`.


class Address(NamedTuple):
    repo: str
    revision: str  # empty for the newest commit
    path: str  # a file, a folder or a glob; empty for all

    @property
    def version(self) -> str:
        """The data set's key in `data.hub_commits`."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


def parse_address(name: str) -> Address:
    found = _ADDRESS.fullmatch(name)
    if not found:
        raise UserError(f"`{name}` is not a data set on the Hub. Write hf://datasets/OWNER/NAME/PATH.")
    repo, revision, path = found.groups("")
    return Address(repo, revision, path.strip("/"))


def pin_commits(names: Sequence[str], pinned: Sequence[str]) -> list[str]:
    """The `OWNER/NAME=COMMIT` entries of `pinned`, plus the current commit of each unpinned data set."""
    pins = _by_version(pinned)
    for address in map(parse_address, names):
        if address.version not in pins:
            pins[address.version] = _snapshot(address, []).name
    return [f"{version}={commit}" for version, commit in pins.items()]


def _by_version(pinned: Sequence[str]) -> dict[str, str]:
    """Data set -> commit. If a data set is pinned twice, the later entry wins."""
    return dict(pin.rsplit("=", 1) for pin in pinned)


def describe_commits(names: Sequence[str], pinned: Sequence[str]) -> list[str]:
    used = {parse_address(name).version for name in names}
    return [
        f"{version} is read at commit {commit}."
        if version in used
        else f"`data.hub_commits` has {version}, which is not read."
        for version, commit in _by_version(pinned).items()
    ]


def fetch_files(name: str, setting: str, pinned: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Checks the splits, then downloads the data files. Returns their paths, and the names left out."""
    from huggingface_hub import hf_hub_download

    address = parse_address(name)
    folder = _snapshot(address, pinned)
    commit = folder.name
    with _as_user_error(address):
        everything = _list_files(address.repo, commit)
    named = [file for file in everything if matches(file, address.path)]
    if address.path in everything:
        chosen = [address.path]
    else:
        candidates = [file.as_posix() for file in data_files_among([Path(file) for file in named], setting)]
        if not candidates:
            hint = did_you_mean(address.path, everything) or f" It has {', '.join(everything[:10])}."
            raise UserError(f"`data.{setting}`: {name} names no data file at commit {commit[:7]}.{hint}")
        chosen = one_split(candidates, folder / CARD, name, is_glob=escape(address.path) != address.path)
    with _as_user_error(address):
        for file in chosen:
            hf_hub_download(address.repo, file, repo_type="dataset", revision=commit)
    left_out = sorted(set(named) - {*chosen, CARD})
    return [folder / file for file in chosen], [Path(file) for file in left_out]


def _snapshot(address: Address, pinned: Sequence[str]) -> Path:
    """Fetches the README, and returns the commit's cache folder. Offline, uses the commit last fetched."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    revision = _by_version(pinned).get(address.version) or unquote(address.revision) or None
    small = [CARD, ".gitattributes"]
    with _as_user_error(address):
        folder = snapshot_download(
            address.repo, repo_type="dataset", revision=revision, allow_patterns=small, tqdm_class=NoBar
        )
    return Path(str(folder))


def _list_files(repo: str, commit: str) -> list[str]:
    """The repository's visible files. Newer huggingface_hub versions cache the list, so work offline."""
    import huggingface_hub

    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        tree = huggingface_hub.get_cached_repo_tree(repo, repo_type="dataset", revision=commit)
        files = [file.path for file in tree]
    else:
        files = huggingface_hub.list_repo_files(repo, repo_type="dataset", revision=commit)
    return sorted(file for file in files if not any(part.startswith(".") for part in file.split("/")))


@contextmanager
def _as_user_error(address: Address) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub raises its own errors, OS errors and HTTP errors
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The Hub did not give the data set {address.version} ({reason}). "
            "Check its name; for a gated or private one, accept its terms and set HF_TOKEN."
        ) from error
