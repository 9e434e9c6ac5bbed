"""The file that `--out` names. It is checked before the work starts, and never overwrites another."""

import logging
import os
from pathlib import Path

from finetune.args import require
from finetune.ranks.distributed import get_rank, together

logger = logging.getLogger(__name__)


def require_new_file(out: str) -> None:
    path = Path(out).expanduser()
    require(
        not os.path.lexists(path), "--out", f"is {out}, which exists. Nothing is overwritten: name another"
    )
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(writable, "--out", f"is {out}, whose folder is missing or read-only. Name another")


def write_new_file(out: str, text: str) -> None:
    with together():
        if get_rank() == 0:
            with Path(out).expanduser().open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
    logger.info(f"Wrote {out}")
