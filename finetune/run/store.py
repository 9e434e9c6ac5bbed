"""`ckpt_store`: a run's checkpoints in object storage.

Nothing can be renamed there, so a checkpoint counts once its manifest exists. That is written last, and
removed first. A store cannot tell a dead run from a live one, so the newest start claims it.
"""

import hashlib
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.errors import SettingError, SharedError, UserError, hide_secrets, import_extra
from finetune.files import MAX_JSON_BYTES, sync, unfinished, write_atomically
from finetune.ranks.group import fail_on_all_ranks, get_rank
from finetune.run.record import (
    MANIFEST,
    MARKER,
    RECORD,
    Damaged,
    Manifest,
    Record,
    best_step,
    checkpoint_name,
    decode_manifest,
    decode_record,
    marker_of,
    publish,
    read_manifest,
    steps_in,
    verify,
)

logger = logging.getLogger(__name__)

# The client repeats a failed request, such as one part of a file. Only then is the whole action tried again.
REQUEST_ATTEMPTS = 5
RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60, 60)


class Store:
    def __init__(self, url: str, setting: str = "ckpt_store") -> None:
        from fsspec.config import apply_config
        from fsspec.core import url_to_fs

        self.url = url.rstrip("/")
        self.setting = setting
        self.waits = RETRY_SECONDS
        self.token = uuid.uuid4().hex
        self.is_s3 = url.startswith(("s3://", "s3a://"))
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        if self.is_s3:
            s3fs = import_extra("s3fs", "s3", f"`{setting}` on S3")
            if "AWS_MAX_ATTEMPTS" not in os.environ:
                users = apply_config(s3fs.S3FileSystem, {}).get("config_kwargs", {})
                retries = users.get("retries", {})
                if "max_attempts" not in retries:  # the user may have set the limit under this other name
                    retries = {"total_max_attempts": REQUEST_ATTEMPTS} | retries
                options["config_kwargs"] = users | {"retries": retries}
        try:
            self.fs, self.root = url_to_fs(self.url, **options)
        except (ValueError, ImportError) as error:
            raise SettingError(setting, f"is {url}, which cannot be opened: {error}") from error

    def check_access(self) -> None:
        """Writes and reads a test file. Our own retries are off, so a wrong URL or key fails in seconds."""
        probe = f".probe-{self.token}"
        self.waits = ()
        try:
            self._write(probe, b"probe")
            if self._read(probe) != b"probe":
                raise SettingError(self.setting, f"is {self.url}, which does not give back what is written")
            self._remove(probe)
        finally:
            self.waits = RETRY_SECONDS

    def claim(self) -> None:
        self._write("owner", self.token.encode())

    def place(self, step: int) -> str:
        return f"{self.url}/{_folder(step)}"

    def steps(self) -> list[int]:
        """The steps of the checkpoints that have a manifest, oldest first."""
        return [step for step in self._folders() if self._try(self.fs.exists, self._path(step, MANIFEST))]

    def manifest(self, step: int) -> Manifest:
        return decode_manifest(self._read(f"{_folder(step)}/{MANIFEST}") or b"", self.place(step))

    def record(self, step: int) -> Record:
        content = self._read(f"{_folder(step)}/{RECORD}") or b""
        if hashlib.sha256(content).hexdigest() != self.manifest(step).files.get(RECORD):
            raise self._damaged(step, RECORD)
        return decode_record(content, self.place(step))

    def download(self, step: int, final: Path) -> None:
        """Makes `final` a whole copy, fetching only the files that it lacks or has wrong."""
        manifest = self.manifest(step)
        folder = final if final.exists() else unfinished(final)
        logger.info(f"Fetching {self.place(step)}")
        for name in manifest.files:
            if manifest.holds(folder, name):
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._try(self.fs.get_file, self._path(step, name), str(folder / name), may_be_absent=True)
            if not manifest.holds(folder, name):
                raise self._damaged(step, name)
            sync(folder / name)
        if folder == final:
            write_atomically(final / MANIFEST, manifest.encode())
        else:
            publish(final, manifest)

    def upload(self, step: int, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            self._make_parent(self._path(step, name))
            self._try(self.fs.put_file, str(folder / name), self._path(step, name))

    def add(
        self, folder: Path, record: Record, own_files: list[str], manifest: Manifest, keep: int | None
    ) -> None:
        """Uploads a new checkpoint and prunes older ones. Every rank sends the files that it wrote."""
        try:
            with fail_on_all_ranks():
                if get_rank() == 0:
                    self._require_claim()
            with fail_on_all_ranks():
                self.upload(record.step, folder, own_files)
            with fail_on_all_ranks():
                if get_rank() == 0:
                    self._require_claim()
                    self._commit(record.step, manifest)
                    self._mark_best(record)
                    self._prune(keep, record.step, best_step(record))
        except SharedError as error:
            raise SharedError(f"Saved {folder}, but the upload failed. {error}") from error
        logger.info(f"Uploaded {self.place(record.step)}")

    def take_over(self, step: int) -> None:
        """On rank 0: claims the store, and withdraws checkpoints after `step`, which must be damaged."""
        self.claim()
        for later in self.steps():
            if later > step:
                self._withdraw(later)

    def repair(self, newest: Path, record: Record) -> None:
        """On rank 0: afterwards the disk and the store both hold the newest checkpoint and the best."""
        self._upload_if_missing(newest, record.step)
        best = best_step(record)
        if not best:
            return
        folder = newest.with_name(checkpoint_name(best))
        try:
            if best in self.steps():
                self.download(best, folder)  # in case this is a new machine, whose disk lacks the best
            else:
                verify(folder)
                self._upload_if_missing(folder, best)  # as when `ckpt_store` is new to this run
            self._mark_best(record)
        except Damaged as error:
            logger.warning(f"The best checkpoint is lost: {error}")

    def _upload_if_missing(self, folder: Path, step: int) -> None:
        """Uploads a checkpoint that the store lacks, as when the run was killed during its upload."""
        manifest = read_manifest(folder)
        with suppress(Damaged):
            if self.manifest(step) == manifest:
                return
        logger.info(f"Uploading {folder}, which {self.url} lacks")
        self._withdraw(step)
        self.upload(step, folder, manifest.files)
        self._commit(step, manifest)

    def _require_claim(self) -> None:
        if self._read("owner") not in (None, self.token.encode()):
            problem = f"is {self.url}, which another start has taken over. Give each run its own"
            raise SettingError(self.setting, problem)

    def _commit(self, step: int, manifest: Manifest) -> None:
        self._write(f"{_folder(step)}/{MANIFEST}", manifest.encode())

    def _withdraw(self, step: int) -> None:
        self._remove(f"{_folder(step)}/{MANIFEST}")

    def _mark_best(self, record: Record) -> None:
        if marker := marker_of(record):
            self._write(f"checkpoints/{MARKER}", marker)
        else:
            self._try(self.fs.rm_file, f"{self.root}/checkpoints/{MARKER}", may_be_absent=True)

    def _prune(self, keep: int | None, newest: int, best: int | None) -> None:
        """Deletes all but the last `keep` checkpoints and the best. Older unfinished uploads go too."""
        kept = [step for step in self.steps() if step <= newest]
        if keep:
            kept = kept[-keep:]
        for step in self._folders():
            if step < newest and step not in (*kept, best):
                self._withdraw(step)
                self._remove(_folder(step))

    def _damaged(self, step: int, name: str) -> Damaged:
        return Damaged(f"{self.place(step)} is damaged: {name} is missing or does not match its checksum")

    def _path(self, step: int, name: str) -> str:
        return f"{self.root}/{_folder(step)}/{name}"

    def _folders(self) -> list[int]:
        paths = self._try(self.fs.ls, f"{self.root}/checkpoints", detail=False, may_be_absent=True)
        return steps_in(path.rstrip("/").rpartition("/")[2] for path in paths or ())

    def _read(self, name: str) -> bytes | None:
        return self._try(self.fs.cat_file, f"{self.root}/{name}", end=MAX_JSON_BYTES, may_be_absent=True)

    def _write(self, name: str, content: bytes) -> None:
        self._make_parent(f"{self.root}/{name}")
        self._try(self.fs.pipe_file, f"{self.root}/{name}", content)

    def _remove(self, name: str) -> None:
        # `rm` would read brackets or a star in the URL as a pattern.
        for path in self._try(self.fs.find, f"{self.root}/{name}", may_be_absent=True) or ():
            self._try(self.fs.rm_file, path, may_be_absent=True)
        if not self.is_s3:
            for folder in sorted(self.fs.find(f"{self.root}/{name}", withdirs=True), reverse=True):
                with suppress(OSError):
                    self.fs.rmdir(folder)

    def _make_parent(self, path: str) -> None:
        if not self.is_s3:  # S3 has no folders, and s3fs would create a misspelt bucket
            self._try(self.fs.makedirs, path.rpartition("/")[0], exist_ok=True)

    def _try(self, action: Callable[..., Any], *args: Any, may_be_absent: bool = False, **kwargs: Any) -> Any:
        waits = iter(self.waits)
        while True:
            try:
                return action(*args, **kwargs)
            except Exception as error:  # each fsspec backend has its own exception types
                if may_be_absent and isinstance(error, FileNotFoundError):
                    return None
                wait = next(waits, None)
                if wait is None or isinstance(error, FileNotFoundError | PermissionError):
                    raise UserError(
                        f"Cannot use `{self.setting}` {self.url}: {error or type(error).__name__}. Check the "
                        "URL, the server and the credentials in the environment, then run the same command"
                    ) from error
                logger.warning(hide_secrets(f"{self.url} failed ({error}). Trying again in {wait} s"))
                time.sleep(wait)


def _folder(step: int) -> str:
    return f"checkpoints/{checkpoint_name(step)}"


def split_url(url: str) -> tuple[Store, int | None]:
    """The store that `resume.path` names, and the step if it names one of its checkpoints."""
    match = re.fullmatch(r"(.+?)(?:/checkpoints(?:/checkpoint_(\d+))?)?/*", url)
    assert match
    step = int(match[2]) if match[2] else None
    return Store(match[1], "resume.path"), step
