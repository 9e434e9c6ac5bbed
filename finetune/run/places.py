"""The folders and URLs that the settings name."""

import os
import re
from pathlib import Path

from finetune.args import TrainArgs, require
from finetune.data.read.paths import source_names
from finetune.errors import URL_LOGIN, SettingError, hide_secrets
from finetune.run.record import dotted_settings

KEEP_SECRET = "is written to the run's files, so put credentials in the environment"


def is_same_place(first: str, second: str) -> bool:
    return _place(first) == _place(second)


def _place(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def check_places(run_dir: str, ckpt_store: str, resume_path: str) -> None:
    for key, url in (("ckpt_store", ckpt_store), ("resume.path", resume_path)):
        require(not URL_LOGIN.search(url) and "?" not in url.partition("://")[2], key, KEEP_SECRET)
    if ckpt_store and is_same_place(ckpt_store, run_dir):
        raise SettingError("ckpt_store", "is `run_dir` itself. Name another place, or leave it empty")


def require_sound_places(args: TrainArgs) -> None:
    """It touches none of them."""
    require(
        not _is_url(args.run_dir),
        "run_dir",
        "is a URL. Name a local folder, and give the URL as `ckpt_store`",
    )
    require(not _is_url(args.cache_dir), "cache_dir", "is a URL. Name a local folder")
    for key, value in dotted_settings(args).items():
        is_users_text = key.startswith("chat_template_kwargs.")
        require(is_users_text or hide_secrets(str(value)) == str(value), key, KEEP_SECRET)
    check_places(args.run_dir, args.ckpt_store, args.resume.path)

    data = args.data
    sources = source_names(data.data) + source_names(data.instruct_data)
    if not args.no_eval:
        sources += source_names(data.eval_instruct_data)
    for key in ("run_dir", "ckpt_store", "cache_dir"):
        written = getattr(args, key)
        for source in sources:
            if written and _is_read_with(written, source):
                raise SettingError(
                    key, f"is inside {source}, so its files would be read as data. Choose a folder outside it"
                )


def _is_url(path: str) -> bool:
    return bool(re.match(r"[\w+:.-]{2,}:/", path))  # one slash is enough: `Path` drops the second


def _is_read_with(written: str, source: str) -> bool:
    """A data folder is read with all that lies in it, apart from what is hidden."""
    folder = Path(_place(source))
    inner = Path(_place(written))
    if not (os.path.isdir(folder) and inner.is_relative_to(folder)):
        return False
    return not any(part.startswith(".") for part in inner.relative_to(folder).parts)
