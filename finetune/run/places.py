"""The folders and URLs that `ckpt_store` and `resume.path` name."""

from pathlib import Path

from finetune.errors import SettingError


def is_same_place(first: str, second: str) -> bool:
    return _place(first) == _place(second)


def _place(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else str(Path(path).expanduser().resolve())


def check_places(run_dir: str, ckpt_store: str, resume_path: str) -> None:
    for key, url in (("ckpt_store", ckpt_store), ("resume.path", resume_path)):
        _, is_url, rest = url.partition("://")
        if is_url and ("@" in rest.partition("/")[0] or "?" in rest):
            raise SettingError(key, "is written to the run's files, so put credentials in the environment")
    if ckpt_store and is_same_place(ckpt_store, run_dir):
        raise SettingError("ckpt_store", "is `run_dir` itself. Name another place, or leave it empty")
