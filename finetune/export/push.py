"""`export --push`: an upload to the Hub, and the finetune.json file that lists an export's files."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from finetune.build.base_model import LABEL, LABEL_VERSION
from finetune.console import printable
from finetune.errors import UserError, require
from finetune.export.card import CARD
from finetune.files import json_bytes, read_json, write_atomically
from finetune.inference.saved import SavedModel
from finetune.tasks.trained_replies import TrainedReplies

logger = logging.getLogger(__name__)

# If another model left such a file in the repository, it could be loaded in place of the export's own.
LOADED_FILES = ("*.safetensors", "*.index.json", "*config.json", "*.jinja", "tokenizer.*", "*tekken.json")
PATH_KEY = r".*_(path|file|dir|folder)"
HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"


def stamp_of(saved: SavedModel, options: list[object]) -> str:
    """A hash that identifies the export: it changes with the weight files or options, and shows no path."""
    parts = list(options)
    files = sorted(saved.adapter.iterdir()) if saved.adapter else []
    if saved.whole and saved.whole.commit:
        parts.append(saved.whole.commit)
    elif saved.whole:
        files += sorted(saved.whole.folder.iterdir())
    parts += [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def write_label(folder: Path, saved: SavedModel, replies: TrainedReplies | None, stamp: str) -> None:
    """Writes finetune.json: the prompt settings, and the files written so far, which are those to upload."""
    data = saved.settings.data
    settings: dict[str, object] = {f"data.columns.{ours}": theirs for ours, theirs in data.columns.items()}
    settings |= {"data.system": data.system, "data.prompt_template": data.prompt_template}
    settings["data.spellings"] = data.spellings
    if data.image_size:
        settings["data.image_size"] = data.image_size
    settings |= {f"preference.{key}": value for key, value in asdict(saved.settings.preference).items()}
    files = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]
    label = {"version": LABEL_VERSION, "settings": settings, "stamp": stamp, "files": files}
    if "adapter_config.json" in files:
        label["base"] = saved.base_fingerprint._asdict()
        settings["lora.train_tokens"] = saved.origin.settings.get("lora.train_tokens", [])
    if saved.needed_dtype:
        label["dtype"] = saved.needed_dtype
    if replies:
        label["replies"] = asdict(replies)
    (folder / LABEL).write_bytes(json_bytes(label))


def require_same_export(out: Path, stamp: str, verify: bool) -> None:
    """Refuses to upload an existing folder unless it is this export, and is verified if `verify` is set."""
    label = read_json(out / LABEL)
    if label.get("stamp") != stamp:
        raise UserError(f"{out} already exists, and is not this export. Name a new folder")
    if verify and not label.get("is_verified"):
        raise UserError(f"{out} has not passed --verify. Name a new folder, or leave that option out")


def _to_upload(file: Path) -> Path | bytes:
    """The file to upload, or a config's bytes less local paths. On disk, PEFT needs those to find a base."""
    if not file.name.endswith("config.json"):
        return file
    config = read_json(file)
    shared = _without_paths(config)
    if shared == config:
        return file
    if "base_model_name_or_path" in config.keys() - shared.keys():
        shared["base_model_name_or_path"] = f"./{PurePath(config['base_model_name_or_path']).name}"
    return json.dumps(shared, indent=2).encode()


def _without_paths(value: Any) -> Any:
    def is_path(key: str, item: Any) -> bool:
        may_be = re.fullmatch(PATH_KEY, key) and item and isinstance(item, str)
        return bool(may_be) and (not re.fullmatch(HUB_ID, item) or os.path.exists(item))

    if not isinstance(value, dict):
        return value
    return {key: _without_paths(item) for key, item in value.items() if not is_path(key, item)}


class Upload:
    """An upload to the Hub. The token and the repository are checked before the export starts."""

    def __init__(self, repo: str, is_public: bool) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import HfApi, get_token

        require(bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo)), "--push", "takes OWNER/NAME")
        self.repo = repo
        self.is_public = is_public
        self.token = get_token() or ""
        require(bool(self.token), "--push", "needs a token. Set HF_TOKEN, or run `hf auth login`")
        self.api = HfApi(token=self.token)
        with self._explained("The Hub did not accept the token", "Check HF_TOKEN, or run `hf auth login`"):
            self.user = self.api.whoami()
        role = self.user.get("auth", {}).get("accessToken", {}).get("role")
        require(role != "read", "--push", "needs a token that may write, and this one only reads")

    def prepare(self) -> None:
        """Creates the repository, the only sure test of the token's rights, or checks who owns it."""
        with self._explained(f"Cannot write to {self.repo}", "Check the name, and the token's rights"):
            if self._files_there() is None:
                self.api.create_repo(self.repo, private=not self.is_public)
                return
        owners = {each["name"].lower() for each in [self.user, *self.user.get("orgs", [])]}
        is_own = self.repo.partition("/")[0].lower() in owners
        require(is_own, "--push", "names a repository that is neither yours nor your organisations'")

    def send(self, folder: Path) -> None:
        """Uploads the files that finetune.json lists, and nothing that was added to the folder since."""
        from huggingface_hub import CommitOperationAdd

        files = [*read_json(folder / LABEL)["files"], LABEL]
        missing = [name for name in files if not (folder / name).is_file()]
        if missing:
            raise UserError(f"{folder} has lost {missing[0]}. Export to a new folder")
        retry = f"{folder} is whole. To upload it, run the same command again"
        with self._explained(f"The upload to {self.repo} failed", retry):
            self._require_no_other_model(self._files_there() or [], files)
            card = (folder / CARD).read_text(encoding="utf-8")
            card = re.sub(r'(?m)^MODEL = ".*', f'MODEL = "{self.repo}"', card, count=1)
            write_atomically(folder / CARD, card.encode())
            additions = [CommitOperationAdd(name, _to_upload(folder / name)) for name in files]
            self.api.create_commit(self.repo, additions, commit_message="Upload a lean-finetune export")
        visibility = "public" if self.is_public else "private"
        logger.info(f"Uploaded to {self.api.endpoint}/{self.repo} ({visibility})")

    def _files_there(self) -> list[str] | None:
        """The repository's files, or None if it is absent. Refuses a public/private mismatch."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            info = self.api.model_info(self.repo)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 404):
                return None
            raise
        if info.private and self.is_public:
            raise UserError(f"{self.repo} is private. Make it public in its settings, or leave out --public")
        if not info.private and not self.is_public:
            raise UserError(f"{self.repo} is public. Add --public to publish there, or name a new repository")
        return [file.rfilename for file in info.siblings or []]

    def _require_no_other_model(self, there: list[str], files: list[str]) -> None:
        if not any(name.endswith(".safetensors") for name in files):  # no leftover can affect a GGUF file
            return
        left = sorted(name for name in set(there) - set(files) if "/" not in name)
        stale = [name for name in left if any(fnmatchcase(name, pattern) for pattern in LOADED_FILES)]
        if stale:
            raise UserError(
                f"{self.repo} holds another model's {printable(', '.join(stale[:5]))}, which could be loaded "
                "in place of this one. Delete those files there, or --push the same OUT to a new repository"
            )

    @contextmanager
    def _explained(self, problem: str, fix: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the Hub client can raise its own, OS and HTTP errors
            said = getattr(error, "server_message", None) or str(error)
            reason = printable(" ".join(said.replace(self.token, "...").split())[:300])
            raise UserError(f"{problem} ({reason}). {fix}") from None
