"""Data sets on the Hugging Face Hub: `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from finetune.data.no_bar import NoBar
from finetune.data.read.folders import data_files_among
from finetune.data.read.splits import CARD, matches, one_split
from finetune.errors import UserError, did_you_mean

_ADDRESS = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?")


class Address(NamedTuple):
    repo: str
    revision: str  # empty for the newest commit
    path: str  # a file, a folder or a glob; empty for all

    @property
    def version(self) -> str:
        """As `data.hub_commits` names it."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


def parse_address(name: str) -> Address:
    found = _ADDRESS.fullmatch(name)
    if not found:
        raise UserError(f"`{name}` is not a data set on the Hub. Write hf://datasets/OWNER/NAME/PATH.")
    repo, revision, path = found.groups("")
    return Address(repo, revision, path.strip("/"))


def pin_commits(names: Sequence[str], pinned: Sequence[str]) -> list[str]:
    """`pinned`, and the commit of each other data set that is named."""
    pins = _by_version(pinned)
    for address in map(parse_address, names):
        if address.version not in pins:
            pins[address.version] = _snapshot(address, []).name
    return [f"{version}={commit}" for version, commit in pins.items()]


def _by_version(pinned: Sequence[str]) -> dict[str, str]:
    """Of two commits for one data set, the later in the list counts."""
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
    """The data files, in the Hub's cache, and the names of the others. Nothing big comes before a refusal."""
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
    """The commit's folder in the cache, with its card. Without the Hub, it is the commit last fetched."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    revision = _by_version(pinned).get(address.version) or unquote(address.revision) or None
    with _as_user_error(address):
        small_files = [CARD, ".gitattributes"]
        folder = snapshot_download(
            address.repo,
            repo_type="dataset",
            revision=revision,
            allow_patterns=small_files,
            tqdm_class=NoBar,
        )
    return Path(str(folder))


def _list_files(repo: str, commit: str) -> list[str]:
    """Newer clients keep the list with the snapshot, so that a fetched data set needs no network."""
    import huggingface_hub

    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        files = [
            file.path
            for file in huggingface_hub.get_cached_repo_tree(repo, repo_type="dataset", revision=commit)
        ]
    else:
        files = huggingface_hub.list_repo_files(repo, repo_type="dataset", revision=commit)
    return sorted(file for file in files if not any(part.startswith(".") for part in file.split("/")))


@contextmanager
def _as_user_error(address: Address) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own, the operating system's and its HTTP library's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The Hub did not give the data set {address.version} ({reason}). "
            "Check its name; for a gated or private one, accept its terms and set HF_TOKEN."
        ) from error
